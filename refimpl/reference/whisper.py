"""Whisper: a convolutional front end and encoder over the log-mel, and a decoder that attends to it.

mel [B,3000,M] -> encode -> [B,1500,D] -> cross_kv -> keys and values of each layer
tokens [B,T] -> states -> [B,T,D] -> ops.logits -> [B,T,V]
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..backend import Ops
from .layers import MLP, Block, SelfAttention, block, final, mlp, per_layer, positions, self_attention
from .weights import KV, Array, LayerNorm, Linear


class Encoder(NamedTuple):
    conv1: Linear  # [D, 3M]
    conv2: Linear  # [D, 3D]
    positions: Linear  # [1500, D] sinusoids: all the sines, then all the cosines
    blocks: tuple[Block, ...]
    norm: LayerNorm
    clamp: bool = False  # keep float16 states finite, as Voxtral does

    @property
    def mel_bins(self) -> int:
        return self.conv1.weight.shape[1] // 3

    @property
    def mel_frames(self) -> int:
        return 2 * len(self.positions.weight)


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


class Decoder(NamedTuple):
    tokens: Linear  # [V, D]
    positions: Linear  # [448, D] learned
    blocks: tuple[DecoderBlock, ...]
    norm: LayerNorm
    head: Linear  # the token table again, unless a fine-tune untied it


class Whisper(NamedTuple):
    encoder: Encoder
    decoder: Decoder


def encoder_states(ops: Ops, w: Encoder, mel: Array) -> Iterator[Array]:  # [B,3000,M] -> [B,1500,D] each
    x = ops.conv1d(ops.narrow(mel), w.conv1, act="gelu")
    x = ops.conv1d(x, w.conv2, stride=2, act="gelu")
    x = ops.embed(positions(ops, *x.shape[:2]), w.positions, residual=x)
    yield x
    for layer in w.blocks:
        x = block(ops, layer, x)  # no mask: the padding of a short clip is attended to
        if w.clamp and x.dtype == ops.xp.float16:
            x = ops.xp.clip(x, -64504, 64504)
        yield x


def encode(ops: Ops, w: Encoder, mel: Array) -> Array:  # [B,3000,M] -> [B,1500,D]
    return ops.layer_norm(final(encoder_states(ops, w, mel)), w.norm)


def cross_kv(ops: Ops, w: Decoder, encoded: Array) -> Iterator[KV]:  # [B,1500,D] -> [B,1500,H,d] each
    """Each layer's cross-attention keys and values. They are made once for a window."""
    for layer in w.blocks:
        kv = ops.linear(encoded, layer.cross.kv).reshape(*encoded.shape[:2], 2, layer.cross.heads, -1)
        yield KV(kv[:, :, 0], kv[:, :, 1])


def queries(ops: Ops, w: CrossAttention, x: Array) -> Array:  # [B,T,D] -> [B,T,H,d]
    return ops.norm_linear(x, w.norm, w.q).reshape(*x.shape[:2], w.heads, -1)


def cross_attention(ops: Ops, w: CrossAttention, x: Array, memory: KV) -> Array:  # [B,T,D]
    return ops.linear(ops.attention(queries(ops, w, x), memory), w.out, residual=x)


def decoder_block(ops: Ops, w: DecoderBlock, x: Array, pos: Array, cache: KV | None, memory: KV) -> Array:
    x = self_attention(ops, w.attention, x, pos, cache)
    x = cross_attention(ops, w.cross, x, memory)
    return ops.tap(w.name, mlp(ops, w.mlp, x))


def states(
    ops: Ops, w: Decoder, tokens: Array, pos: Array, caches: Sequence[KV] | None, memory: Sequence[KV]
) -> Iterator[Array]:  # [B,T] -> [B,T,D] each
    """With a cache, `pos` carries on from the tokens in it. Starting again at 0 is a common fault."""
    x = ops.embed(pos, w.positions, residual=ops.embed(tokens, w.tokens))
    yield x
    for layer, cache, audio in zip(w.blocks, per_layer(caches, len(w.blocks)), memory):
        x = decoder_block(ops, layer, x, pos, cache, audio)
        yield x


def cross_scores(ops: Ops, w: DecoderBlock, x: Array, pos: Array, memory: KV) -> Array:  # -> [B,H,T,1500]
    """Where each token listens, from the state `x` that enters the block. Word times come from these."""
    return ops.attention_scores(queries(ops, w.cross, self_attention(ops, w.attention, x, pos)), memory)
