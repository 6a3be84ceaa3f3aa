"""Where a recording has speech, and on which channel. The VAD hears it in windows of 10 s."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from .. import vad
from ..audio import Recording
from ..engine import Batched, Work
from ..reference.arrays import Array
from ..reference.mel import HOP
from ..reference.vad import FRAME_LENGTH, FRAME_STEP
from .chunks import SPEECH, Chunk, smooth

WINDOW = vad.WINDOW // HOP  # frames
CHANNELS = (None, 0, 1)  # the mix, the left and the right
SAME_SPEECH = 0.3  # correlation of two channels' changes in loudness; different speakers give 0
BLEED = 15  # decibels by which a channel's copy of the other one is quieter


def power_of(xp: Any, samples: Array) -> Array:  # [W,160000] -> [W,1000]
    frames = samples.reshape(-1, HOP)
    power = xp.einsum("fs,fs->f", frames, frames) / HOP - xp.square(frames @ xp.full(HOP, 1 / HOP, "f"))
    return xp.maximum(power, 1e-14).reshape(len(samples), WINDOW)


def speech_probabilities(detector: vad.VoiceDetector, blocks: Sequence[Array]) -> Iterator[list[Array]]:
    """From each block's [W,160000] windows to their `power_of`, and the VAD's [W,589] frames."""
    ops, xp = detector.ops, detector.ops.xp
    with detector.active():
        samples = xp.concat([ops.asarray(block) for block in blocks])
        power = power_of(xp, samples)
        # The VAD normalises its input too, but not one that is very quiet.
        samples /= xp.sqrt(power.max(axis=1, keepdims=True))
        # In a constant window the VAD's norms magnify rounding errors, which it can take for speech.
        varies = samples.max(axis=1, keepdims=True) > samples.min(axis=1, keepdims=True)
        wait = ops.start_download(
            xp.concat([power, varies * (1 - detector.probabilities(samples)[:, :, 0])], axis=1)
        )
    return (np.hsplit(wait()[a:b], [WINDOW]) for a, b in pairwise(np.cumsum([0, *map(len, blocks)])))


def measure(detector: Batched | None, recording: Recording, channel: int | None, stops: Array) -> Work[Array]:
    """Speech and decibels, [2,W,1000], in the windows that end at `stops`. The first is padded at its end."""
    samples = np.zeros((len(stops), vad.WINDOW), np.float32)
    for row, stop in zip(samples, stops.tolist()):
        recording.read(max(stop - WINDOW, 0) * HOP, min(stop * HOP, recording.available), channel, row)
    speech = np.ones((len(stops), WINDOW), np.float32)
    if detector is None:
        power = power_of(np, samples)
    else:
        power, probabilities = yield detector._replace(item=samples)
        centres = HOP * np.arange(WINDOW) + HOP // 2
        for row, found in zip(speech, probabilities):
            row[:] = np.interp(centres, FRAME_LENGTH / 2 + FRAME_STEP * np.arange(len(found)), found)
    return np.stack([speech, 10 * np.log10(power)])


def correlation(left: Array, right: Array, talking: Array) -> float:
    """Of the changes in loudness, which a delay, an echo or a difference in level leaves alike."""
    levels = [smooth(np.maximum(decibels, decibels.max() - 50), 5) for decibels in (left, right)]
    a, b = ((level[5:] - level[:-5])[talking[5:]] for level in levels)
    return float(a @ b / max(np.sqrt((a @ a) * (b @ b)), 1e-9))


def scan(detector: Batched | None, recording: Recording, start: int, stop: int) -> Work[list[Chunk]]:
    """A block of frames as each of `CHANNELS` has it. A window's speech goes to the mix or to the sides.

    The samples must have arrived. A short block is heard together with the audio before it.
    """
    starts = np.arange(start, stop, WINDOW)
    stops = np.minimum(starts + WINDOW, stop)
    mix = yield from measure(detector, recording, None, stops)
    sides = np.zeros((2, *mix.shape))  # [channel, speech or decibels, W, 1000]
    if recording.channels == 2:
        for channel in (0, 1):
            sides[channel, 1] = (yield from measure(None, recording, channel, stops))[1]
        for i in np.flatnonzero((mix[0] > SPEECH).any(axis=1)):
            (left, right), talking = sides[:, 1, i], mix[0, i] > SPEECH
            lead = smooth(left, 30) - smooth(right, 30)
            alike = correlation(left, right, talking) > SAME_SPEECH
            if not alike or np.median(np.abs(lead[talking])) > BLEED:
                mix[0, i] = 0
                for channel, own in enumerate([lead > -BLEED, lead < BLEED]):
                    [[speech], _] = yield from measure(detector, recording, channel, stops[i : i + 1])
                    sides[channel, 0, i] = speech * (own | (not alike))
    frames = np.maximum(stops - WINDOW, 0)[:, None] + np.arange(WINDOW)
    new = (frames >= starts[:, None]) & (frames < stops[:, None])
    return [Chunk(recording, c, frames[new], *found[:, new]) for c, found in zip(CHANNELS, [mix, *sides])]
