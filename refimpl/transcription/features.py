"""Log-mels of pieces of a recording. None is ever made of the whole, so memory stays flat."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..audio import Recording
from ..backend import Ops
from ..reference import mel
from ..reference.arrays import Array
from ..reference.mel import FRAME, HOP, WINDOW_FRAMES

QUIET = 0.1  # a window whose loudest sample is below this is raised to it


class Window(NamedTuple):
    recording: Recording
    seek: int  # the first frame
    size: int  # frames of content; padding fills the rest
    padding: str = "audio"  # silence, as in transformers; or "mel": zeros in the mel, as in openai-whisper
    peak: float | None = None  # of the whole recording; with None the window is levelled by itself
    backwards: bool = False


def centred(recording: Recording, seek: int, size: int) -> Array:  # -> [160 size + 400] on the host
    """The samples under some frames, as `mel.centre` leaves them: mirrored before the recording starts."""
    first = seek * HOP - FRAME // 2
    samples = recording.read(first, first + size * HOP + FRAME)
    if first < 0:
        samples[:-first] = samples[-2 * first : -first : -1]
    return samples


def features(ops: Ops, windows: Sequence[Window], bins: int) -> Array:  # -> [B,3000,M]
    """The windows are all levelled in the same way."""
    xp = ops.xp
    samples = xp.zeros((len(windows), WINDOW_FRAMES * HOP + FRAME), xp.float32)
    for row, window in zip(samples, windows):
        content = ops.asarray(centred(window.recording, window.seek, window.size))
        row[: len(content)] = content[::-1] if window.backwards else content
    if windows[0].peak is None:
        samples *= xp.maximum(QUIET / xp.maximum(xp.abs(samples).max(axis=1, keepdims=True), 1e-12), 1)
    log = mel.log_energies(ops, samples, bins)
    peak = log.max(axis=(1, 2), keepdims=True) if windows[0].peak is None else None
    if peak is None:
        peak = ops.asarray(np.array([window.peak for window in windows], ops.wide))[:, None, None]
    result = mel.normalise(ops, log, peak)
    for row, window in zip(result, windows):
        if window.padding == "mel":
            row[window.size :] = 0
    return result


def blocks(ops: Ops, start: int, stop: int) -> Iterator[tuple[int, int]]:
    step = WINDOW_FRAMES * ops.encoder_batch_size
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


def peak_of(ops: Ops, recording: Recording, bins: int) -> float:
    """The largest log-mel value, the two frames that hang over the end included."""
    peak = -10.0
    for start, stop in blocks(ops, 0, len(recording) // HOP + 3):
        samples = centred(recording, start, stop - start)
        with ops.active():
            peak = max(peak, float(mel.log_energies(ops, ops.asarray(samples), bins).max()))
    return peak
