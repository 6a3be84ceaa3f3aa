"""Our logits and greedy tokens against transformers', for Whisper, Voxtral, Llama or AuriStream checkpoints.

    python benchmarks/logits.py                                        # five real Whispers, in float32
    python benchmarks/logits.py FOLDER... --backend cuda --dtype float16

Errors are relative L2 from transformers in float32. In float32 ours must be within 1e-4, with the same
tokens; in 16 bits, within twice transformers' own at that precision. Needs the `golden` extra.
"""

import argparse
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

import refimpl
from refimpl.audio import read
from refimpl.whisper.tokenizer import ENGLISH_ONLY, PUBLISHED

WHISPERS = [f"openai/whisper-{size}" for size in ("tiny", "tiny.en", "base", "small", "large-v3-turbo")]
CLASSES = {
    "whisper": transformers.WhisperForConditionalGeneration,
    "voxtral": transformers.VoxtralForConditionalGeneration,
    "llama": transformers.LlamaForCausalLM,
}


def prompt_for(model):
    kind, size = model.config["model_type"], model.net.vocabulary
    if kind == "whisper" and (ids := PUBLISHED.get(size)):
        return [ids.sot, *[ids.sot + 1, ids.transcribe] * (size != ENGLISH_ONLY), ids.no_timestamps]
    text = np.random.default_rng(0).integers(30, size, 12).tolist()
    return [1, *[model.net.audio_token] * 375, *text] if kind == "voxtral" else text


def open_peer(model, dtype, authors):
    if (kind := model.config["model_type"]) in CLASSES:
        return CLASSES[kind].from_pretrained(model.folder, dtype=dtype)
    if authors is None:
        sys.exit("AuriStream is not in transformers: give --auristream")
    sys.path.insert(0, str(authors.resolve().parent))
    code = import_module(f"{authors.resolve().name}.modeling_auristream")
    peer = code.AuriStreamModel(code.AuriStreamConfig(**model.config))
    peer.load_state_dict(load_file(model.folder / "model.safetensors"))
    return peer.to(dtype)


def peer_logits(model, audio, dtype, authors):
    """A function from tokens to the peer's logits. Its mel is made by its own feature extractor."""
    device, dtype = "cuda" if model.ops.on_gpu else "cpu", getattr(torch, dtype)
    peer, inputs, name = open_peer(model, dtype, authors).to(device).eval(), {}, "input_ids"
    if audio is not None:
        bins = getattr(peer.config, "audio_config", peer.config).num_mel_bins
        features = transformers.WhisperFeatureExtractor(bins)(audio, sampling_rate=16000).input_features
        inputs = {"input_features": torch.tensor(np.array(features)).to(device, dtype)}
    if model.family == "Whisper":
        name, inputs = "decoder_input_ids", {"encoder_outputs": peer.model.encoder(**inputs)}
    return lambda tokens: (
        peer(**inputs, **{name: torch.tensor([tokens], device=device)}).logits[0].float().cpu().numpy()
    )


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def check(name, samples, args):
    model = refimpl.load(name, args.backend, args.dtype)
    audio = samples if model.config["model_type"] in ("whisper", "voxtral") else None
    prompt, exact = prompt_for(model), peer_logits(model, audio, "float32", args.auristream)
    banned = [] if model.net.audio_token is None else [model.net.audio_token]
    heard = None if audio is None else model.encode(audio)
    ours = model.generate(prompt, heard, args.tokens, suppress_tokens=banned, return_logits=True)

    # If the peer's likeliest token is ours at every step of our text, its greedy text is ours too.
    steps, stopped = len(ours.logits), ours.finish_reason == "stop"
    tokens = prompt + ours.tokens[: steps - 1]
    expected = exact(tokens)
    choices = expected[-steps:].copy()
    choices[:, banned] = -np.inf
    choices = choices.argmax(axis=1).tolist()
    same = sum(a == b for a, b in zip(choices, ours.tokens)) + (stopped and choices[-1] in model.stop_tokens)
    errors = np.array([error(model.logits(tokens, heard), expected), error(ours.logits, expected[-steps:])])
    row = f"| {name} | {errors[0]:.1e} | {errors[1]:.1e} | {same} of {steps} |"
    if args.dtype == "float32":
        return row, errors.max() <= 1e-4 and same == steps
    del exact
    narrow = peer_logits(model, audio, args.dtype, args.auristream)(tokens)
    theirs = np.array([error(narrow, expected), error(narrow[-steps:], expected[-steps:])])
    return f"{row} {theirs[0]:.1e} | {theirs[1]:.1e} |", (errors <= 2 * theirs).all()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=WHISPERS, help="folders or hub names")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--tokens", type=int, default=60, help="most tokens to generate")
    sample = Path(__file__).parent.parent / "examples" / "sample.flac"
    parser.add_argument("--audio", type=Path, default=sample, help="a recording, or 16 kHz samples as .npy")
    parser.add_argument("--auristream", type=Path, help="a package folder with the authors' code")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False  # or the float32 convolutions would keep only 10 bits
    samples = (np.load if args.audio.suffix == ".npy" else read)(args.audio)[: 30 * 16000]
    columns = ["Model", "One pass", "Cached steps", "Same greedy token"]
    columns += ["transformers, one pass", "transformers, those steps"] * (args.dtype != "float32") + [
        "Passes"
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    failures = 0
    for name in args.models:
        row, passed = check(name, samples, args)
        print(row, "yes |" if passed else "NO |", flush=True)
        failures += not passed
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
