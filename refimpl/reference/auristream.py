"""AuriStream: a GPT over cochlear tokens, 200 a second, with further heads that look further ahead.

    tokens [B,T] -> states -> [B,T,D] -> ops.logits -> [B,T,V] for each head

A block is RMSNorm, causal attention, RMSNorm and an ungated SiLU MLP (upstream names it `gelu`).
The rotation has the opposite sign to Llama's, so each block's `inv_freq` is minus the stored one.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .arrays import Array
from .layers import Block, block, per_layer, project_qkv
from .ops import ArrayOps, softmax
from .weights import KV, Linear, RMSNorm


class AuriStream(NamedTuple):
    tokens: Linear  # [V, D]
    positions: Linear | None  # [4096, D] in the older layout, whose blocks do not rotate
    blocks: tuple[Block, ...]
    norm: RMSNorm
    head: Linear  # at position t, predicts token t + 1
    future_heads: tuple[Linear, ...]  # head j predicts token t + 2 + j


def states(
    ops: ArrayOps,
    w: AuriStream,
    tokens: Array,
    pos: Array,
    caches: Sequence[KV] | None = None,
    audio: None = None,
) -> Iterator[Array]:  # [B,T] -> [B,T,D] each
    """State 0 is the embedding, and the last comes before the final norm. Stop early to skip later blocks."""
    x = ops.embed(tokens, w.tokens)
    if w.positions is not None:
        x = ops.embed(pos, w.positions, residual=x)
    yield x
    for layer, cache in zip(w.blocks, per_layer(caches, len(w.blocks))):
        x = block(ops, layer, x, pos, cache)
        yield x


def attention_map(ops: ArrayOps, w: Block, x: Array, pos: Array) -> Array:  # [B,T,D] -> [B,H,T,T]
    """From the state that enters the block. The mask comes before the softmax; upstream's maps lack it."""
    q, k, v = project_qkv(ops, w.attention, x)
    if (inv_freq := w.attention.inv_freq) is not None:
        q, k = ops.rope(q, inv_freq, pos), ops.rope(k, inv_freq, pos)
    return softmax(ops.xp, ops.attention_scores(q, KV(k, v), pos))
