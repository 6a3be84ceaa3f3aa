"""The residual sublayers that all three models are made of. Each normalises its input first."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..backend import Ops
from .weights import KV, Activation, Array, Linear, Norm


class SelfAttention(NamedTuple):
    norm: Norm
    qkv: Linear  # queries, keys and values stacked: [(H + 2K) d, D]
    out: Linear
    heads: int
    key_heads: int
    inv_freq: Array | None = None  # [d/2] radians per position; None: no rotation
    name: str = ""


class MLP(NamedTuple):
    norm: Norm
    up: Linear  # with swiglu, the gate stacked on the up projection
    act: Activation
    down: Linear


class Block(NamedTuple):
    attention: SelfAttention
    mlp: MLP
    name: str = ""


def project(ops: Ops, w: SelfAttention, x: Array) -> tuple[Array, Array, Array]:  # -> [B,T,H or K,d]
    heads, key_heads = w.heads, w.key_heads
    y = ops.norm_linear(x, w.norm, w.qkv).reshape(*x.shape[:2], heads + 2 * key_heads, -1)
    return y[:, :, :heads], y[:, :, heads : heads + key_heads], y[:, :, heads + key_heads :]


def self_attention(
    ops: Ops, w: SelfAttention, x: Array, pos: Array | None = None, cache: KV | None = None
) -> Array:  # [B,T,D]
    """Causal when there is a `pos`, which is [B,T]. Without a cache it must count from 0."""
    q, k, v = project(ops, w, x)
    return ops.linear(ops.attend(q, k, v, pos, w.inv_freq, cache), w.out, residual=x)


def mlp(ops: Ops, w: MLP, x: Array) -> Array:  # [B,T,D]
    return ops.linear(ops.norm_linear(x, w.norm, w.up, w.act), w.down, residual=x)


def block(ops: Ops, w: Block, x: Array, pos: Array | None = None, cache: KV | None = None) -> Array:
    return ops.tap(w.name, mlp(ops, w.mlp, self_attention(ops, w.attention, x, pos, cache)))


def per_layer(caches: Sequence[KV] | None, layers: int) -> Sequence[KV | None]:
    return [None] * layers if caches is None else caches


def positions(ops: Ops, batch: int, length: int, start: int = 0) -> Array:  # [B,T]
    return ops.xp.tile(ops.xp.arange(start, start + length, dtype=ops.xp.int32), (batch, 1))


def final(states: Iterable[Array]) -> Array:
    """Models yield their state before the first block and after each. This runs to the last."""
    return deque(states, maxlen=1)[0]
