"""Log-mels of windows of a recording. None is ever made of the whole, so memory stays flat."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..audio import Recording
from ..backend import Ops
from ..reference import mel
from ..reference.arrays import Array
from ..reference.mel import FRAME, HOP, WINDOW_FRAMES


class Window(NamedTuple):
    samples: Array  # up to 30 s, with 200 more at each end for the outer frames
    padding: str  # "audio": silence, as in transformers; or "mel": zeros in the mel, as in openai-whisper
    peak: float = -np.inf  # the largest log-mel value of the whole recording, if that sets the floor


def centred(recording: Recording, seek: int, size: int) -> Array:  # -> [160 size + 400] on the host
    """The samples under some frames, as `mel.centre` leaves them: mirrored before the recording starts."""
    first = seek * HOP - FRAME // 2
    samples = recording.read(first, first + size * HOP + FRAME)
    if first < 0:
        samples[:-first] = samples[-2 * first : -first : -1]
    return samples


def features(
    ops: Ops, windows: Sequence[Window], bins: int, size: int = WINDOW_FRAMES
) -> Array:  # -> [B,size,M]
    xp, samples = ops.xp, ops.mutable.xp.zeros((len(windows), size * HOP + FRAME), np.float32)
    content = np.ones((len(windows), size, 1), ops.wide)
    for i, window in enumerate(windows):
        samples[i, : len(window.samples)] = ops.mutable.asarray(window.samples)
        content[i, (len(window.samples) - FRAME) // HOP :] = window.padding == "audio"
    log = mel.log_energies(ops, ops.asarray(samples), bins)
    peaks = ops.asarray(np.array([window.peak for window in windows], ops.wide)[:, None, None])
    peaks = xp.maximum(peaks, xp.max(log, axis=(1, 2), keepdims=True))
    return mel.normalise(ops, log, peaks) * ops.asarray(content)


def peak_of(ops: Ops, recording: Recording, bins: int) -> float:
    """The largest log-mel value, the two frames that hang over the end included."""
    peak, frames, step = -10.0, len(recording) // HOP + 3, WINDOW_FRAMES * ops.encoder_batch_size
    for start in range(0, frames, step):
        samples = centred(recording, start, min(step, frames - start))
        with ops.active():
            peak = max(peak, float(ops.xp.max(mel.log_energies(ops, ops.asarray(samples), bins))))
    return peak
