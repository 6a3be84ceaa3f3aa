"""From cross-attention to the time of each token, by dynamic time warping (DTW)."""

import numpy as np

from .reference.arrays import Array


def dtw(cost: Array) -> Array:  # [T,S] -> [T]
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


def token_frames(attention: Array) -> Array:  # [T + 1,S], the last row being the end of text -> [T]
    """The frame at the median of each token's attention, within its stretch of the DTW path.

    The stretch itself starts where the last token ended, so it would give every pause to the next word.
    """
    edges = dtw(-attention / np.maximum(np.linalg.norm(attention, axis=0), 1e-20))
    masses = (np.cumsum(row[a : max(b, a + 1)]) for row, a, b in zip(attention, edges, edges[1:]))
    return 2 * (edges[:-1] + np.array([mass.searchsorted(mass[-1] / 2) for mass in masses], int))
