"""A long input's hidden states, a pass of the model at a time, so that memory stays bounded."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from ..backend import Ops
from ..reference.arrays import Array


class Pass(NamedTuple):
    """Frames `start` to `stop`. Each pass begins where the one before it ended."""

    start: int
    stop: int
    # Each layer's place among those asked for, and its [stop - start, D]. The model runs as this is
    # drawn from, so draw inside `ops.active()`, and to the end.
    states: Iterator[tuple[int, Array]]


class Stream(NamedTuple):
    name: str
    frames: int
    rate: float  # frames a second
    duration: float  # seconds; the last frame may reach past it
    layers: Sequence[int]
    width: int
    settings: dict[str, Any]  # how the input was cut into windows
    passes: Iterator[Pass]


def chosen(states: Iterable[Array], layers: Sequence[int]) -> Iterator[tuple[int, Array]]:
    """The states of `layers`, each with its place in that list. No later block is run."""
    for layer, x in enumerate(islice(states, max(layers) + 1)):
        yield from ((place, x) for place, wanted in enumerate(layers) if wanted == layer)


def unit_length(ops: Ops, stream: Stream) -> Stream:
    """Scale each frame to length 1. A frame of zeros stays so."""

    def scaled(states: Iterator[tuple[int, Array]]) -> Iterator[tuple[int, Array]]:
        for place, x in states:
            x = ops.widen(x)
            yield place, x / ops.xp.maximum(ops.xp.sqrt((x * x).sum(axis=-1, keepdims=True)), 1e-12)

    return stream._replace(passes=(part._replace(states=scaled(part.states)) for part in stream.passes))
