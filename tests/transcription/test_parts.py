"""Pauses, alignment and word splitting, against plain definitions."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import median_filter
from transcription.signals import SENTENCES, clip, hiss, join, mix

from refimpl.audio import Recording
from refimpl.audio.pauses import cut_at_pauses
from refimpl.whisper.alignment import dtw, median_of_seven
from refimpl.whisper.words import split


@given(st.integers(0, 200_000), st.integers(160, 90_000))
def test_cuts_cover_the_recording_within_the_limit(length, longest):
    pieces = cut_at_pauses(Recording(np.resize(clip("river"), length)), longest)
    assert [0, *(stop for _, stop in pieces)] == [*(start for start, _ in pieces), length]
    assert all(0 < stop - start <= longest for start, stop in pieces)


def test_cuts_fall_between_sentences():
    speech = join(*(part for name in 3 * SENTENCES for part in (name, 0.4)))
    pieces = cut_at_pauses(Recording(mix(speech, hiss, snr=15)), 12 * 16000)
    assert all(np.abs(speech[start - 800 : start + 800]).max() < 0.02 for start, _ in pieces[1:])


@given(st.integers(1, 9), st.integers(1, 30), st.integers(0, 99))
def test_warping_finds_the_cheapest_path(rows, columns, seed):
    cost = np.random.default_rng(seed).standard_normal((rows, columns))
    best = {(-1, -1): (0.0, ())}
    for i, j in np.ndindex(cost.shape):
        ways = [best[step] for step in ((i - 1, j - 1), (i - 1, j), (i, j - 1)) if step in best]
        total, starts = min(ways)
        best[i, j] = total + cost[i, j], starts + (j,) * (len(starts) == i)
    assert tuple(dtw(cost)) == best[rows - 1, columns - 1][1]


def test_median():
    x = np.random.default_rng(0).standard_normal((3, 40))
    np.testing.assert_array_equal(median_of_seven(np, x), median_filter(x, (1, 7), mode="mirror"))


@pytest.mark.parametrize(
    ("text", "language"), [("钙钾等元素，鬱蒼とした森🙂", "ja"), (" Größe 钙钾, ok.", "de")]
)
def test_words_never_break_a_character(whisper_tiny, text, language):
    tokenizer = whisper_tiny.tokenizer
    ids = tokenizer.encode(text)
    pieces = split(tokenizer, ids, language)
    edges = np.cumsum([0, *(piece.tokens for piece in pieces)])
    assert [piece.text for piece in pieces] == [
        tokenizer.to_bytes(ids[a:b]).decode() for a, b in pairwise(edges)
    ]
    assert "".join(piece.text for piece in pieces) == text and len(pieces) >= 5
