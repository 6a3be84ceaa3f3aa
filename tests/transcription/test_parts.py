"""Pauses, alignment and word splitting, against plain definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import median_filter
from transcription.signals import SENTENCES, hiss, join, mix

from refimpl.audio import Recording
from refimpl.dtw import dtw
from refimpl.transcription.activity import scan
from refimpl.transcription.chunks import SPEECH, Chunk
from refimpl.transcription.longform import FILE_PAUSE, Track
from refimpl.whisper.alignment import split_words
from refimpl.whisper.sequential import median_of_seven


def chunks_of(whole, longest, block=1000):
    track = Track(whole.recording, None)
    for start in range(0, len(whole), block):
        track.add(whole[start : start + block], longest, FILE_PAUSE, start + block >= len(whole))
    return [item.chunk for item in track.pending]


def heard(samples):
    """Without a VAD, so that all of it counts as speech."""
    with pytest.raises(StopIteration) as finished:
        next(scan(None, Recording(samples), 0, len(samples) // 160))
    return finished.value.value[0]


@given(st.lists(st.integers(1, 7000), min_size=1, max_size=9), st.integers(100, 3000), st.integers(50, 12000))
def test_chunks_hold_each_frame_of_speech_once_within_the_limit(lengths, longest, block):
    speech = np.repeat(np.arange(len(lengths)) % 2, lengths).astype(float)
    chunks = chunks_of(Chunk(None, None, np.arange(len(speech)), speech, 40 * speech), longest, block)
    frames = np.concatenate([[-1], *(chunk.frames for chunk in chunks)])
    assert (np.diff(frames) > 0).all() and set(np.flatnonzero(speech > SPEECH)) <= set(frames)
    assert all(0 < len(chunk) <= longest for chunk in chunks)
    assert len(frames) <= speech.sum() + 100 * len(lengths)


def curves(speech, decibels):
    return Chunk(None, None, np.arange(len(speech)), np.array(speech, float), np.array(decibels, float))


@given(st.integers(0, 10_000))
def test_a_cut_finds_the_short_pauses_in_loud_speech(seed):
    rng, decibels = np.random.default_rng(seed), np.zeros(24_000)
    for at in np.cumsum(rng.integers(200, 400, 120)):
        decibels[at : at + 10] = -25
    chunks = chunks_of(curves(np.ones(24_000), decibels), 3000, 12_000)
    assert len(chunks) == 9
    assert all(decibels[c.frames[0] - 3 : c.frames[0] + 3].min() < 0 for c in chunks[1:])


def test_a_faint_sound_is_a_pause_unless_it_grows_into_speech():
    speech = np.repeat([0, 0.7, 0, 0.6, 1, 0, 0.6], [50, 200, 60, 100, 50, 200, 50])
    kept = curves(speech, speech).without_long_pauses().trimmed().frames
    assert kept.tolist() == [*range(280, 490), *range(630, 710)]  # the last sound has not ended


def test_quiet_speech_is_raised_and_doubtful_sound_is_not():
    lengths = [200, 40] * 4 + [200]
    speech, decibels = [1, 0, 1, 0, 1, 0, 1, 0, 0.8], [-20, -90, -22, -90, -33, -90, -45, -90, -33]
    gains = curves(np.repeat(speech, lengths), np.repeat(decibels, lengths)).gains()
    assert 20 * np.log10(gains[100::240]) == pytest.approx([0, 0, 10, 15, 0], abs=1e-4)


def test_cuts_fall_between_words_and_nearly_fill_the_windows():
    speech = np.resize(join(*(part for name in SENTENCES for part in (name, 0.4))), 240 * 16000)
    chunks = chunks_of(heard(mix(speech, hiss, snr=15)), 3000)
    assert len(chunks) <= 9
    assert all(
        np.abs(speech[160 * c.frames[0] - 400 : 160 * c.frames[0] + 400]).max() < 0.02 for c in chunks[1:]
    )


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
    np.testing.assert_array_equal(median_of_seven(x), median_filter(x, (1, 7), mode="mirror"))


@pytest.mark.parametrize(
    ("text", "language"), [("钙钾等元素，鬱蒼とした森🙂", "ja"), (" Größe 钙钾, ok.", "de")]
)
def test_words_never_break_a_character(whisper_tiny, text, language):
    tokenizer = whisper_tiny.tokenizer
    ids = tokenizer.encode(text)
    pieces = split_words(tokenizer, ids, language)
    assert [piece.text for piece in pieces] == [
        tokenizer.to_bytes(ids[piece.own]).decode() for piece in pieces
    ]
    assert "".join(piece.text for piece in pieces) == text and len(pieces) >= 5
