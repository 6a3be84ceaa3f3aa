"""From logits to the next token: the logit processors, top-k, top-p and the draw, all as array code.

Nothing here reads a value back from an array, so a GPU can replay a step without the host.
"""

import math
from typing import NamedTuple

import numpy as np

from .arrays import Array, ArrayModule
from .ops import log_softmax, softmax


class Timestamps(NamedTuple):
    """Whisper's vocabulary runs: text, control tokens from `eot`, timestamps, then any added tokens."""

    eot: int
    timestamp_begin: int  # the id of <|0.00|>; the one before it is <|notimestamps|>
    max_initial: int = 50  # the latest opening timestamp, in steps of 0.02 s
    timestamp_end: int = 1 << 30  # the first added token, if there are any; they count as text

    def holds(self, ids: Array) -> Array:
        return (ids >= self.timestamp_begin) & (ids < self.timestamp_end)


class Rules(NamedTuple):
    """Which tokens may be chosen."""

    stop: tuple[int, ...] = ()
    suppress: tuple[int, ...] = ()
    begin_suppress: tuple[int, ...] = ()  # suppressed as the first new token only
    timestamps: Timestamps | None = None
    top_k: int | None = None
    top_p: float | None = None


class Masks(NamedTuple):
    """The id lists of `Rules`, as [V] booleans."""

    stop: Array
    suppress: Array
    begin_suppress: Array


class Rows(NamedTuple):
    """The state of a batch between steps. Every field but the last is [B], and int32 unless it says so."""

    last: Array  # the token to feed next
    pos: Array  # its position
    slot: Array  # the row's slot in the KV cache
    cross_slot: Array  # its slot in the cross-attention KV cache, which beams share
    num_generated: Array
    max_new_tokens: Array
    done: Array
    seed: Array
    temperature: Array  # float32; 0 is greedy
    sum_logprob: Array  # float32
    output_ids: Array  # [B,S] the new tokens, the stop token included


def make_masks(xp: ArrayModule, rules: Rules, vocabulary: int) -> Masks:
    return Masks(
        *(xp.asarray(np.isin(np.arange(vocabulary), getattr(rules, name))) for name in Masks._fields)
    )


def row_seeds(seed: int, count: int) -> list[int]:
    """Independent 32-bit seeds for the samples of one prompt."""
    return np.random.SeedSequence(seed).generate_state(count).view(np.int32).tolist()


def suppress_tokens(xp: ArrayModule, logits: Array, num_generated: Array, masks: Masks) -> Array:  # [B,V]
    first = (num_generated == 0)[:, None]
    return xp.where(masks.suppress | (masks.begin_suppress & first), -math.inf, logits)


def order_timestamps(
    xp: ArrayModule, logits: Array, output_ids: Array, count: Array, at: Timestamps
) -> Array:
    """Output reads <t0> text <t1><t2> text <t3> ..., with times that never fall. `count` ids are real."""
    ids, age = xp.arange(logits.shape[-1]), count[:, None] - xp.arange(output_ids.shape[1])  # the newest is 1
    timed, is_timestamp = at.holds(output_ids), at.holds(ids)
    after_timestamp = xp.any(timed & (age == 1), axis=1, keepdims=True)
    after_text = xp.any(~timed & (age == 2), axis=1, keepdims=True)
    closed, opened = after_timestamp & after_text, after_timestamp & ~after_text
    latest = xp.max(xp.where(timed & (age > 0), output_ids, 0), axis=1, keepdims=True)

    banned = ids == at.timestamp_begin - 1
    banned = banned | (count == 0)[:, None] & (~is_timestamp | (ids > at.timestamp_begin + at.max_initial))
    banned = banned | opened & is_timestamp
    banned = banned | closed & ((ids < at.eot) | (ids >= at.timestamp_end))
    # A segment may open at the time that the last one closed, but must close later than it opened.
    banned = banned | is_timestamp & (ids < xp.where(closed, latest, latest + 1))
    return xp.where(banned, -math.inf, logits)


def prefer_timestamps(xp: ArrayModule, logits: Array, at: Timestamps) -> Array:
    """A timestamp is forced when all timestamps together are likelier than any other token."""
    p, is_timestamp = softmax(xp, logits), at.holds(xp.arange(logits.shape[-1]))
    forced = xp.sum(xp.where(is_timestamp, p, 0.0), axis=-1) > xp.max(xp.where(is_timestamp, 0.0, p), axis=-1)
    return xp.where(forced[:, None] & ~is_timestamp, -math.inf, logits)


def apply_rules(xp: ArrayModule, logits: Array, rows: Rows, rules: Rules, masks: Masks) -> Array:
    """Log-probabilities after the logit processors. `sum_logprob` uses these, without the temperature."""
    logits = suppress_tokens(xp, logits, rows.num_generated, masks)
    if rules.timestamps is not None:
        logits = order_timestamps(xp, logits, rows.output_ids, rows.num_generated, rules.timestamps)
        logits = prefer_timestamps(xp, logits, rules.timestamps)
    return log_softmax(xp, logits)


def keep_top_k(xp: ArrayModule, logits: Array, k: int) -> Array:
    """Ties with the k-th largest are kept."""
    threshold = xp.sort(logits, axis=-1)[:, -min(k, logits.shape[-1]), None]
    return xp.where(logits >= threshold, logits, -math.inf)


def keep_top_p(xp: ArrayModule, logits: Array, p: float) -> Array:
    """A token stays while the mass ranked above it is at most p. Among ties, the lower id ranks higher."""
    rising = xp.sort(logits, axis=-1)
    tail = xp.cumulative_sum(softmax(xp, rising), axis=-1)  # the mass of each token and all below it
    kept = tail >= (1 - p) * tail[:, -1:]
    threshold = -xp.max(xp.where(kept, -rising, -math.inf), axis=-1, keepdims=True)
    ties_kept = xp.sum(xp.astype(kept & (rising == threshold), xp.int32), axis=-1, keepdims=True)
    nth_tie = xp.cumulative_sum(xp.astype(logits == threshold, xp.int32), axis=-1)
    return xp.where((logits > threshold) | (logits == threshold) & (nth_tie <= ties_kept), logits, -math.inf)


def hash32(x: Array) -> Array:
    """Chris Wellons' public-domain lowbias32, on int32. The masks make the shifts unsigned."""
    x = (x ^ (x >> 16) & 0xFFFF) * 0x7FEB352D
    x = (x ^ (x >> 15) & 0x1FFFF) * (0x846CA68B - 2**32)
    return x ^ (x >> 16) & 0xFFFF


def gumbel(xp: ArrayModule, seed: Array, step: Array, vocabulary: int) -> Array:  # [B], [B] -> [B,V]
    """Noise that depends on seed, step and token alone, so a row draws the same in any batch."""
    bits = hash32(hash32(hash32(seed) + step)[:, None] ^ hash32(xp.arange(vocabulary, dtype=xp.int32)))
    return -xp.log(-xp.log((xp.astype((bits >> 9) & 0x7FFFFF, xp.float32) + 0.5) / 2**23))


def sample(xp: ArrayModule, logits: Array, rows: Rows, rules: Rules) -> Array:  # [B,V] -> [B]
    """Temperature, top-k, top-p, then a draw: the argmax of logits plus Gumbel noise follows the softmax."""
    hot = rows.temperature[:, None] > 0
    logits = (logits - xp.max(logits, axis=-1, keepdims=True)) / xp.where(hot, rows.temperature[:, None], 1.0)
    if rules.top_k is not None:
        logits = keep_top_k(xp, logits, rules.top_k)
    if rules.top_p is not None:
        logits = keep_top_p(xp, logits, rules.top_p)
    noise = gumbel(xp, rows.seed, rows.num_generated, logits.shape[-1])
    return xp.argmax(logits + xp.where(hot, noise, 0.0), axis=-1)


def beam_candidates(xp: ArrayModule, logprobs: Array, n: int) -> tuple[Array, Array]:  # [B,V] -> 2 x [B,n]
    """The n likeliest tokens and their log-probabilities, for beam search."""
    ids, values = [], []
    for _ in range(n):
        ids.append(xp.argmax(logprobs, axis=-1))
        values.append(xp.max(logprobs, axis=-1))
        logprobs = xp.where(xp.arange(logprobs.shape[-1]) == ids[-1][:, None], -math.inf, logprobs)
    return xp.stack(ids, axis=1), xp.stack(values, axis=1)


def append(xp: ArrayModule, rows: Rows, token: Array, logprobs: Array, masks: Masks) -> Rows:
    """Add a token to each unfinished row. A finished row stands still and repeats its step."""
    live, logprob = rows.done == 0, xp.take_along_axis(logprobs, token[:, None], axis=1)[:, 0]
    token, count = xp.astype(token, xp.int32), rows.num_generated + xp.astype(live, xp.int32)
    done = ~live | xp.take(masks.stop, token, axis=0) | (count >= rows.max_new_tokens)
    newest = live[:, None] & (xp.arange(rows.output_ids.shape[1]) == rows.num_generated[:, None])
    return rows._replace(
        last=xp.where(done, rows.last, token),
        pos=xp.where(done, rows.pos, rows.pos + 1),
        num_generated=count,
        done=xp.astype(done, xp.int32),
        sum_logprob=xp.astype(rows.sum_logprob + xp.where(live, logprob, 0.0), xp.float32),
        output_ids=xp.where(newest, token[:, None], rows.output_ids),
    )
