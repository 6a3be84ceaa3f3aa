"""Voxtral's published sizes, and the work that `refimpl bench` times."""

from typing import Any

from ..bench import generation, noise, random_tokens
from .model import Voxtral

TOKENS = 256  # generated for each row by default
PROMPT = [1, 3, 25, *[24] * 375, 4, 34]


def config(width: int, hidden: int, layers: int) -> dict[str, Any]:
    audio = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_mel_bins": 128}
    text = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers, "head_dim": 128}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 131072}
    return {
        "model_type": "voxtral",
        "audio_token_id": 24,
        "audio_config": {**audio, "num_attention_heads": 20},
        "text_config": {**text, "model_type": "llama", "rope_theta": 1e8, "rms_norm_eps": 1e-5},
    }


# Each published size's config.json and its parameter count.
SIZES = {
    "voxtral-mini": (config(3072, 8192, 30), 4.68e9),
    "voxtral-small": (config(5120, 32768, 40), 24.3e9),
}


def measure(model: Voxtral, batch: int, tokens: int, repeats: int) -> dict[str, float]:
    if model.net.audio_token == -1:  # a plain Llama
        return generation(model, random_tokens(batch, 380, model.net.vocabulary), None, tokens, repeats)
    return generation(model, [PROMPT] * batch, noise(batch), tokens, repeats)
