"""Voxtral: Whisper's encoder, a projector, and a Llama decoder that reads audio in place of tokens.

    mel [chunks,3000,128] -> encode -> [chunks,375,D], one row for each placeholder in the prompt
    tokens [B,T] -> states -> [B,T,D] -> ops.logits -> [B,T,V]

A decoder block is RMSNorm, grouped-query attention with RoPE, RMSNorm and a SwiGLU MLP.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..backend import Ops
from . import whisper
from .layers import Block, block, per_layer
from .weights import KV, Activation, Array, Linear, RMSNorm


class Projector(NamedTuple):
    first: Linear  # [D, 4 * 1280]
    act: Activation
    second: Linear  # [D, D]


class Decoder(NamedTuple):
    tokens: Linear  # [V, D]
    blocks: tuple[Block, ...]  # the head size is its own number, not D / H
    norm: RMSNorm
    head: Linear
    audio_token: int  # the placeholder


class Voxtral(NamedTuple):
    encoder: whisper.Encoder
    projector: Projector
    decoder: Decoder

    @property
    def chunk_rows(self) -> int:  # 375
        return self.encoder.positions.weight.size // self.projector.first.weight.shape[1]


def project(ops: Ops, w: Projector, frames: Array) -> Array:  # [chunks,1500,1280] -> [chunks,375,D]
    stacked = frames.reshape(len(frames), -1, w.first.weight.shape[1])  # four neighbours side by side
    return ops.linear(ops.linear(stacked, w.first, w.act), w.second)


def encode(ops: Ops, w: Voxtral, mel: Array) -> Array:  # [chunks,3000,128] -> [chunks,375,D]
    """Chunks are encoded apart, but cut from one mel of the whole clip, with one floor."""
    return project(ops, w.projector, whisper.encode(ops, w.encoder, mel))


def place_audio(ops: Ops, x: Array, is_audio: Array, audio: Array) -> Array:  # [B,T,D], [B,T], [N,D]
    """The n-th placeholder, counting through the batch, becomes the n-th audio row."""
    xp = ops.xp
    nth = xp.subtract(xp.cumsum(is_audio.ravel()), 1).reshape(is_audio.shape)
    return xp.where(is_audio[..., None], xp.take(audio, nth, axis=0), x)


def states(
    ops: Ops, w: Decoder, tokens: Array, pos: Array, caches: Sequence[KV] | None, audio: Array | None
) -> Iterator[Array]:  # [B,T] -> [B,T,D] each
    x = ops.embed(tokens, w.tokens)
    if audio is not None:
        x = place_audio(ops, x, ops.xp.equal(tokens, w.audio_token), audio)
    yield x
    for layer, cache in zip(w.blocks, per_layer(caches, len(w.blocks))):
        x = block(ops, layer, x, pos, cache)
        yield x
