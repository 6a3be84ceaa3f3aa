"""What the families' benchmarks share. Times run from inputs in host memory to results there.

Inputs are random and the number of tokens is forced, so real and random weights take the same time.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .errors import InputError
from .reference.arrays import Array
from .reference.mel import WINDOW_SAMPLES


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """After two untimed runs: a GPU compiles its kernels in the first, and records passes in the second."""
    times = []
    for _ in range(repeats + 2):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def noise(clips: int) -> list[Array]:
    return list(0.1 * np.random.default_rng(0).standard_normal((clips, WINDOW_SAMPLES), np.float32))


def random_tokens(batch: int, length: int, vocabulary: int = 8192) -> Array:
    return np.random.default_rng(0).integers(0, vocabulary, (batch, length))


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
