"""Chunks: the speech of a recording with its long pauses taken out, in pieces that a model hears at once.

Time is counted in the mel's frames, 100 to the second.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..audio import Recording
from ..reference.arrays import Array
from ..reference.mel import HOP, RATE

SPEECH = 0.4  # the VAD's probability above which a frame is decoded
ONSET = 0.75  # but each sound must pass this somewhere
SURE_SPEECH = 0.9  # music and room sound rarely reach this
LONG_PAUSE = 100  # frames; a longer pause is taken out,
PADDING = 30  # except for this many frames on each side
SHORT_PAUSE = 20  # frames; a shorter one is a consonant
PHRASE = 600  # frames that a phrase lasts at most
WORD = 20  # frames of sure speech that must hold a word
SLACK, MAX_GAIN = 3, 15  # decibels by which a phrase may be quieter than the loudest, and is raised at most
WINDOW_COST = 100  # of one more encoder pass, on the scale of `Chunk.cut_costs`


def smooth(curve: Array, width: int) -> Array:
    """The mean of `width` frames around each one."""
    sums = np.cumsum(np.pad(curve, (width // 2 + 1, (width - 1) // 2), "edge"), dtype=np.float64)
    return (sums[width:] - sums[:-width]) / width


def moving_max(curve: Array, width: int) -> Array:
    """The largest value of about `width` frames around each one, in steps of a fortieth of that."""
    peaks = np.maximum.reduceat(curve, np.arange(0, len(curve), step := width // 40))
    return sliding_window_view(np.pad(peaks, 20, "edge"), 41).max(axis=1).repeat(step)[: len(curve)]


def runs(mask: Array, shortest: int = 1) -> list[tuple[int, int]]:
    """The start and stop of each stretch of True."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return [(start, stop) for start, stop in zip(edges[::2], edges[1::2]) if stop - start >= shortest]


@dataclass(frozen=True, eq=False)
class Chunk:
    """Frames of one recording, in order but not always adjacent. It is indexed like an array."""

    recording: Recording
    channel: int | None  # None is the mix
    frames: Array  # where each frame lies in the recording
    speech: Array  # each frame's probability of speech
    decibels: Array

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: slice | Array) -> "Chunk":
        arrays = self.frames, self.speech, self.decibels
        return Chunk(self.recording, self.channel, *(array[index] for array in arrays))

    def __add__(self, other: "Chunk") -> "Chunk":
        pairs = (self.frames, other.frames), (self.speech, other.speech), (self.decibels, other.decibels)
        return Chunk(self.recording, self.channel, *map(np.concatenate, pairs))

    @property
    def joins(self) -> list[int]:
        """The places at which something was taken out."""
        return (np.flatnonzero(np.diff(self.frames) > 1) + 1).tolist()

    def samples(self, margin: int | None = None) -> Array:
        """With a `margin`, the last frame is filled up, and so many zeros are added at each end."""
        samples = np.zeros(len(self) * HOP + 2 * (margin or 0), np.float32)
        available = self.recording.available
        for a, b in pairwise([0, *self.joins, len(self)]):
            start, stop = self.frames[a] * HOP, (self.frames[b - 1] + 1) * HOP
            self.recording.read(start, min(stop, available), self.channel, samples[(margin or 0) + a * HOP :])
        return samples[: len(samples) - max(stop - available, 0)] if margin is None else samples

    def times(self, start: int, stop: int) -> tuple[float, float]:
        """Where a stretch of the chunk lies in the recording, in seconds."""
        end = min(int(self.frames[stop - 1] + 1) / 100, self.recording.available / RATE)
        return int(self.frames[start]) / 100, end

    def without_long_pauses(self) -> "Chunk":
        """A sound that never reaches the onset counts as pause, unless it is last and may still reach it."""
        pause, keep = np.ones(len(self), bool), np.ones(len(self), bool)
        for start, stop in runs(self.speech > SPEECH):
            pause[start:stop] = stop < len(self) and self.speech[start:stop].max() <= ONSET
        for start, stop in runs(pause, LONG_PAUSE):
            keep[start + PADDING : stop - PADDING] = False
        return replace(self, speech=np.where(pause, np.minimum(self.speech, SPEECH), self.speech))[keep]

    def trimmed(self) -> "Chunk":
        """From the first speech to the last, with padding. It is empty if there is none."""
        if not (self.speech > ONSET).any():
            return self[:0]
        found = np.flatnonzero(self.speech > SPEECH)
        return self[max(found[0] - PADDING, 0) : found[-1] + 1 + PADDING]

    @cached_property
    def cut_costs(self) -> Array:
        """The harm of a cut at each frame: about 0 in a clear pause, and 150 in a loud vowel."""
        level = np.maximum(self.decibels, self.decibels.max() - 50)  # digital silence is no better a pause
        level = (smooth(level, 15) + smooth(level, 40)) / 2
        low, high = -moving_max(-level, 1000), moving_max(level, 1000)  # noise makes pauses shallow
        return 130 * ((level - low) / np.maximum(high - low, 1)) ** 2 + 20 * smooth(self.speech, 20)

    def best_pause(self, first: int, last: int) -> int:
        return first + int(self.cut_costs[first : last + 1].argmin())

    def cut(self, longest: int, ended: bool) -> tuple[list["Chunk"], "Chunk"]:
        """Nearly full chunks that end at pauses, and the rest. Unless it has `ended`, more frames follow.

        The cuts are a shortest path through the best place of each half second. Each also costs a window.
        """
        if len(whole := self.trimmed()) <= longest:
            return [], self
        places = np.array([0, *(whole.best_pause(at, at + 49) for at in range(50, len(whole) - 50, 50))])
        totals, following = whole.cut_costs[places] + WINDOW_COST, {}
        for i, reach in reversed(list(enumerate(places.searchsorted(places + longest, "right")))):
            if (left := (len(whole) - places[i]) / longest) > 1:
                following[i] = i + 1 + totals[i + 1 : reach].argmin()
                totals[i] += totals[following[i]]
            else:  # the rest will fill part of a window, or is the last chunk, which should not be short
                totals[i] += WINDOW_COST * (max(1 / 4 - left, 0) if ended else left)
        chunks, i = [], 0
        while i in following:
            chunks.append(whole[places[i] : places[following[i]]].trimmed())
            i = following[i]
        return chunks, self[self.frames >= whole.frames[places[i]]]

    @cached_property
    def quiet(self) -> Array:
        """The frames in pauses. The VAD bridges short ones, so these are found by their loudness."""
        return (self.speech <= SPEECH) | (smooth(self.decibels, 5) < moving_max(self.decibels, 200) - 30)

    def gains(self) -> Array:
        """For each frame, a factor that raises quiet phrases. Whisper skips the quieter of two speakers."""
        starts, stops = np.transpose(self.phrases)
        levels = np.maximum.reduceat(smooth(self.decibels, 10), starts)
        sure = np.add.reduceat(self.speech > SURE_SPEECH, starts) >= WORD
        decibels = sure * np.clip(levels.max(where=sure, initial=-200) - levels - SLACK, 0, MAX_GAIN)
        return (10 ** (smooth(decibels.repeat(stops - starts), 10) / 20)).astype(np.float32)

    @cached_property
    def phrases(self) -> list[tuple[int, int]]:
        """Ranges that cover the chunk and meet at pauses: at every clear one, and at more if they are few."""
        pauses = [(a, b) for a, b in runs(self.quiet, SHORT_PAUSE) if a > 0 and b < len(self)]
        joins = self.joins
        middles = [(a + b) // 2 for a, b in pauses if not any(a <= join <= b for join in joins)]
        edges = sorted([0, *joins, *middles, len(self)])
        return [part for start, stop in pairwise(edges) for part in self.divided(start, stop)]

    def divided(self, start: int, stop: int) -> list[tuple[int, int]]:
        """A range in parts that are no longer than a phrase."""
        if stop - start <= PHRASE:
            return [(start, stop)]
        at = self.best_pause(start + PHRASE // 4, stop - PHRASE // 4)
        return self.divided(start, at) + self.divided(at, stop)
