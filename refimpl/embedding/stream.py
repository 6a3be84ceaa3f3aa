"""What `embed` asks of a family: its inputs cut into windows, and the hidden states of a batch of windows."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ..reference.arrays import Array

States: TypeAlias = Iterator[tuple[int, Array]]  # a layer's place among those asked for, and its [B,T,D]


class Window(NamedTuple):
    """It gives frames `start` to `stop` of an input. The next one carries on from there."""

    input: int  # the input's place in the list
    start: int
    stop: int
    skip: int  # frames of context before `start`; the same throughout a batch
    data: Array  # samples or tokens, on the host


class Stream(NamedTuple):
    """One input. Its windows are cut as they are needed, so memory does not grow with its length."""

    name: str
    frames: int
    rate: float  # frames a second
    duration: float  # seconds; the last frame may reach past it
    groups: Iterator[list[Window]]  # the windows of a group stay in one batch


class Windows(Protocol):
    """A model, with the layers and windows that one call asks for."""

    layers: Sequence[int]
    width: int
    settings: dict[str, Any]  # for a stored file's metadata

    def open(self, index: int, x: Any) -> AbstractContextManager[Stream]: ...
    def fits(self, batch: list[Window]) -> bool: ...
    def states(self, batch: list[Window]) -> States:
        """From frame `skip` on. The model runs as this is iterated, so do that inside `ops.active()`."""


def batched(groups: Iterable[list[Window]], fits: Callable[[list[Window]], bool]) -> Iterator[list[Window]]:
    """Neighbouring groups share a pass of the model, whichever inputs they come from."""
    batch: list[Window] = []
    for group in groups:
        if batch and not fits(batch + group):
            yield batch
            batch = []
        batch += group
    yield from [batch] if batch else []


def by_input(batch: list[Window]) -> list[tuple[int, slice]]:
    """Each input in a batch, and where its windows lie."""
    inputs = [window.input for window in batch]
    return [(i, slice(bisect_left(inputs, i), bisect_right(inputs, i))) for i in dict.fromkeys(inputs)]


def chosen(states: Iterable[Array], layers: Sequence[int]) -> States:
    """The states of `layers`, each with its place in that list. No later block is run."""
    for layer, x in enumerate(islice(states, max(layers) + 1)):
        yield from ((place, x) for place, wanted in enumerate(layers) if wanted == layer)


def frames_before(seconds: Array | float, rate: float) -> Array:
    """How many frames have their centres before each time. Rounding settles a time that is a centre."""
    return np.ceil(np.round(seconds * rate - 0.5, 6)).astype(np.int64)
