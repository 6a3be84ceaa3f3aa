"""Words, and their times from cross-attention."""

import codecs
import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..reference.arrays import Array
from ..transcription.languages import UNSPACED
from .options import Options
from .tokenizer import Tokenizer


@dataclass
class WordTokens:
    text: str
    own: slice  # of the text's tokens: those of the word itself,
    whole: slice  # and those with the punctuation that was joined to it


def split_words(tokenizer: Tokenizer, tokens: Sequence[int], language: str) -> list[WordTokens]:
    """Words and punctuation marks. A character may take several tokens, and is never divided."""
    reader = codecs.getincrementaldecoder("utf-8")("ignore")
    words: list[WordTokens] = []
    text, start = "", 0
    for stop, token in enumerate(tokens, 1):
        text += reader.decode(tokenizer.to_bytes([token]))
        if (reader.getstate()[0] or not text) and stop < len(tokens):
            continue
        begins = language in UNSPACED or text.startswith(" ") or text.strip() in string.punctuation
        if words and not (begins and text):
            text, start = words[-1].text + text, words.pop().own.start
        words.append(WordTokens(text, slice(start, stop), slice(start, stop)))
        text, start = "", stop
    return words


def merge_punctuation(words: Sequence[WordTokens], options: Options) -> list[WordTokens]:
    merged: list[WordTokens] = []
    opening, start = "", 0
    for word in words:
        text, opening = opening + word.text, ""
        opens = word.text[:1] == " " and word.text.strip() in options.prepend_punctuations
        if opens and word is not words[-1]:
            opening = text
            continue
        if merged and text in options.append_punctuations and not merged[-1].text.endswith(" "):
            last = merged.pop()
            merged.append(WordTokens(last.text + text, last.own, slice(last.whole.start, word.own.stop)))
        else:
            merged.append(WordTokens(text, word.own, slice(start, word.own.stop)))
        start = word.own.stop
    return merged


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
