"""What the decoding loop needs to know of a model."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backend import Ops
from ..reference.layers import final, positions
from ..reference.weights import KV, Array


class Network(NamedTuple):
    weights: Any  # with `blocks`, `norm` and `head`
    states: Callable[..., Iterator[Array]]  # (ops, weights, tokens, pos, caches, audio), as in models/
    context: int
    cross_kv: Callable[[Ops, Any, Array], Iterator[KV]] | None = None  # audio is cross-attended to,
    audio_token: int | None = None  # or its rows replace this token

    @property
    def vocabulary(self) -> int:
        return len(self.weights.head.weight)

    def new_cache(self, ops: Ops, slots: int, capacity: int) -> Array:
        attention = self.weights.blocks[0].attention
        size = len(attention.qkv.weight) // (attention.heads + 2 * attention.key_heads)
        return ops.new_cache(len(self.weights.blocks), slots, capacity, attention.key_heads, size)

    def cache_bytes(self, ops: Ops, length: int) -> int:
        """The size of one row's keys and values."""
        attention = self.weights.blocks[0].attention
        width = len(attention.qkv.weight) - attention.out.weight.shape[1]
        return len(self.weights.blocks) * length * width * ops.dtype.itemsize

    def chunks(
        self, ops: Ops, tokens: np.ndarray[Any, Any], start: int, audio: Sequence[Array | None]
    ) -> Iterator[tuple[int, Array, Array, Array | None]]:
        """[B,T] host tokens in pieces to feed: the offset, ids, positions from `start`, and audio rows."""
        size = max(ops.prefill // len(tokens), 16)
        for offset in range(0, tokens.shape[1], size):
            ids = np.ascontiguousarray(tokens[:, offset : offset + size], np.int32)
            pos = positions(ops, len(ids), ids.shape[1], start + offset)
            yield offset, ops.asarray(ids), pos, self.rows_for(ops, tokens, offset, offset + size, audio)

    def feed(self, ops: Ops, ids: Array, pos: Array, caches: Sequence[KV], audio: Any) -> Array:  # -> [B,T,D]
        return final(self.states(ops, self.weights, ids, pos, caches, audio))

    def rows_for(
        self, ops: Ops, tokens: np.ndarray[Any, Any], start: int, end: int, audio: Sequence[Array | None]
    ) -> Array | None:
        before, through = ((tokens[:, :edge] == self.audio_token).sum(axis=1) for edge in (start, end))
        parts = [rows[a:b] for rows, a, b in zip(audio, before, through) if rows is not None and b > a]
        return ops.xp.concatenate(parts) if parts else None


def layer_views(cache: Array, slot: Array | None = None) -> list[KV]:
    return [KV(cache[layer, 0], cache[layer, 1], slot) for layer in range(len(cache))]
