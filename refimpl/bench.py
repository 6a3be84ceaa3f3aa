"""The work that `refimpl bench` times: from samples or ids in host memory to results in host memory.

Inputs are random and the number of tokens is forced, so real and random weights take the same time.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .engine import Request
from .errors import InputError
from .reference.mel import RATE, WINDOW_SAMPLES
from .reference.sampling import Rules, Timestamps
from .whisper.tokenizer import PUBLISHED

TOKENS = {"Whisper": 100, "Voxtral": 256, "AuriStream": 500}  # generated for each row by default
AURISTREAM_PROMPT = 500


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """After two untimed runs: a GPU compiles its kernels in the first, and records passes in the second."""
    times = []
    for _ in range(repeats + 2):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def noise(clips: int) -> list[np.ndarray[Any, Any]]:
    return list(0.1 * np.random.default_rng(0).standard_normal((clips, WINDOW_SAMPLES), np.float32))


def whisper_work(vocabulary: int) -> tuple[list[int], Rules]:
    """A prompt for English, and the timestamp rules with the end of text banned."""
    if (ids := PUBLISHED.get(vocabulary)) is None:
        raise InputError(f"bench needs one of Whisper's own vocabularies, not one of {vocabulary} tokens")
    return [ids.sot, ids.sot + 1, ids.transcribe], Rules(
        banned=(ids.eot,), timestamps=Timestamps(ids.eot, ids.timestamp_begin)
    )


def voxtral_prompt() -> list[int]:
    return [1, 3, 25, *[24] * 375, 4, 34]


def random_tokens(batch: int, length: int, vocabulary: int = 8192) -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).integers(0, vocabulary, (batch, length))


def transcribe_noise(model: Any, clips: list[np.ndarray[Any, Any]], tokens: int) -> None:
    prompt, rules = whisper_work(model.net.vocabulary)
    requests = (
        Request(prompt, tokens, encoded) for encoded in model.encode_audio([prompt] * len(clips), clips, RATE)
    )
    model.run(requests, rules, len(clips))


def whisper(model: Any, batch: int, tokens: int, repeats: int) -> dict[str, float]:
    clips = noise(batch)

    def seconds(count: int) -> float:
        return median_seconds(lambda: transcribe_noise(model, clips, count), repeats)

    whole, first = seconds(tokens), seconds(1)
    return {"times_real_time": 30 * batch / whole, **rates(whole, first, batch, tokens)}


def voxtral(model: Any, batch: int, tokens: int, repeats: int) -> dict[str, float]:
    if model.net.audio_token is None:  # a plain Llama
        return generation(model, random_tokens(batch, 380, model.net.vocabulary), None, tokens, repeats)
    return generation(model, [voxtral_prompt()] * batch, noise(batch), tokens, repeats)


def auristream(model: Any, batch: int, tokens: int, repeats: int) -> dict[str, float]:
    figures = generation(
        model,
        random_tokens(batch, AURISTREAM_PROMPT, model.net.vocabulary),
        None,
        tokens,
        repeats,
        temperature=1.0,
    )
    ids = random_tokens(1, model.net.context, model.net.vocabulary)[0]
    return {**figures, "full_context_states_ms": 1e3 * median_seconds(lambda: model.embed(ids), repeats)}


def generation(
    model: Any, prompts: Any, audio: Any, tokens: int, repeats: int, **options: Any
) -> dict[str, float]:
    if len(prompts[0]) + tokens > model.net.context:
        raise InputError(f"{tokens} new tokens pass the context of {model.net.context}")

    def seconds(count: int) -> float:
        return median_seconds(
            lambda: model.generate(
                prompts, audio, count, seed=0, stop_tokens=(), batch_size=len(prompts), **options
            ),
            repeats,
        )

    return rates(seconds(tokens), seconds(1), len(prompts), tokens)


def rates(whole: float, first: float, batch: int, tokens: int) -> dict[str, float]:
    return {
        "seconds": whole,
        "first_token_ms": 1e3 * first,
        "decode_tokens_per_second": batch * (tokens - 1) / (whole - first),
    }


def measure(model: Any, batch: int = 1, tokens: int | None = None, repeats: int = 5) -> dict[str, Any]:
    tokens = tokens or TOKENS[model.family]
    work = {"Whisper": whisper, "Voxtral": voxtral, "AuriStream": auristream}[model.family]
    return {"batch": batch, "tokens": tokens, "repeats": repeats, **work(model, batch, tokens, repeats)}
