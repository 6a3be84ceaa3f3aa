"""A Whisper that costs what turbo or large-v3 costs, and transcribes as whisper-tiny does.

Random weights cannot time `transcribe`, since their text trips every retry. This widens and deepens the real
whisper-tiny to a published shape and keeps its function.

    python benchmarks/stand_in.py PACKED    # needs the hub: tiny in int8 and the voice detector, 50 MB

gpu_jobs.py builds the stand-ins from PACKED, with no network. Each of tiny's units appears three times.
The added layers come first. They weigh two of the copies by +1 and -1, so they do full arithmetic on ordinary
values and add nothing. A stand-in keeps tiny's 80 mel bins and has an untied head. It is for timing only:
its accuracy is about tiny's, so it retries somewhat more than the real model.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from refimpl.backend import Ops
from refimpl.checkpoints.hub import fetch
from refimpl.vad import load_detector

FILES = ["config.json", "generation_config.json", "tokenizer.json"]
DEPTHS = {"turbo": (32, 4), "large-v3": (32, 32)}  # of the encoder and the decoder
WIDTH, TINY_DEPTH = 1280, 4
MEAN, NOTHING = (1 / 3, 1 / 3, 1 / 3), (1 / 3, -1 / 3, 0)  # ways to weigh the three copies


def pack(folder):
    load_detector(Ops(), str(folder / "hub"))
    for name in FILES:
        shutil.copy(fetch("openai/whisper-tiny", name), folder / name)
    packed = {}
    for name, w in load_file(fetch("openai/whisper-tiny", "model.safetensors")).items():
        if w.ndim != 2 or "positions" in name:
            packed[name] = w.astype(np.float16)
            continue
        groups = w.reshape(-1, 64)
        scale = (np.abs(groups).max(1, keepdims=True) / 127).clip(1e-7).astype(np.float16)
        packed[name] = np.rint(groups / scale).clip(-127, 127).astype(np.int8).reshape(w.shape)
        packed[f"{name}:scale"] = scale
    save_file(packed, folder / "packed.safetensors")


def unpack(folder):
    packed = load_file(folder / "packed.safetensors")
    return {
        name: (w.reshape(-1, 64) * np.float32(packed.get(f"{name}:scale", 1))).reshape(w.shape)
        for name, w in packed.items()
        if ":" not in name
    }


def spread(w, axis, weights=(1, 1, 1)):
    """Three weighted copies along an axis, then zeros: 384 becomes 1,280 and 1,536 becomes 5,120."""
    rest = np.zeros_like(np.take(w, range(w.shape[axis] // 3), axis))
    return np.concatenate([w * share for share in weights] + [rest], axis)


def widen(name, w, silent=False):
    if "layer_norm" in name:  # a tenth of the units are zero, which lowers the variance
        return spread(w * (0.9**0.5 if name.endswith("weight") else 1), 0)
    if "embed_" in name:
        return spread(w - w.mean(1, keepdims=True), 1)
    if "out_proj" in name or "fc2" in name:  # these write to the residual stream, whose mean must stay zero
        w = spread(w - w.mean(0), 0)
        return w * (not silent) if w.ndim == 1 else spread(w, 1, NOTHING if silent else MEAN)
    return spread(w, 0) if w.ndim == 1 or "conv1" in name else spread(spread(w, 0), 1, MEAN)


def enlarged(tiny, depths):
    yield "proj_out.weight", spread(tiny["model.decoder.embed_tokens.weight"], 1, MEAN)
    for name, w in tiny.items():
        if ".layers." not in name:
            yield name, widen(name, w)
            continue
        _, side, _, layer, rest = name.split(".", 4)
        *added, last = range(int(layer), depths[side], TINY_DEPTH)
        silent = widen(name, w, silent=True).astype(np.float16)
        yield from ((f"model.{side}.layers.{i}.{rest}", silent) for i in added)
        yield f"model.{side}.layers.{last}.{rest}", widen(name, w)


def build(packed, folder, size):
    """`size` is one of DEPTHS, or tiny for the model as it is."""
    weights = unpack(packed).items()
    config, generation = (json.loads((packed / name).read_text()) for name in FILES[:2])
    if size != "tiny":
        depths = dict(zip(("encoder", "decoder"), DEPTHS[size]))
        weights = enlarged(dict(weights), depths)
        config |= {"d_model": WIDTH, "tie_word_embeddings": False}
        for side, depth in depths.items():
            config |= {f"{side}_layers": depth, f"{side}_attention_heads": 20, f"{side}_ffn_dim": 4 * WIDTH}
        added = depths["decoder"] - TINY_DEPTH
        generation["alignment_heads"] = [
            [layer + added, head] for layer, head in generation["alignment_heads"]
        ]
    folder.mkdir()
    shutil.copy(packed / "tokenizer.json", folder)
    for name, content in zip(FILES, (config, generation)):
        (folder / name).write_text(json.dumps(content))
    save_file(
        {name: np.ascontiguousarray(w, np.float16) for name, w in weights}, folder / "model.safetensors"
    )


if __name__ == "__main__":
    pack(Path(sys.argv[1]))
