"""The reference's logit rules and sampling, without the passes over the vocabulary that change nothing."""

import numpy as np

from refimpl.reference import sampling
from refimpl.reference.arrays import Array
from refimpl.reference.ops import softmax
from refimpl.reference.sampling import Masks, Rows, Rules, Timestamps


def apply_timestamp_rules(logits: Array, rows: Rows, at: Timestamps) -> None:
    """The timestamp rules treat all text alike, so they run with its likeliest token standing for it."""
    shift = at.eot - 1
    short = logits[:, shift:].copy()
    short[:, 0] = logits[:, : at.eot].max(axis=1)
    moved = at._replace(
        eot=1, timestamp_begin=at.timestamp_begin - shift, timestamp_end=at.timestamp_end - shift
    )
    short = sampling.order_timestamps(np, short, rows.output_ids - shift, rows.num_generated, moved)
    short = sampling.prefer_timestamps(np, short, moved)
    logits[:, at.eot :] = short[:, 1:]
    logits[short[:, 0] == -np.inf, : at.eot] = -np.inf


def apply_rules(logits: Array, rows: Rows, rules: Rules, masks: Masks) -> Array:  # [B,V]
    ids = np.flatnonzero(masks.suppress | masks.begin_suppress)
    logits = logits.copy()
    if len(ids):
        logits[:, ids] = sampling.suppress_tokens(
            np, logits[:, ids], rows.num_generated, Masks(*(m[ids] for m in masks))
        )
    if rules.timestamps is not None:
        apply_timestamp_rules(logits, rows, rules.timestamps)
    for row in logits:  # log_softmax in place, while the row is in the cache
        row -= row.max()
        row -= np.log(np.exp(row).sum())
    return logits


def top_ids(x: Array, n: int) -> Array:  # [V]
    """The ids of the n largest values and of any that tie with them, in order."""

    def nth(values: Array) -> Array:
        return np.partition(values, -min(n, len(values)))[-min(n, len(values))]

    # The nth best of the blocks' maxima is a floor that few values pass.
    floor = nth(np.maximum.reduceat(x, np.arange(0, len(x), max(len(x) // (8 * n), 1))))
    ids = np.flatnonzero(~(x <= floor))
    return ids[~(x[ids] < nth(x[ids]))] if len(ids) >= n else np.flatnonzero(~(x < floor))


def draw(logits: Array, temperature: Array, noise: Array, rules: Rules) -> int:  # [V]
    logits = (logits - logits.max()) / temperature
    if rules.top_k is not None:
        ids = top_ids(logits, rules.top_k)
        kept = logits[None, ids]
        kept = kept if rules.top_p is None else sampling.keep_top_p(np, kept, rules.top_p)
        return ids[(kept + noise[ids]).argmax()]
    noisy = logits + noise
    token = noisy.argmax()
    if rules.top_p is None:
        return token
    # Only the winner has to be in the nucleus. If it is not, neither is any token that ranks after it.
    probabilities = softmax(np, logits)
    while True:
        before = logits > logits[token]
        before[:token] |= logits[:token] == logits[token]
        if not (probabilities * before).sum(dtype=np.float64) > rules.top_p:
            return token
        noisy[~before] = -np.inf
        token = noisy.argmax()


def sample(logits: Array, rows: Rows, rules: Rules) -> Array:  # [B,V] -> [B]
    tokens = logits.argmax(axis=-1)  # no filter removes the likeliest token
    for i in np.flatnonzero(rows.temperature > 0):
        noise = sampling.gumbel(np, rows.seed[i : i + 1], rows.num_generated[i : i + 1], logits.shape[1])[0]
        tokens[i] = draw(logits[i], rows.temperature[i], noise, rules)
    return tokens


def beam_candidates(logprobs: Array, n: int) -> tuple[Array, Array]:  # [B,V] -> 2 x [B,n]
    found = []
    for row in logprobs:
        ids = top_ids(row, n)
        found.append(ids[np.argsort(-row[ids], kind="stable")[:n]])
    values = np.take_along_axis(logprobs, np.array(found), axis=-1)
    return np.where(values == -np.inf, 0, found), values  # as in the reference, once no token is left
