"""AuriStream's published sizes, and the work that `refimpl bench` times."""

from typing import Any

from ..bench import generation, median_seconds, random_tokens
from .model import AuriStream

TOKENS = 500  # generated for each row by default
PROMPT_LENGTH = 500


def config(width: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": "AuriStream",
        "n_embd": width,
        "n_layer": layers,
        "n_head": heads,
        "vocab_size": 8192,
    }


# Each published size's config.json and its parameter count.
SIZES = {
    "auristream-100m": (config(768, 12, 12), 98e6),
    "auristream-1b": (config(1280, 48, 16), 965e6),
    "auristream-7b": (config(2560, 96, 32), 7.6e9),
}


def measure(model: AuriStream, batch: int, tokens: int, repeats: int) -> dict[str, float]:
    prompts = random_tokens(batch, PROMPT_LENGTH, model.net.vocabulary)
    figures = generation(model, prompts, None, tokens, repeats, temperature=1.0)
    ids = random_tokens(1, model.net.context, model.net.vocabulary)[0]
    return {**figures, "full_context_states_ms": 1e3 * median_seconds(lambda: model.embed(ids), repeats)}
