"""The processes that benchmarks/cpu.py times: on_cpu.py FUNCTION ARGUMENT...

Each imports only what it needs, as a user's script would. All are float32 and greedy, and are told that
the speech is English. Batched faster-whisper, by its own default, decodes no timestamps.
"""

import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path

PROMPT, NEW_TOKENS = list(range(100, 164)), 128
GREEDY = {"language": "en", "beam_size": 1, "best_of": 1}  # for faster-whisper


def transformers(size, path):
    import soundfile
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    name, (samples, rate) = f"openai/whisper-{size}", soundfile.read(path, dtype="float32")
    processor = WhisperProcessor.from_pretrained(name)
    model = WhisperForConditionalGeneration.from_pretrained(name, dtype="float32")
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * rate else {}
    inputs = processor(samples, sampling_rate=rate, return_tensors="pt", return_attention_mask=True, **whole)
    tokens = model.generate(**inputs, language="en", return_timestamps=True)
    return processor.batch_decode(tokens, skip_special_tokens=True)[0]


def load_faster_whisper(folder):
    from faster_whisper import WhisperModel

    threads = int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))
    return WhisperModel(folder, "cpu", compute_type="float32", cpu_threads=threads)


def faster_whisper(folder, path, batched=""):
    import soundfile
    from faster_whisper import BatchedInferencePipeline

    model, samples = load_faster_whisper(folder), soundfile.read(path, dtype="float32")[0]
    segments, _ = (BatchedInferencePipeline(model) if batched else model).transcribe(samples, **GREEDY)
    return "".join(segment.text for segment in segments)


def convert(size, folder):
    from ctranslate2.converters import TransformersConverter

    files = ["tokenizer.json", "preprocessor_config.json"]
    TransformersConverter(f"openai/whisper-{size}", copy_files=files).convert(folder)


def rate(generate):
    """New tokens a second, warm, without the time that the prompt takes."""

    def seconds(count):
        start = time.perf_counter()
        assert len(generate(count)) == count
        return time.perf_counter() - start

    seconds(2)
    return NEW_TOKENS / (seconds(NEW_TOKENS + 1) - seconds(1))


def decode_refimpl(name):
    from refimpl.families import load, load_random, published_sizes

    model = (load_random if name in published_sizes() else load)(name, "cpu")
    return rate(lambda count: model.generate(PROMPT, max_new_tokens=count, stop_tokens=()).tokens)


def decode_llama(name):
    import torch
    from transformers import AutoModelForCausalLM

    model, ids = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), torch.tensor([PROMPT])
    options = {"do_sample": False, "eos_token_id": None}
    return rate(lambda count: model.generate(ids, max_new_tokens=count, **options)[0, len(PROMPT) :])


def decode_auristream(size, folder):
    import torch

    from refimpl.families import published_sizes

    sys.path.insert(0, str(Path(folder).resolve().parent))
    authors = import_module(f"{Path(folder).resolve().name}.modeling_auristream")
    model = authors.AuriStreamModel(authors.AuriStreamConfig(**published_sizes()[size][0])).eval()
    with torch.inference_mode():
        return rate(lambda count: model.generate(torch.tensor([PROMPT]), count, temp=0.0)[0][0])


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
