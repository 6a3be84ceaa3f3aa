"""Finding the phrases of a chunk that are in a second language."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transcription.signals import chunk_of

from refimpl.whisper.language import foreign_frames, viterbi
from refimpl.whisper.options import whisper_options

PHRASES = chunk_of(*((0.2 + 4 * i, 3.7 + 4 * i) for i in range(5)))
FIRST, SECOND, UNSURE = [0.99, 0.005, 0.005], [0.005, 0.99, 0.005], [0.3, 0.5, 0.2]


def find(model, p, shared, alone, heard=(0, 0, 0)):
    """Which phrases are foreign, and whether they were encoded. The odds of both tests are scripted."""
    decoding, reply, encoded = model.decoding(whisper_options()), None, False
    work = foreign_frames(decoding, PHRASES, None, np.array(p), np.array(heard))
    with pytest.raises(StopIteration) as finished:
        while need := work.send(reply):
            if need.run == decoding.passes.encode_phrases:
                reply, encoded = np.zeros((300 * len(need.item), 1)), True
            else:
                reply = np.array(alone if encoded else shared)
    return [int(finished.value.value[start]) for start, _ in PHRASES.phrases], encoded


@pytest.mark.parametrize(
    ("p", "shared", "heard"),
    [
        ([0.9, 0.06, 0.04], [SECOND, FIRST, SECOND, SECOND, SECOND], (0, 0, 0)),  # noise, as turbo gives
        ([0.98, 0.019, 0.001], [FIRST] * 5, (0, 0, 0)),  # no rival for second place
        ([0.997, 0.002, 0.001], [FIRST] * 5, (3000, 500, 0)),  # spoken elsewhere
    ],
)
def test_any_ground_for_doubt_is_settled_by_the_phrases_alone(whisper_tiny, p, shared, heard):
    alone = [FIRST, SECOND, FIRST, FIRST, SECOND]
    assert find(whisper_tiny, p, shared, alone, heard) == ([0, 1, 0, 0, 1], True)
    assert find(whisper_tiny, p, shared, [FIRST] * 5, heard) == ([0] * 5, True)
    assert find(whisper_tiny, p, shared, [SECOND] * 5, heard) == ([0] * 5, True)  # nothing to divide


@pytest.mark.parametrize("p", [[0.999, 0.001, 0], [0.9, 0.06, 0.04]])
def test_one_language_costs_no_more_encoding(whisper_tiny, p):
    assert find(whisper_tiny, p, [FIRST, FIRST, UNSURE, FIRST, FIRST], None) == ([0] * 5, False)


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 6)), min_size=1, max_size=7))
def test_viterbi_finds_the_best_of_all_paths(steps):
    odds, costs = np.transpose(steps)

    def score(path):
        return odds @ path - costs[1:] @ (path[1:] != path[:-1])

    paths = np.array(list(product([False, True], repeat=len(steps))))
    assert score(viterbi(odds, costs)) == max(map(score, paths))
