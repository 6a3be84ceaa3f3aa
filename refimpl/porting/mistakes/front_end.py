"""Mistakes in the mel."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ...reference import mel
from ...reference.arrays import Array
from ..steps import Tracer, front_end, padded
from .base import Mistake


def htk_filters(bins: int, equal_areas: bool) -> Array:
    corners = 700 * np.expm1(np.linspace(0, np.log1p(mel.RATE / 2 / 700), bins + 2))
    return mel.triangles(corners) * (2 / (corners[2:] - corners[:-2]) if equal_areas else 1)


def wrong_mel(how: set[str], ops: Tracer, audio: Array, bins: int, frames: int) -> Array:
    """`mel.log_mel`, with the faults that `how` names."""
    samples, half = padded(audio, frames), mel.FRAME // 2
    pieces = samples.reshape(-1, frames * mel.HOP) if "chunks" in how else samples
    edges = (0, 2 * half) if "uncentred" in how else (half, half)
    pieces = np.pad(pieces, ((0, 0), edges), "constant" if how & {"uncentred", "zero edges"} else "reflect")
    window = np.hanning(mel.FRAME) if "symmetric" in how else mel.hann()
    filters = htk_filters(bins, "plain" not in how) if "htk" in how else mel.mel_filters(bins)
    tables = (ops.widen(table) for table in (window, mel.fourier(), filters * (1 + ("doubled" in how))))
    log = mel.filtered(ops, pieces, *tables).reshape(len(samples), -1, frames, bins)
    peak = log.max(axis=(2, 3) if "floor" in how else (1, 2, 3), keepdims=True)
    result = ((np.maximum(log, peak - 8) + 4) / 4).reshape(len(samples), -1, bins)
    if "zeros" in how:
        result[:, audio.shape[1] // mel.HOP :] = 0
    return ops.tap("mel", result)


def front_ends() -> Iterator[Mistake]:
    def fault(cause: str, detail: str, *how: str, odds: float = 4) -> Mistake:
        def applies(audio: Array, _: int, frames: int) -> bool:
            return audio.shape[1] > frames * mel.HOP or not {"floor", "chunks"} & set(how)

        return Mistake(cause, detail, front_end, partial(wrong_mel, set(how)), applies, odds)

    yield fault("uncentred frames", "frame t is to be centred on sample 160 t", "uncentred")
    yield fault("uncentred frames", "the power is doubled too", "uncentred", "doubled", odds=1)
    yield fault("symmetric window", "the Hann window is periodic: it divides by 400, not 399", "symmetric")
    yield fault("HTK mel scale", "the filters are on Slaney's scale", "htk")
    yield fault("HTK mel scale", "the filters are on Slaney's scale, and of equal area", "htk", "plain")
    detail = "the floor is 8 under the whole clip's maximum"
    yield fault("per-chunk mel floor", detail, "floor")
    yield fault(
        "per-chunk mel floor", f"{detail}, and frames run across the chunks' edges", "floor", "chunks"
    )
    yield fault("per-chunk spectrum", "frames run across the chunks' edges", "chunks", odds=1)
    yield fault("zero edge padding", "the ends of the audio are to be mirrored", "zero edges", odds=1)
    yield fault("doubled power", "the mirrored half of the spectrum is not to be added", "doubled", odds=1)
    detail = (
        "as openai-whisper's transcribe does; transformers pads the audio. Leave out `audio` to accept it"
    )
    yield fault("mel padded with zeros", detail, "zeros", odds=2)
