"""The residual sublayers that all three models are made of. Each normalises its input first."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from .arrays import Array
from .ops import ArrayOps
from .weights import KV, Activation, Linear, Norm


class SelfAttention(NamedTuple):
    norm: Norm
    qkv: Linear  # queries, keys and values stacked: [(H + 2K) d, D]
    out: Linear
    heads: int
    key_heads: int
    inv_freq: Array | None = None  # [d/2] radians per position; None: no RoPE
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


class LanguageModel(Protocol):
    """What the three decoders' weights have in common."""

    @property
    def blocks(self) -> Sequence["HasAttention"]: ...
    @property
    def norm(self) -> Norm: ...
    @property
    def head(self) -> Linear: ...


class HasAttention(Protocol):
    @property
    def attention(self) -> SelfAttention: ...


def kv_shape(w: LanguageModel) -> tuple[int, int]:  # K, d
    attention = w.blocks[0].attention
    return attention.key_heads, attention.out.weight.shape[1] // attention.heads


def project_qkv(ops: ArrayOps, w: SelfAttention, x: Array) -> tuple[Array, Array, Array]:  # -> [B,T,H or K,d]
    heads, key_heads = w.heads, w.key_heads
    y = ops.xp.reshape(ops.norm_linear(x, w.norm, w.qkv), (*x.shape[:2], heads + 2 * key_heads, -1))
    return y[:, :, :heads, :], y[:, :, heads : heads + key_heads, :], y[:, :, heads + key_heads :, :]


def self_attention(
    ops: ArrayOps, w: SelfAttention, x: Array, pos: Array | None = None, cache: KV | None = None
) -> Array:  # [B,T,D]
    """Causal when there is a `pos`, which is [B,T]. Without a KV cache, `pos` must count from 0."""
    q, k, v = project_qkv(ops, w, x)
    return ops.linear(ops.attend(q, k, v, pos, w.inv_freq, cache), w.out, residual=x)


def mlp(ops: ArrayOps, w: MLP, x: Array) -> Array:  # [B,T,D]
    return ops.feed_forward(x, w.norm, w.up, w.act, w.down)


def block(ops: ArrayOps, w: Block, x: Array, pos: Array | None = None, cache: KV | None = None) -> Array:
    return ops.tap(w.name, mlp(ops, w.mlp, self_attention(ops, w.attention, x, pos, cache)))


def per_layer(caches: Sequence[KV] | None, layers: int) -> Sequence[KV | None]:
    return [None] * layers if caches is None else caches


def positions(ops: ArrayOps, batch: int, length: int, start: int = 0) -> Array:  # [B,T]
    return ops.xp.tile(ops.xp.arange(start, start + length, dtype=ops.xp.int32), (batch, 1))


def final(states: Iterable[Array]) -> Array:
    """Models yield their hidden state before the first block and after each. This gives the last."""
    return deque(states, maxlen=1)[0]
