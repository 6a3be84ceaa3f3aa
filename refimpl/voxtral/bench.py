"""Voxtral's published sizes, and the work that `refimpl bench` times."""

from typing import Any

from ..bench import generation, noise, random_tokens
from .checkpoint import AUDIO, TEXT
from .model import Voxtral

TOKENS = 256  # generated for each row by default
PROMPT = [1, 3, 25, *[24] * 375, 4, 34]


def config(width: int, hidden: int, layers: int) -> dict[str, Any]:
    text = {**TEXT, "hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
    audio = dict(AUDIO.values())
    return {"model_type": "voxtral", "audio_token_id": 24, "audio_config": audio, "text_config": text}


# Each published size's config.json and its parameter count.
SIZES = {
    "voxtral-mini": (config(3072, 8192, 30), 4.68e9),
    "voxtral-small": (config(5120, 32768, 40), 24.3e9),
}


def measure(model: Voxtral, batch: int, tokens: int, repeats: int) -> dict[str, float]:
    if model.net.audio_token == -1:  # a plain Llama
        return generation(model, random_tokens(batch, 380, model.net.vocabulary), None, tokens, repeats)
    return generation(model, [PROMPT] * batch, noise(batch), tokens, repeats)
