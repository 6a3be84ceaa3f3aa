"""Whisper: a convolutional front end and encoder over the log-mel, and a decoder that attends to it.

mel [B,3000,M] -> encode -> [B,1500,D] -> cross_kv -> keys and values of each layer
tokens [B,T] -> states -> [B,T,D] -> ops.logits -> [B,T,V]
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .arrays import Array
from .layers import MLP, Block, SelfAttention, block, final, mlp, per_layer, positions, self_attention
from .ops import ArrayOps
from .weights import KV, Encoded, LayerNorm, Linear


class Encoder(NamedTuple):
    conv1: Linear  # [D, 3M]
    conv2: Linear  # [D, 3D]
    positions: Linear  # [1500, D] sinusoids: all the sines, then all the cosines
    blocks: tuple[Block, ...]
    norm: LayerNorm
    clamp: bool = False  # keep float16 states finite, as Voxtral does
    fp8_output: bool = False

    @property
    def mel_bins(self) -> int:
        return self.conv1.weight.shape[1] // 3

    @property
    def mel_frames(self) -> int:
        return 2 * self.positions.weight.shape[0]


class CrossAttention(NamedTuple):
    norm: LayerNorm
    q: Linear
    kv: Linear  # keys stacked on values. Keys have no bias, here or in self-attention.
    out: Linear
    heads: int
    name: str = ""


class DecoderBlock(NamedTuple):
    attention: SelfAttention
    cross: CrossAttention
    mlp: MLP
    name: str = ""


class TextDecoder(NamedTuple):
    tokens: Linear  # [V, D]
    positions: Linear  # [448, D] learned
    blocks: tuple[DecoderBlock, ...]
    norm: LayerNorm
    head: Linear  # the token table again, unless a fine-tune untied it


class Whisper(NamedTuple):
    encoder: Encoder
    decoder: TextDecoder


def encoder_states(ops: ArrayOps, w: Encoder, mel: Array) -> Iterator[Array]:  # [B,3000,M] -> [B,1500,D] each
    x = ops.conv1d(ops.narrow(mel), w.conv1, act="gelu")
    x = ops.conv1d(x, w.conv2, stride=2, act="gelu")
    x = ops.embed(positions(ops, *x.shape[:2]), w.positions, residual=x)
    yield x
    for layer in w.blocks:
        x = block(ops, layer, x)  # no mask: the padding of a short clip is attended to
        if w.clamp and ops.dtype.name == "float16":
            x = ops.xp.clip(x, -64504.0, 64504.0)
        yield x


def encode(ops: ArrayOps, w: Encoder, mel: Array) -> Array:  # [B,3000,M] -> [B,1500,D]
    x = ops.layer_norm(final(encoder_states(ops, w, mel)), w.norm)
    return ops.round_to_fp8(x) if w.fp8_output else x


def cross_kv(
    ops: ArrayOps, w: TextDecoder, encoded: Array
) -> Iterator[KV]:  # [B,1500,D] -> [B,1500,H,d] each
    """Each layer's cross-attention keys and values. They are computed once for a window."""
    return (ops.project_kv(encoded, layer.cross.kv, layer.cross.heads) for layer in w.blocks)


def queries(ops: ArrayOps, w: CrossAttention, x: Array) -> Array:  # [B,T,D] -> [B,T,H,d]
    return ops.xp.reshape(ops.norm_linear(x, w.norm, w.q), (*x.shape[:2], w.heads, -1))


def cross_attention(ops: ArrayOps, w: CrossAttention, x: Array, kv: KV | Encoded) -> Array:  # [B,T,D]
    q = queries(ops, w, x)
    y = ops.attention(q, kv) if isinstance(kv, KV) else ops.attend_to_encoder(q, w.kv, kv)
    return ops.linear(y, w.out, residual=x)


def decoder_block(
    ops: ArrayOps, w: DecoderBlock, x: Array, pos: Array, cache: KV | None, kv: KV | Encoded
) -> Array:
    x = self_attention(ops, w.attention, x, pos, cache)
    x = cross_attention(ops, w.cross, x, kv)
    return ops.tap(w.name, mlp(ops, w.mlp, x))


def states(
    ops: ArrayOps,
    w: TextDecoder,
    tokens: Array,
    pos: Array,
    caches: Sequence[KV] | None,
    audio: Iterable[KV | Encoded],
) -> Iterator[Array]:  # [B,T] -> [B,T,D] each
    """`audio` comes from `cross_kv`. With a KV cache, `pos` carries on from the tokens in it, not from 0."""
    x = ops.embed(pos, w.positions, residual=ops.embed(tokens, w.tokens))
    yield x
    for layer, cache, kv in zip(w.blocks, per_layer(caches, len(w.blocks)), audio):
        x = decoder_block(ops, layer, x, pos, cache, kv)
        yield x


def cross_scores(
    ops: ArrayOps, w: DecoderBlock, x: Array, pos: Array, kv: KV, heads: Array | None = None
) -> Array:  # -> [B,H,T,1500]
    """Cross-attention scores, from the state `x` that enters the block. Word times are DTW over these."""
    q, k = queries(ops, w.cross, self_attention(ops, w.attention, x, pos)), kv.k
    if heads is not None:
        q, k = ops.xp.take(q, heads, axis=2), ops.xp.take(k, heads, axis=2)
    return ops.attention_scores(q, KV(k, k, kv.slot))
