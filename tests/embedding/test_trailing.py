"""Trailing windows over audio, and windows that share an encoder pass."""

from functools import partial

import numpy as np
import pytest

import refimpl
from refimpl import InputError
from refimpl.audio import read
from refimpl.cli import main
from refimpl.reference import whisper

close = partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-4)
QUIET = np.random.default_rng(0).standard_normal(16000 * 3, np.float32) * 1e-5  # far below a loud mel's floor


@pytest.fixture(scope="module", params=["whisper", "voxtral"])
def model(golden, request):
    return refimpl.load(golden / request.param / "checkpoint", "cpu")


@pytest.fixture
def passes(model, monkeypatch):
    """The size of each encoder pass, when it may take three windows."""
    sizes, states = [], whisper.encoder_states
    monkeypatch.setattr(model.ops, "encoder_batch_size", 3)
    monkeypatch.setattr(whisper, "encoder_states", lambda *a: sizes.append(len(a[2])) or states(*a))
    return sizes


@pytest.mark.parametrize("window", [1.6, 30])
def test_each_hop_is_the_end_of_a_clip_of_its_own(model, passes, window):
    audio, length = QUIET[:41_000] * np.geomspace(1, 1e4, 41_000, dtype=np.float32), round(16000 * window)
    states = model.embed(audio, window=window, hop=0.8)
    assert passes == [3, 1] and len(states) == len(model.embed(audio))
    padded, each = np.pad(audio, length), {"Whisper": 40, "Voxtral": 10}[model.family]
    clips = model.embed([padded[end : end + length] for end in range(12_800, 53_800, 12_800)])
    close(states, np.concatenate([clip[-each:] for clip in clips])[: len(states)])


@pytest.mark.parametrize("hop", [0.8, 0.75])  # the second is a whole number of frames for neither model
def test_a_bin_hears_nothing_after_it(model, passes, hop):
    cut, louder = {"window": 2, "hop": hop, "bins": hop}, QUIET[:36_000].copy()
    louder[round(16000 * hop) :] *= 1e4  # from the very next sample, and in the same batch
    quiet, loud = model.embed(QUIET[:36_000], **cut), model.embed(louder, **cut)
    assert np.array_equal(quiet[0], loud[0]) and not np.allclose(quiet[1], loud[1], atol=1e-2)


def test_a_sound_gives_the_same_states_at_any_time_even_the_first(model, passes):
    sound, silence = QUIET[:12_800] * 1e4, np.zeros(12_800, np.float32)
    states = model.embed(np.concatenate([sound, silence, sound]), window=1.6, hop=0.8)
    first, between, again = np.split(states, 3)
    close(first, again)
    assert not np.allclose(first, between, atol=1e-2)


@pytest.mark.parametrize("options", [{}, {"bins": 0.3, "overlap": 4}, {"window": 4, "pool": "mean"}])
def test_clips_share_passes_and_equal_their_own(model, passes, options):
    clips = [QUIET[:9000], np.tile(QUIET, 11) * 1e4, QUIET[:20_000] * 100]
    clips[1] = clips[1] if "window" not in options else clips[1][:40_000]  # two windows, either way
    together = model.embed(clips, **options)
    assert passes == [3, 1]
    for clip, states in zip(clips, together, strict=True):
        close(states, model.embed(clip, **options))


def test_the_command_takes_seconds_and_stores_them(model, golden, tmp_path):
    clip, output = golden.parent / "examples" / "sample.flac", tmp_path / "e.npz"
    flags = ["--window", "8", "--hop", "5.5", "--bins", "5.5", "--backend", "cpu"]
    assert main(["embed", str(clip), "-m", str(model.folder), *flags, "-o", str(output)]) == 0
    stored = refimpl.load_embeddings(output)
    assert (stored.metadata["window"], stored.metadata["hop"]) == (8, 5.5)
    close(stored.states[0], model.embed(read(clip), window=8, hop=5.5, bins=5.5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 1000}, "window, in seconds, must be .* to 30"),
        ({"window": 4, "hop": 5}, "hop, in seconds, must be .* to 4"),
        ({"hop": 0}, "hop, in seconds"),
        ({"hop": 2, "overlap": 1}, "either overlap"),
    ],
)
def test_bad_windows(model, options, message):
    with pytest.raises(InputError, match=message):
        model.embed(QUIET, **options)
