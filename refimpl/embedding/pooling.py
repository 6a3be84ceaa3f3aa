"""Which frames make each row of a result, and the pass that computes the rows on the backend."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ..backend import Ops
from ..errors import BackendError, InputError
from ..reference.arrays import Array
from .intervals import Intervals
from .stream import Pass, Stream

Host: TypeAlias = np.ndarray[Any, Any]
CHUNK = 2048  # frames pooled by one matrix product
SLACK = 0.1  # seconds by which an interval may pass the end unremarked


class Sink(Protocol):
    def __setitem__(self, where: tuple[int, slice | Host], values: Host) -> None:
        """`where` is a layer's place and some rows, and `values` their [rows, D]."""


class Spans(NamedTuple):
    """Row i stands for the seconds `start[i]` to `end[i]`: the mean of frames `first[i]` to `stop[i]`."""

    kind: str  # frames, mean, bins or intervals
    start: Host
    end: Host
    first: Host
    stop: Host
    labels: list[str] | None = None


def per_frame(stream: Stream) -> Spans:
    edges = np.arange(stream.frames + 1)
    times = np.minimum(edges / stream.rate, stream.duration)
    return Spans("frames", times[:-1], times[1:], edges[:-1], edges[1:])


def between(stream: Stream, kind: str, start: Host, end: Host) -> Spans:
    """The frames whose centres lie in [start, end). Where there is none, the frame at the midpoint."""
    start, end = np.minimum(start, stream.duration), np.minimum(end, stream.duration)
    # Rounding keeps a time such as 0.07 s, which is a frame's centre, from falling either way.
    first, stop = (np.ceil(np.round(time * stream.rate - 0.5, 6)).astype(np.int64) for time in (start, end))
    stop[end == stream.duration] = stream.frames  # the last frame's centre may lie past the end
    middle = np.minimum(np.round((start + end) / 2 * stream.rate, 6).astype(np.int64), stream.frames - 1)
    empty = first >= stop
    return Spans(kind, start, end, np.where(empty, middle, first), np.where(empty, middle + 1, stop))


def whole_input(stream: Stream) -> Spans:
    return between(stream, "mean", np.zeros(1), np.array([stream.duration]))


def in_bins(stream: Stream, seconds: float) -> Spans:
    edges = np.arange(max(math.ceil(round(stream.duration / seconds, 9)), 1) + 1) * seconds
    edges[-1] = stream.duration
    return between(stream, "bins", edges[:-1], edges[1:])


def in_intervals(stream: Stream, intervals: Intervals) -> Spans:
    start, end = intervals.start, intervals.end
    limit = f"the end of {stream.name} at {stream.duration:g} s"
    if (late := np.flatnonzero((start >= stream.duration) & (end > stream.duration + SLACK))).size:
        raise InputError(
            f"{intervals.where[late[0]]}: the interval from {start[late[0]]:g} s lies after {limit}; "
            "if the times are in milliseconds, name the columns start_ms and end_ms"
        )
    if (cut := np.flatnonzero(end > stream.duration + SLACK)).size:
        message = f"{intervals.where[cut[0]]}: the interval up to {end[cut[0]]:g} s is cut at {limit}"
        warnings.warn(message + f", as are {cut.size - 1} more" * (cut.size > 1), stacklevel=2)
    return between(stream, "intervals", start, end)._replace(labels=intervals.labels)


def read_back(ops: Ops, x: Array, out: Host | None = None) -> Host:
    x = ops.widen(x)
    finite = ops.xp.isfinite(x).all()  # looked at last, since looking waits for a GPU
    ops.copy_to(out := np.empty(x.shape, ops.wide) if out is None else out, x)
    if not finite:
        raise BackendError(
            f"the results are not finite in {ops.dtype}; check the weights, or try a wider dtype"
        )
    return out


def sums(ops: Ops, stream: Stream, part: Pass, first: Host, stop: Host) -> Array:  # -> [layers, rows, D]
    """Each row's sum over the frames of this pass, as a product with a matrix of zeros and ones."""
    xp, chunks = ops.xp, []
    for start in range(part.start, part.stop, CHUNK):
        end = min(start + CHUNK, part.stop)
        if (rows := np.flatnonzero((first < end) & (stop > start))).size:
            index, low, high = ops.asarray(np.stack([rows, first[rows], stop[rows]]))
            frame = xp.arange(start, end)
            member = ((low[:, None] <= frame) & (frame < high[:, None])).astype(ops.wide)
            chunks.append((index, member, slice(start - part.start, end - part.start)))
    total = xp.zeros((len(stream.layers), len(first), stream.width), ops.wide)
    for place, x in part.states:
        for index, member, frames in chunks:
            total[place][index] += member @ ops.widen(x[frames])
    return total


def compute(ops: Ops, stream: Stream, spans: Spans, states: Host | Sink) -> Iterator[int]:
    """Sets each row of [layers, rows, D] once, as soon as it is whole. Yields how many frames are done."""
    waiting, carried = np.empty(0, np.int64), np.empty((len(stream.layers), 0, stream.width), ops.wide)
    last = spans.stop.max()
    for part in stream.passes:
        if spans.kind == "frames":
            with ops.active():
                for place, x in part.states:
                    if isinstance(states, np.ndarray):
                        read_back(ops, x, states[place, part.start : part.stop])
                    else:
                        states[place, part.start : part.stop] = read_back(ops, x)
        else:
            rows = np.flatnonzero((spans.first < part.stop) & (spans.stop > part.start))
            first, stop = spans.first[rows], spans.stop[rows]
            with ops.active():  # one small copy to the host for all the layers
                total = read_back(ops, sums(ops, stream, part, first, stop))
            total[:, np.searchsorted(rows, waiting)] += carried
            done = stop <= part.stop
            for place, layer in enumerate(total):
                states[place, rows[done]] = layer[done] / (stop - first)[done, None].astype(ops.wide)
            waiting, carried = rows[~done], total[:, ~done]
        yield part.stop
        if part.stop >= last:
            return
