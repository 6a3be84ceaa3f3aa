"""Voxtral: Whisper's encoder, a projector, and a Llama decoder that reads audio in place of tokens.

    mel [chunks,3000,128] -> encode -> [chunks,375,D], one row for each placeholder in the prompt
    tokens [B,T] -> states -> [B,T,D] -> ops.logits -> [B,T,V]

A decoder block is RMSNorm, grouped-query attention with RoPE, RMSNorm and a SwiGLU MLP.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import whisper
from .arrays import Array
from .layers import Block, block, per_layer
from .ops import ArrayOps
from .weights import KV, Activation, Linear, RMSNorm


class Projector(NamedTuple):
    first: Linear  # [D, 4 * 1280]
    act: Activation
    second: Linear  # [D, D]


class Llama(NamedTuple):
    tokens: Linear  # [V, D]
    blocks: tuple[Block, ...]  # the head size is its own number, not D / H
    norm: RMSNorm
    head: Linear
    audio_token: int  # the placeholder


class Voxtral(NamedTuple):
    encoder: whisper.Encoder
    projector: Projector
    decoder: Llama

    @property
    def chunk_rows(self) -> int:  # 375
        return math.prod(self.encoder.positions.weight.shape) // self.projector.first.weight.shape[1]


def project(ops: ArrayOps, w: Projector, frames: Array) -> Array:  # [chunks,1500,1280] -> [chunks,375,D]
    stacked = ops.xp.reshape(frames, (frames.shape[0], -1, w.first.weight.shape[1]))  # 4 frames in a row
    return ops.linear(ops.linear(stacked, w.first, w.act), w.second)


def encode(ops: ArrayOps, w: Voxtral, mel: Array) -> Array:  # [chunks,3000,128] -> [chunks,375,D]
    """Chunks are encoded apart, but cut from one mel of the whole clip, with one floor."""
    return project(ops, w.projector, whisper.encode(ops, w.encoder, mel))


def place_audio(ops: ArrayOps, x: Array, is_audio: Array, audio: Array) -> Array:  # [B,T,D], [B,T], [N,D]
    """The n-th placeholder, counting through the batch, becomes the n-th audio row."""
    xp = ops.xp
    seen = xp.cumulative_sum(xp.astype(xp.reshape(is_audio, (-1,)), xp.int32), axis=0)
    rows = xp.take(audio, xp.maximum(xp.subtract(seen, 1), 0), axis=0)
    return xp.where(is_audio[..., None], xp.reshape(rows, x.shape), x)


def states(
    ops: ArrayOps, w: Llama, tokens: Array, pos: Array, caches: Sequence[KV] | None, audio: Array | None
) -> Iterator[Array]:  # [B,T] -> [B,T,D] each
    x = ops.embed(tokens, w.tokens)
    if audio is not None:
        x = place_audio(ops, x, ops.xp.equal(tokens, w.audio_token), audio)
    yield x
    for layer, cache in zip(w.blocks, per_layer(caches, len(w.blocks))):
        x = block(ops, layer, x, pos, cache)
        yield x
