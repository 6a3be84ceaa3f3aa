"""From logits to the next token: the logit rules, the filters and the draw, all as array code.

Nothing here reads a value back from an array, so a GPU can replay a step without the host.
"""

import math
from typing import NamedTuple

from .ops import log_softmax, softmax
from .weights import Array, ArrayModule


class Timestamps(NamedTuple):
    """Where Whisper's vocabulary changes kind: text, then control tokens from `eot`, then times."""

    eot: int
    timestamp_begin: int  # the id of <|0.00|>; the one before it is <|notimestamps|>
    max_initial: int = 50  # the latest opening time, in steps of 0.02 s


class Rules(NamedTuple):
    """What every row of a batch may say."""

    stop: tuple[int, ...] = ()
    banned: tuple[int, ...] = ()
    banned_first: tuple[int, ...] = ()  # as the first new token only
    timestamps: Timestamps | None = None
    top_k: int | None = None
    top_p: float | None = None


class Masks(NamedTuple):
    """The id lists of `Rules`, as [V] booleans."""

    stop: Array
    banned: Array
    banned_first: Array


class Rows(NamedTuple):
    """The state of a batch between steps. Every field but `new` is [B]."""

    last: Array  # the token to feed next
    pos: Array  # and its position
    slot: Array  # the row's place in the self-attention cache
    source: Array  # its place in the cross-attention cache, which beams share
    num_generated: Array  # new tokens so far
    limit: Array  # new tokens at most
    done: Array
    seed: Array
    temperature: Array  # float32; 0 is greedy
    score: Array  # float32; the new tokens' summed log-probability
    new: Array  # [B,S] the new tokens, the stop token included


def suppress(xp: ArrayModule, logits: Array, made: Array, masks: Masks) -> Array:  # [B,V]
    return xp.where(masks.banned | (masks.banned_first & (made == 0)[:, None]), -math.inf, logits)


def order_timestamps(xp: ArrayModule, logits: Array, new: Array, made: Array, at: Timestamps) -> Array:
    """Output reads <t0> text <t1><t2> text <t3> ..., with times that never fall."""
    ids, row = xp.arange(logits.shape[-1]), xp.arange(len(logits))
    first = (made == 0)[:, None]
    after_time = ((made >= 1) & (new[row, xp.maximum(made - 1, 0)] >= at.timestamp_begin))[:, None]
    after_text = ((made >= 2) & (new[row, xp.maximum(made - 2, 0)] < at.timestamp_begin))[:, None]
    closed, opened = after_time & after_text, after_time & ~after_text
    latest = xp.where(xp.arange(new.shape[1]) < made[:, None], new, 0).max(axis=1, keepdims=True)

    banned = ids == at.timestamp_begin - 1
    banned = banned | first & ((ids < at.timestamp_begin) | (ids > at.timestamp_begin + at.max_initial))
    banned = banned | opened & (ids >= at.timestamp_begin)
    banned = banned | closed & (ids < at.eot)
    # A segment may open at the time that the last one closed, but must close later than it opened.
    banned = banned | (ids >= at.timestamp_begin) & (ids < xp.where(closed, latest, latest + 1))
    return xp.where(banned, -math.inf, logits)


def prefer_timestamps(xp: ArrayModule, logits: Array, at: Timestamps) -> Array:
    """A time is forced when all times together are likelier than any other token."""
    p = softmax(xp, logits)
    forced = p[:, at.timestamp_begin :].sum(axis=-1) > p[:, : at.timestamp_begin].max(axis=-1)
    return xp.where(forced[:, None] & (xp.arange(p.shape[-1]) < at.timestamp_begin), -math.inf, logits)


def constrain(xp: ArrayModule, logits: Array, rows: Rows, rules: Rules, masks: Masks) -> Array:
    """Log-probabilities after the rules. Scores use these, without temperature or filters."""
    logits = suppress(xp, logits, rows.num_generated, masks)
    if rules.timestamps is not None:
        logits = order_timestamps(xp, logits, rows.new, rows.num_generated, rules.timestamps)
        logits = prefer_timestamps(xp, logits, rules.timestamps)
    return log_softmax(xp, logits)


def keep_top_k(xp: ArrayModule, logits: Array, k: int) -> Array:
    """Ties with the k-th largest are kept."""
    threshold = xp.sort(logits, axis=-1)[:, -min(k, logits.shape[-1]), None]
    return xp.where(logits >= threshold, logits, -math.inf)


def keep_top_p(xp: ArrayModule, logits: Array, p: float) -> Array:
    """A token stays while the mass before it is at most p, so the one that crosses p stays too."""
    row, order = xp.arange(len(logits))[:, None], xp.argsort(-logits, axis=-1, kind="stable")
    ranked = softmax(xp, logits)[row, order].astype(xp.float64)
    keep = xp.empty(logits.shape, bool)
    keep[row, order] = xp.cumsum(ranked, axis=-1) - ranked <= p
    return xp.where(keep, logits, -math.inf)


def mix(xp: ArrayModule, x: Array) -> Array:
    """A 32-bit hash, with the constants of Chris Wellons' public-domain lowbias32."""
    x = x.astype(xp.uint32)
    x = (x ^ (x >> 16)) * xp.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * xp.uint32(0x846CA68B)
    return x ^ (x >> 16)


def gumbel(xp: ArrayModule, seed: Array, made: Array, vocabulary: int) -> Array:  # -> [B,V]
    """Noise that depends on seed, step and token alone, so a row draws the same in any batch."""
    stream = mix(xp, mix(xp, seed) + made.astype(xp.uint32))
    bits = mix(xp, stream[:, None] ^ mix(xp, xp.arange(vocabulary)))
    return -xp.log(-xp.log(((bits >> 9).astype(xp.float32) + 0.5) / 2**23))


def pick(xp: ArrayModule, logits: Array, rows: Rows, rules: Rules) -> Array:  # [B,V] -> [B]
    """Temperature, top-k, top-p, then a draw: the argmax of logits plus Gumbel noise follows the softmax."""
    hot = rows.temperature[:, None] > 0
    logits = (logits - logits.max(axis=-1, keepdims=True)) / xp.where(hot, rows.temperature[:, None], 1)
    if rules.top_k is not None:
        logits = keep_top_k(xp, logits, rules.top_k)
    if rules.top_p is not None:
        logits = keep_top_p(xp, logits, rules.top_p)
    return (logits + hot * gumbel(xp, rows.seed, rows.num_generated, logits.shape[-1])).argmax(axis=-1)


def best(xp: ArrayModule, logprobs: Array, n: int) -> tuple[Array, Array]:  # [B,V] -> 2 x [B,n]
    """The n likeliest tokens and their log-probabilities, for beam search."""
    ids = xp.argsort(-logprobs, axis=-1, kind="stable")[:, :n]
    return ids, xp.take_along_axis(logprobs, ids, axis=-1)


def append(xp: ArrayModule, rows: Rows, token: Array, logprobs: Array, masks: Masks) -> None:
    """Add a token to each unfinished row, in place. A finished row stands still and repeats its step."""
    row, live = xp.arange(len(token)), rows.done == 0
    rows.new[row, rows.num_generated] = token
    rows.score[:] += xp.where(live, logprobs[row, token], 0)
    rows.num_generated[:] += live
    rows.done[:] = ~live | masks.stop[token] | (rows.num_generated >= rows.limit)
    rows.last[:] = xp.where(rows.done == 0, token, rows.last)
    rows.pos[:] += rows.done == 0
