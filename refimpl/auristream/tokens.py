"""Cochlear tokens: their files, trailing windows over a long sequence, and batches of short ones."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from ..arrayfiles import reading
from ..backend import Ops
from ..embedding.stream import States, Stream, Window, chosen
from ..reference import auristream
from ..reference.arrays import Array
from ..reference.layers import positions

RATE = 200  # tokens a second
NOT_AUDIO = (
    "AuriStream reads cochlear token ids, not audio; "
    'make them with the authors\' WavCoch model (see "Getting tokens" in docs/auristream.md)'
)


def read_tokens(path: str | os.PathLike[str]) -> Array:
    """A .npy file's array. WavCoch's [1, T] is one sequence."""
    advice = "" if os.fsdecode(path).lower().endswith(".npy") else f": {NOT_AUDIO}"
    with reading(path, f"not a whole .npy array of plain numbers{advice}"):
        ids = np.array(np.lib.format.open_memmap(path, "r"))  # which refuses a short file, and pickles
    return ids[0] if ids.ndim == 2 and len(ids) == 1 else ids


@dataclass
class TokenWindows:
    """Windows start at multiples of `hop`, and a position is computed in the first one that holds it.

    The last window is not moved back to fill the context: no result depends on what follows it.
    """

    ops: Ops
    w: auristream.AuriStream
    layers: Sequence[int]
    learned: bool  # whether each state passes through the norm that reads it next
    window: int
    hop: int

    def __post_init__(self) -> None:
        self.width, self.settings = self.w.norm.gain.shape[0], {"window": self.window, "hop": self.hop}

    def start(self, position: int) -> int:
        return max((position - self.window) // self.hop + 1, 0) * self.hop

    def open(self, index: int, x: tuple[str, Array]) -> AbstractContextManager[Stream]:
        name, ids = x
        return nullcontext(Stream(name, len(ids), RATE, len(ids) / RATE, self.cut(index, ids)))

    def cut(self, index: int, ids: Array) -> Iterator[list[Window]]:
        done = 0
        while done < len(ids):
            first = self.start(done)
            stop = min(first + self.window, len(ids))
            yield [Window(index, done, stop, done - first, ids[first:stop])]
            done = stop

    def fits(self, batch: list[Window]) -> bool:
        """First windows share a pass if their padding costs less than the passes that it saves."""
        most, lengths = self.ops.prefill_chunk_size, [len(window.data) for window in batch]
        overhead = most if self.ops.on_gpu else 32  # a pass's fixed cost, in positions
        apart = sum(lengths) + (len(batch) - 1) * overhead
        return not (batch[0].start or batch[-1].start) and len(batch) * max(lengths) <= min(most, apart)

    def states(self, batch: list[Window]) -> States:
        ops, w = self.ops, self.w
        tokens = np.zeros((len(batch), max(len(window.data) for window in batch)), np.int32)
        for row, window in zip(tokens, batch):
            row[: len(window.data)] = window.data  # no position sees the padding after it
        norms = [*(block.attention.norm for block in w.blocks), w.norm]
        every = auristream.states(ops, w, ops.asarray(tokens), positions(ops, *tokens.shape))
        for place, x in chosen(every, self.layers):
            x = x[:, batch[0].skip :, :]
            yield place, ops.norm(x, norms[self.layers[place]]) if self.learned else x
