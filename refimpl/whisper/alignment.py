"""From cross-attention scores to the time at which each token starts."""

from typing import Any

import numpy as np

from ..reference.arrays import Array, ArrayModule
from ..reference.ops import softmax


def median_of_seven(xp: ArrayModule, x: Array) -> Array:
    """Along the last axis, mirrored at its ends. Exchanges of whole arrays are far faster than a sort."""
    length = x.shape[-1]
    if length <= 3:
        return x
    x = xp.concat([x[..., 3:0:-1], x, x[..., ::-1][..., 1:4]], axis=-1)
    values = [x[..., i : i + length] for i in range(7)]
    for _ in range(4):  # each round takes out the largest that is left
        largest = values.pop()
        for i, value in enumerate(values):
            values[i], largest = xp.minimum(value, largest), xp.maximum(value, largest)
    return largest


def token_weights(xp: ArrayModule, scores: Array) -> Array:  # [H,T,S] -> [T,S]
    """Each time's attention is standardised across the tokens, smoothed in time, and summed over heads."""
    p = softmax(xp, scores)
    p = p - p.mean(axis=1, keepdims=True)
    p /= xp.maximum(xp.sqrt((p * p).mean(axis=1, keepdims=True)), 1e-30)
    return median_of_seven(xp, p).sum(axis=0)


def dtw(cost: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:  # [T,S] -> [T]
    """Dynamic time warping: the column at which the cheapest path from corner to corner enters each row.

    A path steps right, down or both. Within a row it pays a difference of running sums, so a whole row
    is one running minimum, and no loop over the columns is needed.
    """
    sums = np.cumsum(cost, axis=1, dtype=np.float64)
    offers = cost - sums  # of entering at each column, once the way there is added
    totals = np.full((len(cost), cost.shape[1] + 1), np.inf)  # of leaving a row; column -1 comes first
    totals[0, 1:] = sums[0]
    for row in range(1, len(cost)):
        offers[row] += np.minimum(totals[row - 1, 1:], totals[row - 1, :-1])
        totals[row, 1:] = sums[row] + np.minimum.accumulate(offers[row])
    columns, column = np.zeros(len(cost), int), cost.shape[1] - 1
    for row in range(len(cost) - 1, 0, -1):
        columns[row] = column = int(offers[row, : column + 1].argmin())
        column -= int(totals[row - 1, column] < totals[row - 1, column + 1])
    return columns
