"""Whisper's published sizes, and the work that `refimpl bench` times."""

from typing import Any

from ..bench import median_seconds, noise, rates
from ..engine import Request
from ..errors import InputError
from ..reference.arrays import Array
from ..reference.mel import RATE
from ..reference.sampling import Rules, Timestamps
from .model import Whisper
from .tokenizer import PUBLISHED

TOKENS = 100  # generated for each row by default


def config(width: int, layers: int, decoder_layers: int | None = None, v3: bool = False) -> dict[str, Any]:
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


# Each published size's config.json and its parameter count.
SIZES = {
    "tiny": (config(384, 4), 38e6),
    "base": (config(512, 6), 73e6),
    "small": (config(768, 12), 242e6),
    "medium": (config(1024, 24), 764e6),
    "large-v3": (config(1280, 32, v3=True), 1.54e9),
    "turbo": (config(1280, 32, 4, v3=True), 809e6),
}


def whisper_work(vocabulary: int) -> tuple[list[int], Rules]:
    """A prompt for English, and the timestamp rules with the end of text banned."""
    if (ids := PUBLISHED.get(vocabulary)) is None:
        raise InputError(f"bench needs one of Whisper's own vocabularies, not one of {vocabulary} tokens")
    return [ids.sot, ids.sot + 1, ids.transcribe], Rules(
        suppress=(ids.eot,), timestamps=Timestamps(ids.eot, ids.timestamp_begin)
    )


def transcribe_noise(model: Whisper, clips: list[Array], tokens: int) -> None:
    prompt, rules = whisper_work(model.net.vocabulary)
    requests = [
        Request(prompt, tokens, encoded, rules=rules) for encoded in model.encode_audio([], clips, RATE)
    ]
    model.run(requests, len(clips))


def measure(model: Whisper, batch: int, tokens: int, repeats: int) -> dict[str, float]:
    clips = noise(batch)

    def seconds(count: int) -> float:
        return median_seconds(lambda: transcribe_noise(model, clips, count), repeats)

    whole, first = seconds(tokens), seconds(1)
    return {"times_real_time": 30 * batch / whole, **rates(whole, first, batch, tokens)}
