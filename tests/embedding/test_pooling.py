import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refimpl
from refimpl import InputError

IDS = np.random.default_rng(0).integers(64, size=101)
CUT = {"window": 24, "hop": 10}


@pytest.fixture(scope="module")
def model(golden):
    return refimpl.load(golden / "auristream" / "checkpoint", "cpu")


@pytest.fixture(scope="module")
def frames(model):
    return model.embed(IDS, "all", **CUT)


@given(st.lists(st.lists(st.integers(0, 202), min_size=2, max_size=2).map(sorted), min_size=1, max_size=8))
def test_intervals_in_any_order_take_the_frames_whose_centres_they_hold(model, frames, halves):
    pooled = model.embed(IDS, "all", intervals=np.array(halves) / 400, **CUT)
    for row, (start, end) in enumerate(halves):
        inside = [t for t in range(101) if start <= 2 * t + 1 < end] or [min((start + end) // 4, 100)]
        np.testing.assert_allclose(pooled[:, row], frames[:, inside].mean(axis=1), atol=1e-5)


@pytest.mark.parametrize("seconds", ["0.005", "0.035", "0.0625", "0.1", "0.505", "9"])
def test_bins_share_out_every_frame(model, frames, seconds):
    bins = np.array([Fraction(2 * t + 1, 400) // Fraction(seconds) for t in range(101)])
    means = np.stack([frames[:, bins == i].mean(axis=1) for i in range(bins[-1] + 1)], axis=1)
    np.testing.assert_allclose(model.embed(IDS, "all", bins=float(seconds), **CUT), means, atol=1e-5)


def test_mean_and_shapes(model, frames):
    np.testing.assert_allclose(model.embed(IDS, pool="mean", **CUT), frames[-1].mean(axis=0), atol=1e-5)
    assert model.embed(IDS, [1], pool="mean").shape == (1, 160)
    assert model.embed(IDS, np.int64(1)).shape == (101, 160)
    assert model.embed(IDS, [2, -1], bins=1).shape == (2, 1, 160)


def test_intervals_past_the_end(model, frames):
    with pytest.warns(UserWarning, match=r"intervals\[0\].*cut at the end of tokens at 0.505 s"):
        pooled = model.embed(IDS, intervals=[(0.4, 2)], **CUT)
    np.testing.assert_allclose(pooled[0], frames[-1, 80:].mean(axis=0), atol=1e-5)
    with pytest.raises(InputError, match=r"intervals\[1\].*lies after the end.*milliseconds"):
        model.embed(IDS, intervals=[(0, 0.1), (100, 200)])


@pytest.mark.parametrize("to_file", [False, True])
def test_memory_is_far_below_the_size_of_the_frames(model, tmp_path, to_file):
    ids = np.zeros(100_000, np.int32)  # 64 MB of frames
    tracemalloc.start()
    if to_file:
        model.save_embeddings(ids, tmp_path / "e.npz", 0)
    else:
        model.embed(ids, 0, bins=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
