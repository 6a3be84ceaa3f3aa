"""What the engine needs to know of a model, and how it runs the model over its KV caches."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..backend import Ops
from ..reference.arrays import Array
from ..reference.layers import LanguageModel, final, kv_shape, positions
from ..reference.weights import KV, Encoded


class Network(NamedTuple):
    weights: LanguageModel
    states: Callable[..., Iterator[Array]]  # (ops, weights, tokens, pos, caches, audio), as in reference/
    context: int
    cross_kv: Callable[..., Iterator[KV]] | None = None  # audio is either cross-attended to,
    cross_length: int = 0
    audio_token: int | None = None  # or its rows replace this token

    @property
    def vocabulary(self) -> int:
        return self.weights.head.weight.shape[0]

    def new_cache(self, ops: Ops, slots: int, capacity: int) -> Array:
        return ops.new_cache(len(self.weights.blocks), slots, capacity, *kv_shape(self.weights))

    def cache_bytes(self, ops: Ops, length: int, rows: int = 1) -> int:
        """The size of one request's state. Cross-attention needs no keys and values if it can do without."""
        (heads, size), arrays = kv_shape(self.weights), 2 * len(self.weights.blocks)
        cross_arrays = arrays if self.max_cross_kv_windows(ops) is None else 1
        return heads * size * ops.dtype.itemsize * (arrays * length * rows + cross_arrays * self.cross_length)

    def max_cross_kv_windows(self, ops: Ops) -> int | None:
        return ops.max_cross_kv_windows(self.cross_length, *kv_shape(self.weights)) if self.cross_kv else None

    def skips_cross_kv(self, ops: Ops, windows: int) -> bool:
        """Whether so many windows attend to the encoder's output itself: for speed, or to fit in memory."""
        limit = self.max_cross_kv_windows(ops)
        size = windows * self.cache_bytes(ops, self.cross_length)
        return limit is not None and (windows > limit or size > ops.spare_memory())

    def chunks(
        self, ops: Ops, tokens: Array, start: int, audio: Sequence[Array | None]
    ) -> Iterator[tuple[int, Array, Array, Array | None]]:
        """Chunked prefill of [B,T] numpy tokens: each chunk's offset, ids, positions and audio rows."""
        size = max(ops.prefill_chunk_size // len(tokens), 16)
        for offset in range(0, tokens.shape[1], size):
            ids = np.ascontiguousarray(tokens[:, offset : offset + size], np.int32)
            before, through = (
                (tokens[:, :end] == self.audio_token).sum(axis=1) for end in (offset, offset + size)
            )
            parts = [rows[a:b, :] for rows, a, b in zip(audio, before, through) if rows is not None and b > a]
            rows = ops.xp.concat([ops.asarray(part) for part in parts]) if parts else None
            yield offset, ops.asarray(ids), positions(ops, len(ids), ids.shape[1], start + offset), rows


class Caches(NamedTuple):
    """A network with its caches, which are arrays of `ops.mutable`."""

    net: Network
    kv: Array  # [layers, 2, slots, S, K, d]
    cross: Array | None = None  # [layers, 2, cross slots, 1500, K, d]
    encoded: Array | None = None  # or in its place the encoder's output, [cross slots, 1500, D]


def layer_views(ops: Ops, cache: Array, slot: Array | None = None) -> list[KV]:
    slot = None if slot is None else ops.asarray(slot)
    return [
        KV(ops.asarray(cache[layer, 0]), ops.asarray(cache[layer, 1]), slot) for layer in range(len(cache))
    ]


def write_cross_kv(ops: Ops, caches: Caches, encoded: Array, slot: Array) -> None:  # [B,1500,D], [B]
    net, mutable = caches.net, ops.mutable
    assert net.cross_kv and caches.cross is not None
    pos = positions(mutable, encoded.shape[0], encoded.shape[1])
    for view, kv in zip(layer_views(mutable, caches.cross, slot), net.cross_kv(ops, net.weights, encoded)):
        mutable.update_kv_cache(view, ops.to_mutable(kv.k), ops.to_mutable(kv.v), pos)


def forward(
    ops: Ops,
    caches: Caches,
    ids: Array,
    pos: Array,
    slot: Array,
    cross_slot: Array,
    rows: Array | None = None,
) -> Array:  # [B,T] -> [B,T,D]
    """The last hidden state, on `ops.mutable`. The new keys and values go into the cache."""
    net, views = caches.net, layer_views(ops, caches.kv, slot)
    audio: object = rows if caches.cross is None else layer_views(ops, caches.cross, cross_slot)
    if caches.encoded is not None:
        audio = [Encoded(ops.asarray(caches.encoded), ops.asarray(cross_slot))] * len(views)
    x = final(net.states(ops, net.weights, ops.asarray(ids), ops.asarray(pos), views, audio))
    if ops.mutable is not ops:  # another framework has made new arrays, and left ours as they were
        for layer, view in zip(caches.kv, views):
            layer[0], layer[1] = ops.to_numpy(view.k), ops.to_numpy(view.v)
    return ops.to_mutable(x)


def head(ops: Ops, net: Network, x: Array) -> Array:  # [B,D] -> [B,V], both on `ops.mutable`
    return ops.to_mutable(ops.logits(ops.asarray(x), net.weights.norm, net.weights.head))
