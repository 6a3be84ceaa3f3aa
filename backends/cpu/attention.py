"""Attention in blocks that fit a core's cache.

Keys are read where they lie, and only as far as a block's queries can see. All the queries that use
the same keys (a group of heads, the beams of one window) go through them together.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib import introspect

from refimpl.reference.arrays import Array
from refimpl.reference.ops import softmax
from refimpl.reference.weights import KV, Linear

from .buffers import empty
from .elementwise import REFERENCE
from .linear import SMALL, has_small_kernels
from .threads import pool, spans

SCORES = 750_000  # in a block
QUERIES = 128  # on one key head in a block, at least: BLAS repacks the keys for each
SHARED = 1 << 18  # key elements; fewer are read before another thread can wake
RANGE = 1e25  # of a softmax's sums; float32 has room left for the values and the small weights


class Tile(NamedTuple):
    rows: list[int]  # of the batch, in the order of their slots; each slot has equally many
    slots: slice
    heads: slice  # key heads
    times: slice


@cache
def has_fast_exp2() -> bool:
    """With AVX-512, numpy's exp2 takes half the time of its exp. Without, it is not vectorised at all."""
    loops = introspect.opt_func_info("^exp2$", "float32").get("exp2", {})
    return any(not loop["current"].startswith("baseline") for loop in loops.values())


def runs(slots: list[int], most: int) -> Iterator[tuple[list[int], slice]]:
    """Rows whose keys are one view of the cache: up to `most` neighbouring slots with equally many rows."""
    users: dict[int, list[int]] = {}
    for row, slot in enumerate(slots):
        users.setdefault(slot, []).append(row)
    rows: list[int] = []
    start = stop = 0
    for slot in sorted(users):
        if rows and (slot != stop or len(users[slot]) != len(users[start]) or stop - start >= most):
            yield rows, slice(start, stop)
            rows = []
        start, stop = start if rows else slot, slot + 1
        rows += users[slot]
    yield rows, slice(start, stop)


def plan(q: Array, kv: KV, seen: int) -> list[Tile]:
    batch, length, heads, size = q.shape
    key_heads = kv.k.shape[2]
    slots = list(range(batch)) if kv.slot is None else kv.slot.tolist()
    used = len(set(slots))
    threads = max(min(pool.size, batch * length * heads * seen * size // SHARED), 1)
    blocks = []
    teams = math.gcd(used, threads)  # slots are shared out only if that comes out even; otherwise heads are
    for rows, run in runs(slots, min(SCORES // (length * heads * seen), used // teams)):
        queries = len(rows) * heads // key_heads  # for each key head and position
        times = spans(length, max(SCORES // seen, QUERIES) // queries)
        parts = spans(key_heads, SCORES // (queries * times[0].stop * seen), threads // teams)
        blocks += [Tile(rows, run, part, span) for part in parts for span in times]
    return blocks


def product(a: Array, b: Array) -> Array:  # [...,M,N] @ [...,N,P]
    """For a few rows, matrix-vector products beat a matmul that repacks b."""
    rows, plain = a.shape[-2], b.strides[-1] == b.itemsize
    if not 1 < rows <= 6 or (plain and rows * math.prod(b.shape[-2:]) <= SMALL and has_small_kernels()):
        return np.matmul(a, b, out=empty((*a.shape[:-1], b.shape[-1]), a.dtype))
    return (a[..., None, :] @ b[..., None, :, :])[..., 0, :]


def attend(q: Array, kv: KV, pos: Array | None, out: Array, block: Tile) -> None:  # [B,T,K,H/K,d]
    rows, slots, heads, times = block
    at = None if pos is None else pos[rows, times]
    seen = kv.k.shape[1] if at is None else int(at.max()) + 1
    k, v = (x[slots, :seen, heads].astype(q.dtype, copy=False) for x in (kv.k, kv.v))  # [slots,S,K,d]
    q = q[rows, times, heads] / math.sqrt(q.shape[-1])
    q = q.reshape(len(k), -1, *q.shape[2:]).swapaxes(1, 2)  # [slots, K, rows and times, H/K, d]

    def weigh(shifted: bool) -> tuple[Array, Array]:
        base_two = has_fast_exp2() and not shifted  # large scores would lose bits in the change of base
        queries = (q * math.log2(math.e) if base_two else q).reshape(*q.shape[:2], -1, q.shape[-1])
        scores = product(queries, k.transpose(0, 2, 3, 1))
        if at is not None and (common := int(at.min()) + 1) < k.shape[1]:
            hidden = np.arange(common, k.shape[1]) > at.reshape(len(k), 1, -1, 1, 1)
            np.copyto(scores.reshape(*q.shape[:-1], -1)[..., common:], -np.inf, where=hidden)
        if shifted:
            scores -= scores.max(axis=-1, keepdims=True)
        return (np.exp2 if base_two else np.exp)(scores, out=scores), scores @ np.ones(k.shape[1], q.dtype)

    # A softmax subtracts its maximum only to keep exp in range, which the sums show that it nearly always is.
    with np.errstate(over="ignore", invalid="ignore"):
        weights, sums = weigh(shifted=False)
    if not 1 / RANGE < sums.min() <= sums.max() < RANGE:
        weights, sums = weigh(shifted=True)
    y = product(weights, v.swapaxes(1, 2))
    y /= sums[..., None]
    y = y.reshape(q.shape).swapaxes(1, 2)
    out[rows, times, heads] = y.reshape(len(rows), -1, *y.shape[2:])


def attention(q: Array, kv: KV, pos: Array | None) -> Array:  # [B,T,H,d] -> [B,T,H*d]
    batch, length, _, size = q.shape
    if pos is not None and pos.shape != (batch, length):
        pos = np.broadcast_to(pos, (batch, length))
    blocks = plan(q, kv, kv.k.shape[1] if pos is None else int(pos.max()) + 1)
    grouped = q.reshape(batch, length, kv.k.shape[2], -1, size)
    out = empty(grouped.shape, q.dtype)
    pool.each(lambda block: attend(grouped, kv, pos, out, block), blocks)
    return out.reshape(batch, length, -1)


def attend_to_encoder(q: Array, w: Linear, states: Array) -> Array:  # [B,H,d], [B,S,D] -> [B,1,H*d]
    """With one query, it is cheaper to move it through the weights than to make every key and value."""
    keys, values = w.weight.reshape(2, *q.shape[1:], -1)  # [H,d,D] each
    scores = (q.swapaxes(0, 1) @ keys).swapaxes(0, 1) @ states.swapaxes(1, 2) / math.sqrt(q.shape[2])
    y = (softmax(np, scores) @ states).swapaxes(0, 1) @ values.swapaxes(1, 2)
    return y.swapaxes(0, 1).reshape(len(q), 1, -1) + (0 if w.bias is None else w.bias[len(w.bias) // 2 :])


def update_kv_cache(cache: KV, k: Array, v: Array, pos: Array) -> KV:
    """A window's keys and values go to fresh memory. Threads write them apart, to share the page faults."""
    if k.size < SHARED:
        return REFERENCE.update_kv_cache(cache, k, v, pos)
    slot = np.arange(len(k)) if cache.slot is None else cache.slot

    def write(piece: tuple[Array, Array, slice]) -> None:
        old, new, heads = piece
        old[slot[:, None], pos, heads] = new[:, :, heads]

    parts = spans(k.shape[2], k.shape[2], -(-pool.size // 2))
    pool.each(write, [(old, new, heads) for heads in parts for old, new in [(cache.k, k), (cache.v, v)]])
    return cache
