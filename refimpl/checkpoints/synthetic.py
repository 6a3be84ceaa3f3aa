"""Random weights at the published sizes, for timing a model without downloading it."""

import math
import zlib
from collections.abc import Container
from typing import Any

import numpy as np

from ..backend import Ops, as_dtype
from ..reference.weights import Array


def whisper(width: int, layers: int, decoder_layers: int | None = None, v3: bool = False) -> dict[str, Any]:
    sides = {"encoder": layers, "decoder": decoder_layers or layers}
    return {
        "model_type": "whisper",
        "d_model": width,
        "num_mel_bins": 128 if v3 else 80,
        "vocab_size": 51866 if v3 else 51865,
        **{f"{side}_layers": count for side, count in sides.items()},
        **{f"{side}_attention_heads": width // 64 for side in sides},
        **{f"{side}_ffn_dim": 4 * width for side in sides},
    }


def voxtral(width: int, hidden: int, layers: int) -> dict[str, Any]:
    audio = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_mel_bins": 128}
    text = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers, "head_dim": 128}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 131072}
    return {
        "model_type": "voxtral",
        "audio_token_id": 24,
        "audio_config": {**audio, "num_attention_heads": 20},
        "text_config": {**text, "model_type": "llama", "rope_theta": 1e8, "rms_norm_eps": 1e-5},
    }


def auristream(width: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": "AuriStream",
        "n_embd": width,
        "n_layer": layers,
        "n_head": heads,
        "vocab_size": 8192,
    }


# Each size's config.json and its parameter count.
PUBLISHED: dict[str, tuple[dict[str, Any], float]] = {
    "tiny": (whisper(384, 4), 38e6),
    "base": (whisper(512, 6), 73e6),
    "small": (whisper(768, 12), 242e6),
    "medium": (whisper(1024, 24), 764e6),
    "large-v3": (whisper(1280, 32, v3=True), 1.54e9),
    "turbo": (whisper(1280, 32, 4, v3=True), 809e6),
    "voxtral-mini": (voxtral(3072, 8192, 30), 4.68e9),
    "voxtral-small": (voxtral(5120, 32768, 40), 24.3e9),
    "auristream-100m": (auristream(768, 12, 12), 98e6),
    "auristream-1b": (auristream(1280, 48, 16), 965e6),
    "auristream-7b": (auristream(2560, 96, 32), 7.6e9),
}


class RandomTensors:
    """Stands in for a checkpoint's files. Each tensor is cut from one repeating run of normal values."""

    origin = "random weights"

    def __init__(self, ops: Ops, parameters: int, half: str) -> None:
        self.xp, self.parameters = ops.xp, parameters
        values = 0.02 * np.random.default_rng(0).standard_normal(1_000_003, np.float32)
        self.values = ops.asarray(values.astype(as_dtype(half)))

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], kept: Container[str] = ()) -> Array:
        run = self.xp.roll(self.values, zlib.crc32(name.encode()) % len(self.values))
        count = math.prod(shape)
        values = self.xp.tile(run, -(-count // len(run)))[:count].copy().reshape(shape)
        is_gain = len(shape) == 1 and name.endswith("weight")
        return (values.astype("float32") + 1).astype(values.dtype) if is_gain else values
