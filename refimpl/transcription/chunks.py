"""Chunks: the speech of a recording with its long pauses taken out, in pieces that a model hears at once.

Time is counted in the mel's frames, 100 to the second.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from ..audio import Recording
from ..reference.arrays import Array
from ..reference.mel import HOP, RATE

SPEECH = 0.4  # the VAD's probability above which a frame is decoded
ONSET, ISOLATED = 0.75, 200  # but a sound with this many frames of pause on each side must pass the onset
SURE_SPEECH = 0.9  # music and room sound rarely reach this
LONG_PAUSE = 100  # frames; a longer pause is taken out,
PADDING = 30  # except for this many frames on each side
SHORT_PAUSE = 20  # frames; a shorter one is a consonant
PHRASE = 600  # frames that a phrase lasts at most


def smooth(curve: Array, width: int) -> Array:
    """The mean of `width` frames around each one."""
    sums = np.cumsum(np.pad(curve, (width // 2 + 1, (width - 1) // 2), "edge"), dtype=np.float64)
    return (sums[width:] - sums[:-width]) / width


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

    def samples(self) -> Array:
        spans = [(self.frames[a], self.frames[b - 1] + 1) for a, b in pairwise([0, *self.joins, len(self)])]
        read, available = self.recording.read, self.recording.available
        return np.concatenate([read(a * HOP, min(b * HOP, available), self.channel) for a, b in spans])

    def times(self, start: int, stop: int) -> tuple[float, float]:
        """Where a stretch of the chunk lies in the recording, in seconds."""
        end = min(int(self.frames[stop - 1] + 1) / 100, self.recording.available / RATE)
        return int(self.frames[start]) / 100, end

    def without_long_pauses(self) -> "Chunk":
        """And without faint, isolated sounds. The last sound stays, since it may not have ended."""
        keep = np.ones(len(self), bool)
        for start, stop in runs(self.speech <= SPEECH, LONG_PAUSE):
            keep[start + PADDING : stop - PADDING] = False
        rest, keep = self[keep], keep[keep]
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(rest.frames) > ISOLATED) + 1]):
            keep[start:stop] = rest.speech[start:stop].max() > ONSET
        return rest[keep]

    def trimmed(self) -> "Chunk":
        """From the first speech to the last, with padding. It is empty if there is none."""
        if not (self.speech > ONSET).any():
            return self[:0]
        found = np.flatnonzero(self.speech > SPEECH)
        return self[max(found[0] - PADDING, 0) : found[-1] + 1 + PADDING]

    def best_pause(self, first: int, last: int, toll: Array | float = 0.0) -> int:
        """The best place to cut from `first` to `last`. A clear pause is worth a `toll` of about 50."""
        margin = min(first, 50)
        near = self[first - margin : last + 50]
        level = np.maximum(near.decibels, near.decibels.max() - 50)  # digital silence is no better a pause
        level = (smooth(level, 15) + smooth(level, 40)) / 2
        cost = 45 * level / max(np.ptp(level), 1) + 20 * smooth(near.speech, 20)  # noise makes pauses shallow
        return first + int(np.argmin(cost[margin : margin + last - first + 1] + toll))

    def cut(self, longest: int, ended: bool) -> tuple[list["Chunk"], "Chunk"]:
        """Nearly full chunks that end at pauses, and the rest. Unless it has `ended`, more frames follow."""
        chunks, rest = [], self
        while (length := len(rest.trimmed())) > longest:
            rest = rest[max(int(np.argmax(rest.speech > SPEECH)) - PADDING, 0) :]
            first, last = longest // 2, min(longest, length - longest // 4) if ended else longest
            # An early cut wastes part of a window. At the end it is known how much room is left over anyway.
            early, spare = longest - np.arange(first, last + 1), -length % longest if ended else 0
            wasted = np.maximum(early - spare / (2 * ((length - 1) // longest) - 1), 0) / 100
            at = rest.best_pause(first, last, 4 * wasted + (wasted / 2) ** 3 + 15 * (early > spare))
            chunks.append(rest[:at].trimmed())
            rest = rest[at:]
        return chunks, rest

    @cached_property
    def quiet(self) -> Array:
        """The frames in pauses. The VAD bridges short ones, so these are found by their loudness."""
        loudest = np.lib.stride_tricks.sliding_window_view(np.pad(self.decibels[::5], 20, "edge"), 41).max(1)
        return (self.speech <= SPEECH) | (smooth(self.decibels, 5) < loudest.repeat(5)[: len(self)] - 30)

    @cached_property
    def phrases(self) -> list[tuple[int, int]]:
        """Ranges that cover the chunk and meet at pauses: at every clear one, and at more if they are few."""
        pauses = [(a, b) for a, b in runs(self.quiet, SHORT_PAUSE) if a > 0 and b < len(self)]
        joins = self.joins
        middles = [(a + b) // 2 for a, b in pauses if not any(a <= join <= b for join in joins)]

        def divided(start: int, stop: int) -> list[tuple[int, int]]:
            if stop - start <= PHRASE:
                return [(start, stop)]
            at = self.best_pause(start + PHRASE // 4, stop - PHRASE // 4)
            return divided(start, at) + divided(at, stop)

        edges = sorted([0, *joins, *middles, len(self)])
        return [part for start, stop in pairwise(edges) for part in divided(start, stop)]
