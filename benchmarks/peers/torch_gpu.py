"""The PyTorch side of benchmarks/gpu.py: one model and batch size in a process of its own.

`serve` warms up, compiling where it can, prints "ready", waits for a line, then prints its times as JSON:
for each set-up, the seconds by the number of tokens.
The mel is computed on the card too, which transformers' own processor does not do by default.
"""

import importlib
import json
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers

from refimpl import bench
from refimpl.auristream import bench as auristream_bench
from refimpl.families import published_sizes
from refimpl.voxtral import bench as voxtral_bench
from refimpl.whisper import bench as whisper_bench

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SETUPS = {"sdpa": ("force_eager", {}), "compiled": ("default", {"cache_implementation": "static"})}


def settings(config):
    return {key: value for key, value in config.items() if key != "model_type"}


def build(make, config, dtype):
    torch.set_default_dtype(dtype)
    with torch.device(DEVICE):
        model = make(config).eval()
    torch.set_default_dtype(torch.float32)
    return model


def mel_maker(bins, dtype):
    extractor = transformers.WhisperFeatureExtractor(feature_size=bins)
    filters = torch.tensor(extractor.mel_filters.T, dtype=torch.float32, device=DEVICE)
    window = torch.hann_window(400, device=DEVICE)

    def mel(clips):
        samples = torch.stack([torch.from_numpy(clip).to(DEVICE) for clip in clips])
        power = torch.stft(samples, 400, 160, window=window, return_complex=True)[..., :-1].abs() ** 2
        log = (filters @ power).clamp(min=1e-10).log10()
        return ((torch.maximum(log, log.amax((1, 2), keepdim=True) - 8) + 4) / 4).to(dtype)

    return mel


def generate(model, setup, count, **inputs):
    stance, options = SETUPS[setup]
    config = transformers.GenerationConfig(
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
        decoder_start_token_id=50258,
        **options,
    )
    model.generation_config = config
    with torch.compiler.set_stance(stance):
        # The plain loop: Whisper's own `generate` would seek, and decode parts of the window again.
        return transformers.GenerationMixin.generate(model, generation_config=config, **inputs).tolist()


def random_whisper(config):
    config = transformers.WhisperConfig(**settings(config))
    return build(transformers.WhisperForConditionalGeneration, config, torch.float16)


def whisper(config, batch, tokens, _):
    model = random_whisper(config)
    for layer in model.model.encoder.layers:
        layer.compile()
    return whisper_runs(model, config, batch, tokens)


def whisper_runs(model, config, batch, tokens):
    mel, clips = mel_maker(config["num_mel_bins"], torch.float16), bench.noise(batch)
    prompt, rules = whisper_bench.whisper_work(config["vocab_size"])
    ids = transformers.GenerationConfig(eos_token_id=rules.timestamps.eot)
    ids.no_timestamps_token_id, ids.max_initial_timestamp_index = rules.timestamps.timestamp_begin - 1, 50
    processors = [
        transformers.SuppressTokensLogitsProcessor(list(rules.suppress), device=DEVICE),
        transformers.WhisperTimeStampLogitsProcessor(ids, len(prompt)),
    ]

    def run(setup, processors):
        result = generate(
            model,
            setup,
            tokens,
            input_features=mel(clips),
            decoder_input_ids=torch.tensor([prompt] * batch, device=DEVICE),
            logits_processor=transformers.LogitsProcessorList(processors),
        )
        assert len(result[0]) == len(prompt) + tokens

    return {
        (setup + note, tokens): lambda setup=setup, used=used: run(setup, used)
        for setup in SETUPS
        for note, used in [("", processors), (" without timestamp rules", [])]
    }


def voxtral(config, batch, tokens, _):
    model = build(
        transformers.VoxtralForConditionalGeneration,
        transformers.VoxtralConfig(**settings(config)),
        torch.bfloat16,
    )
    for layer in model.model.audio_tower.layers:
        layer.compile()
    mel, clips, prompt = mel_maker(128, torch.bfloat16), bench.noise(batch), voxtral_bench.PROMPT

    def run(setup, count):
        ids = torch.tensor([prompt] * batch, device=DEVICE)
        result = generate(model, setup, count, input_ids=ids, input_features=mel(clips))
        assert len(result[0]) == len(prompt) + count

    return {
        (setup, count): lambda setup=setup, count=count: run(setup, count)
        for setup in SETUPS
        for count in (tokens, 1)
    }


def auristream(config, batch, tokens, folder):
    sys.path.insert(0, str(Path(folder).resolve().parent))
    authors = importlib.import_module(f"{Path(folder).resolve().name}.modeling_auristream")
    model = build(
        authors.AuriStreamModel, authors.AuriStreamConfig(**settings(config)), torch.bfloat16
    ).bfloat16()
    prompt, context = bench.random_tokens(batch, auristream_bench.PROMPT_LENGTH), bench.random_tokens(1, 4096)

    def run(count):
        return model.generate(torch.from_numpy(prompt).to(DEVICE), count)[0].tolist()

    def states():
        output = model(torch.from_numpy(context).to(DEVICE), output_hidden_states=True)
        return output.last_hidden_state.float().cpu().numpy()

    return {
        ("authors", tokens): lambda: run(tokens),
        ("authors", 1): lambda: run(1),
        ("authors", "states"): states,
    }


def seconds(work):
    """The median of five runs, or of as many as start within three seconds."""
    times = []
    while len(times) < 5 and sum(times) < 3:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.no_grad()
def serve(size, batch, tokens, authors_folder=None):
    transformers.logging.set_verbosity_error()
    config, start = published_sizes()[size][0], time.perf_counter()
    jobs = globals()[config["model_type"].lower()](config, int(batch), int(tokens), authors_folder)
    for (setup, _), work in jobs.items():
        for _ in range({"compiled": 2, "sdpa": 1, "authors": 1}.get(setup, 0)):
            work()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
    print(
        f"{size}, batch {batch}: ready after {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True
    )
    print("ready", flush=True)
    sys.stdin.readline()
    times = {}
    for (setup, name), work in jobs.items():
        times.setdefault(setup, {})[name] = seconds(work)
    print(json.dumps(times), flush=True)


def cold(folder):
    """What a new process does before its first transcript. Compiling would take far longer."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float16, device_map=DEVICE
    )
    whisper_runs(model, published_sizes()["turbo"][0], 1, whisper_bench.TOKENS)[
        "sdpa", whisper_bench.TOKENS
    ]()


def save(folder):
    random_whisper(published_sizes()["turbo"][0]).save_pretrained(folder)


def ceiling():
    """Print the card's rates of arithmetic and of copying."""
    side, name = (8192, torch.cuda.get_device_name()) if DEVICE == "cuda" else (512, "cpu")
    a, b = (torch.randn(side, side, device=DEVICE, dtype=torch.bfloat16) for _ in range(2))
    source, target = (torch.randn(8 * side**2, device=DEVICE) for _ in range(2))

    def each(work):
        work()
        return seconds(lambda: ([work() for _ in range(10)], getattr(torch, DEVICE).synchronize())) / 10

    report = {"card": name, "bytes_per_second": 2 * source.nbytes / each(lambda: target.copy_(source))}
    report |= {"flops": 2 * side**3 / each(lambda: a @ b)}
    print(json.dumps(report | {"torch": torch.__version__, "transformers": transformers.__version__}))


if __name__ == "__main__":
    {"serve": serve, "cold": cold, "save": save, "ceiling": ceiling}[sys.argv[1]](*sys.argv[2:])
