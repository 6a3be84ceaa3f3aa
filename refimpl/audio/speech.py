"""What a recording sounds like, frame by frame, and from that the spans that are worth decoding.

Only steady sound is thrown away here: silence, hiss and hum. Every measure is a ratio, so loudness plays
no part. Music is only set apart from the speech around it; the model then decides what is in it.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from ..backend import Ops
from ..reference.arrays import Array
from ..reference.mel import WINDOW_FRAMES
from .pauses import Curve, cuts, quietest, smooth

Span: TypeAlias = tuple[int, int]  # first and last-plus-one frame, 100 to the second
BINS = 80
CONTEXT = 20  # frames that `measure` needs on each side
CHANGE = 4.0  # decibels; white noise stays near 3, and speech 8 dB under it reaches 10
MARGIN = 50  # frames kept beside any sound
GAP = 500  # frames of steady sound that part two spans
EDGE = 100  # and those that are worth trimming from a span's end
MUSIC = 800  # frames of music that get a span of their own


def moving(x: Array, width: int) -> Array:  # [T, ...] -> [T - width + 1, ...]
    total: Array = sum((x[i : len(x) - width + 1 + i] for i in range(1, width)), x[: len(x) - width + 1])
    return total / width


def measure(ops: Ops, log: Array) -> Array:  # [CONTEXT + T + CONTEXT, 80] log-mel -> [4,T]
    """Loudness, its change, and the likeness of the partials over a short time and over a long one."""
    xp, energy = ops.xp, 10**log

    def at(x: Array, offset: int) -> Array:
        spare = (len(x) - len(log)) // 2 + CONTEXT
        return x[spare + offset : len(x) - spare + offset]

    bands = 10 * xp.log10(moving(energy.reshape(len(log), 8, -1).sum(axis=-1), 15))
    bands = xp.maximum(bands, bands.max(axis=1, keepdims=True) - 80)  # all that the model can hear
    change = xp.abs(at(bands, 10) - at(bands, -10)).max(axis=1)

    # The partials up to 3.4 kHz: the spectrum less its envelope, as a vector of nearly unit length.
    spectrum = xp.log10(moving(energy, 3))
    spectrum = xp.maximum(spectrum, spectrum.max(axis=1, keepdims=True) - 3.5)
    partials = spectrum[:, 3:57] - moving(spectrum[:, :60].T, 7).T
    partials /= xp.sqrt((partials * partials).sum(axis=1, keepdims=True) + 0.3)

    def likeness(a: int, b: int) -> Array:
        return (at(partials, a) * at(partials, b)).sum(axis=1)

    far = xp.stack([likeness(0, lag) for lag in (-18, -9, 9, 18)]).max(axis=0)
    return xp.stack([10 * xp.log10(at(energy, 0).sum(axis=1)), change, likeness(-2, 2), far])


class Survey(NamedTuple):
    decibels: Curve
    sound: Curve  # something changes
    voice: Curve  # partials last 40 ms, unlike noise, but not 90 ms, unlike notes: one frame in 8 of speech
    held: Curve  # 0 to 1: how far the sound is made of held notes

    @classmethod
    def of(cls, measures: Curve) -> "Survey":
        decibels, change, near, far = measures
        sound = change > CHANGE
        return cls(decibels, sound, sound & (smooth(near - np.maximum(far, 0.2), 8) > 0.1), smooth(far, 30))

    def loudness(self, start: int, stop: int) -> Curve:
        return self.decibels[start:stop]

    def voiced(self, start: int, stop: int) -> int:
        return int(np.count_nonzero(self.voice[max(start, 0) : stop]))

    def lively(self, start: int, stop: int) -> Curve:
        """The frames that could be speech: changing, and more than pure notes."""
        return start + np.flatnonzero(self.sound[start:stop] & (self.held[start:stop] < 0.93))

    def spans(self, start: int, stop: int) -> list[Span]:
        """Where speech may be, in pieces that fit a window and end at pauses."""
        if stop - start < EDGE + MARGIN:  # too short to be called steady
            return [(start, stop)]
        parts = (part for span in self.sounding([(start, stop)]) for part in self.around_music(*span))
        pieces = (cuts(self.loudness, *part, WINDOW_FRAMES) for part in parts)
        return list(self.sounding(piece for group in pieces for piece in group))

    def halves(self, start: int, stop: int) -> list[Span]:
        third = (stop - start) // 3
        middle = start + third + quietest(self.decibels[start + third : stop - third])
        return list(self.sounding([(start, middle), (middle, stop)]))

    def sounding(self, spans: Iterable[Span]) -> Iterator[Span]:
        for start, stop in spans:
            frames = start + np.flatnonzero(self.sound[start:stop])
            for run in np.split(frames, np.flatnonzero(np.diff(frames) > GAP) + 1) if len(frames) else ():
                first, last = int(run[0]), int(run[-1])
                # In loud noise, weak words beside the strong ones go unnoticed, so more is kept.
                noisy = np.ptp(self.decibels[max(first - MARGIN, start) : min(last + MARGIN, stop)]) < 25
                margin = GAP // 2 if noisy else MARGIN
                first, last = first - margin, last + margin
                yield start if first - start < EDGE else first, stop if stop - last < EDGE else last

    def around_music(self, start: int, stop: int) -> list[Span]:
        """Whisper skips or misplaces speech that follows music in one window, so they get one each."""
        marks = np.concatenate([[start], start + np.flatnonzero(self.voice[start:stop]), [stop]])
        edges = [start]
        for i in np.flatnonzero(np.diff(marks) > MUSIC):
            before, after = marks[i : i + 2].tolist()
            if np.median(self.held[before:after]) > 0.8:
                edges += [self.pause(before + 30, before + 180)] * (before > start)
                edges += [self.pause(after - 180, after - 30)] * (after < stop)
        return list(pairwise([*edges, stop]))

    def pause_near(self, frame: int, start: int, stop: int) -> int | None:
        """A moment beside `frame` that is far quieter than the speech from `start` to `stop`."""
        level, first = smooth(self.decibels[start:stop], 20), max(frame - start - 25, 0)
        at = first + int(level[first : first + 50].argmin())
        return start + at if level[at] < np.percentile(level, 75) - 20 else None

    def pause(self, start: int, stop: int) -> int:
        """The quietest place in a short range, away from anything but pure notes."""
        return start + quietest(self.decibels[start:stop] - 20 * (self.held[start:stop] >= 0.93))
