"""Cochlear tokens: their files, trailing windows over a long sequence, and batches of short ones."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..backend import Ops
from ..embedding.pooling import Host
from ..embedding.stream import Pass, chosen
from ..errors import InputError
from ..reference import auristream
from ..reference.arrays import Array
from ..reference.layers import positions
from ..reference.weights import Norm

RATE = 200  # tokens a second
NOT_AUDIO = (
    "AuriStream reads cochlear token ids, not audio; "
    'make them with the authors\' WavCoch model (see "Getting tokens" in docs/auristream.md)'
)


def read_tokens(path: str | os.PathLike[str]) -> Host:
    """A .npy file's array. WavCoch's [1, T] is one sequence."""
    try:
        with open(path, "rb") as file:
            is_npy = file.read(6) == np.lib.format.MAGIC_PREFIX
        # Mapping checks the header against the file's length, and refuses pickled objects.
        ids = np.array(np.lib.format.open_memmap(path, "r")) if is_npy else None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: not a whole .npy array of plain numbers ({error})") from error
    if ids is None:
        raise InputError(f"{path}: not a .npy file. {NOT_AUDIO}")
    return ids[0] if ids.ndim == 2 and len(ids) == 1 else ids


class Trailing(NamedTuple):
    """Windows start at multiples of `hop`, and a position is computed in the first one that holds it.

    The last window is not moved back to fill the context: no result depends on what follows it.
    """

    window: int
    hop: int

    def start(self, position: int) -> int:
        return max((position - self.window) // self.hop + 1, 0) * self.hop


class Sequences:
    """The rows of one call, which asks for each in turn and for the same layers. Short ones share a pass."""

    def __init__(self, ops: Ops, w: auristream.AuriStream, rows: Sequence[Host]) -> None:
        self.ops, self.w, self.rows = ops, w, rows
        self.ready: dict[int, list[tuple[int, Array]]] = {}

    def passes(
        self, row: int, trailing: Trailing, layers: Sequence[int], norms: Sequence[Norm] | None = None
    ) -> Iterator[Pass]:
        """`norms`, if given, has one for each layer of the model."""
        ops, ids, new = self.ops, self.rows[row], 0

        def states(tokens: Host, skip: int) -> Iterator[tuple[int, Array]]:  # [B,T] -> [B,T-skip,D] each
            every = auristream.states(ops, self.w, ops.asarray(tokens), positions(ops, *tokens.shape))
            for place, x in chosen(every, layers):
                yield place, ops.norm(x[:, skip:], norms[layers[place]]) if norms else x[:, skip:]

        if row not in self.ready and len(group := self.group(row, trailing.window, len(layers))) > 1:
            longest = max(map(len, group))  # no position sees the padding after it
            with ops.active():
                found = list(states(np.stack([np.pad(one, (0, longest - len(one))) for one in group]), 0))
            for i, one in enumerate(group):
                self.ready[row + i] = [(place, x[i, : len(one)]) for place, x in found]
        if row in self.ready:
            yield Pass(0, len(ids), iter(self.ready.pop(row)))
            return
        while new < len(ids):
            start = trailing.start(new)
            stop = min(start + trailing.window, len(ids))
            yield Pass(new, stop, ((place, x[0]) for place, x in states(ids[None, start:stop], new - start)))
            new = stop

    def group(self, first: int, window: int, layers: int) -> Sequence[Host]:
        """The rows from `first` that fit one pass, and whose padding costs less than the passes saved."""
        ops, stop, longest, total = self.ops, first, 0, 0
        if first + 1 == len(self.rows):
            return self.rows[first:]
        kept = layers * len(self.w.norm.gain) * ops.dtype.itemsize  # bytes for each position
        most = min(ops.prefill_chunk_size, ops.spare_memory() // 4 // kept)
        overhead = ops.prefill_chunk_size if ops.on_gpu else 32  # a pass's fixed cost, in positions
        while stop < len(self.rows) and 0 < (length := len(self.rows[stop])) <= window:
            longest, total = max(longest, length), total + length
            if (stop + 1 - first) * longest > min(most, total + (stop - first) * overhead):
                break
            stop += 1
        return self.rows[first:stop]


@dataclass
class Row:
    sequences: Sequences
    number: int
