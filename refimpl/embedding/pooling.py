"""Which frames make each row of a result, and the pass that computes the rows on the backend."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..backend import Ops
from ..checks import number
from ..errors import BackendError, InputError
from ..reference.arrays import Array
from .intervals import Intervals, as_intervals
from .stream import States, Stream, Window, by_input, frames_before

SLACK = 0.1  # seconds by which an interval may pass the end unremarked


class Sink(Protocol):
    def __setitem__(self, where: tuple[int, slice | Array], values: Array, /) -> None:
        """`where` is a layer's place and some rows, and `values` their [rows, D]."""


class Spans(NamedTuple):
    """Row i stands for the seconds `start[i]` to `end[i]`: the mean of frames `first[i]` to `stop[i]`."""

    kind: str  # frames, mean, bins or intervals
    start: Array
    end: Array
    first: Array
    stop: Array
    labels: list[str] | None = None


def per_frame(stream: Stream) -> Spans:
    edges = np.arange(stream.frames + 1)
    times = np.minimum(edges / stream.rate, stream.duration)
    return Spans("frames", times[:-1], times[1:], edges[:-1], edges[1:])


def between(stream: Stream, kind: str, start: Array, end: Array) -> Spans:
    """The frames whose centres lie in [start, end). Where there is none, the frame at the midpoint."""
    start, end = np.minimum(start, stream.duration), np.minimum(end, stream.duration)
    first, stop = frames_before(start, stream.rate), frames_before(end, stream.rate)
    stop[end == stream.duration] = stream.frames  # the last frame's centre may lie past the end
    middle = np.minimum(np.round((start + end) / 2 * stream.rate, 6).astype(np.int64), stream.frames - 1)
    empty = first >= stop
    return Spans(kind, start, end, np.where(empty, middle, first), np.where(empty, middle + 1, stop))


def in_bins(stream: Stream, seconds: float) -> Spans:
    edges = np.arange(max(math.ceil(round(stream.duration / seconds, 9)), 1) + 1) * seconds
    edges[-1] = stream.duration
    return between(stream, "bins", edges[:-1], edges[1:])


def in_intervals(stream: Stream, intervals: Intervals) -> Spans:
    where, starts, ends, labels = zip(*intervals.rows)
    start, end = np.array([starts, ends], np.float64)
    if intervals.may_be_milliseconds and end.max() > math.sqrt(1000) * stream.duration:
        start, end = start / 1000, end / 1000  # this unit brings the table's end nearer to the input's
    limit = f"the end of {stream.name} at {stream.duration:g} s"
    if (late := np.flatnonzero((start >= stream.duration) & (end > stream.duration + SLACK))).size:
        raise InputError(
            f"{where[late[0]]}: the interval from {start[late[0]]:g} s lies after {limit}; "
            "if the times are in milliseconds, name the columns start_ms and end_ms"
        )
    if (cut := np.flatnonzero(end > stream.duration + SLACK)).size:
        message = f"{where[cut[0]]}: the interval up to {end[cut[0]]:g} s is cut at {limit}"
        warnings.warn(message + f", as are {cut.size - 1} more" * (cut.size > 1), stacklevel=2)
    texts = None if set(labels) == {None} else [label or "" for label in labels]
    return between(stream, "intervals", start, end)._replace(labels=texts)


def choose(
    pool: str | None = None, bins: float | None = None, intervals: Any = None, tier: str | None = None
) -> Callable[[Stream], Spans]:
    """The pooling that these options ask for."""
    if pool not in (None, "mean"):
        raise InputError(f"pool must be 'mean' or None, not {pool!r}; see also bins and intervals")
    if sum(option is not None for option in (pool, bins, intervals)) > 1:
        raise InputError("give only one of pool, bins and intervals")
    if intervals is not None or tier:
        return partial(in_intervals, intervals=as_intervals(intervals, tier))
    if bins is not None:
        return partial(in_bins, seconds=number("bins", bins, 0.005))
    return (lambda s: between(s, "mean", np.zeros(1), np.array([s.duration]))) if pool else per_frame


def read_back(ops: Ops, x: Array, out: Array | None = None) -> Array:
    """Copy an array of `ops.mutable` to the host."""
    finite = ops.mutable.xp.isfinite(x).all()  # looked at last, since looking waits for a GPU
    ops.mutable.copy_to(out := np.empty(x.shape, ops.wide) if out is None else out, x)
    if not finite:
        raise BackendError(f"the results are not finite in {ops.dtype}; check the weights or widen the dtype")
    return out


class Result:
    """One input's [layers, rows, D]. Each row is set once, as soon as all its frames have come."""

    def __init__(self, spans: Spans, states: Array | Sink) -> None:
        self.spans, self.states, self.frames = spans, states, int(spans.stop.max())  # no row needs more
        self.waiting, self.carried = np.empty(0, np.int64), np.empty(0)  # unfinished rows, and their sums

    def add(self, window: Window, rows: Array, sums: Array) -> None:  # [n], [layers,n,D]
        if self.waiting.size:
            sums[:, np.searchsorted(rows, self.waiting)] += self.carried
        first, stop = self.spans.first[rows], self.spans.stop[rows]
        done = stop <= window.stop
        for place, means in enumerate(sums[:, done] / (stop - first)[done, None].astype(sums.dtype)):
            self.states[place, rows[done]] = means
        self.waiting, self.carried = rows[~done], sums[:, ~done]


def copy_frames(ops: Ops, batch: list[Window], states: States, results: Sequence[Result]) -> None:
    for place, x in states:
        for index, own in by_input(batch):
            frames = ops.xp.concatenate([row[: w.stop - w.start] for w, row in zip(batch[own], x[own])])
            where = place, slice(batch[own][0].start, batch[own][-1].stop)
            if isinstance(out := results[index].states, np.ndarray):
                read_back(ops, frames, out[where])
            else:
                out[where] = read_back(ops, frames)


def pool_frames(ops: Ops, batch: list[Window], states: States, results: Sequence[Result]) -> None:
    """Each row's sum over each window is a product with a matrix of zeros and ones."""
    spans = [results[window.input].spans for window in batch]
    rows = [np.flatnonzero((s.first < w.stop) & (s.stop > w.start)) for w, s in zip(batch, spans)]
    bounds = np.zeros((2, len(batch), max(map(len, rows)), 1), np.int64)
    for i, (w, s, own) in enumerate(zip(batch, spans, rows)):
        bounds[:, i, : len(own), 0] = np.minimum([s.first[own], s.stop[own]], w.stop) - w.start
    (first, stop), frame = ops.asarray(bounds), ops.xp.arange(max(w.stop - w.start for w in batch))
    member = ((first <= frame) & (frame < stop)).astype(ops.wide)  # [B,rows,T]
    each = {place: member @ x for place, x in states}
    sums = read_back(ops, ops.xp.stack([each[place] for place in sorted(each)]))  # one small copy to the host
    for i, (window, own) in enumerate(zip(batch, rows)):
        results[window.input].add(window, own, sums[:, i, : len(own)])


def given_frames(ops: Ops, batch: list[Window], states: States, unit_length: bool) -> States:
    """As wide arrays of `ops.mutable`, and no longer than the windows need. A frame of zeros stays so."""
    xp, longest = ops.mutable.xp, max(window.stop - window.start for window in batch)
    for place, x in states:
        x = ops.mutable.widen(ops.to_mutable(x[:, :longest, :]))
        yield place, x / xp.maximum(xp.sqrt((x * x).sum(axis=-1, keepdims=True)), 1e-12) if unit_length else x
