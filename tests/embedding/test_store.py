import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import refimpl
from refimpl import InputError
from refimpl.embedding import pooling

IDS = np.arange(50)
SUFFIXES = pytest.mark.parametrize("suffix", ["npz", "safetensors"])
WORDS = [(0.1, 0.25, "café"), (0, 0.1, "ʃ")]


@pytest.fixture(scope="module")
def model(golden):
    return refimpl.load(golden / "auristream" / "checkpoint", "cpu")


@SUFFIXES
def test_version_1_still_opens(model, suffix):
    """Written by `model.save_embeddings(IDS, path, [0, 2], intervals=WORDS)`."""
    stored = refimpl.load_embeddings(Path(__file__).parent / f"version1.{suffix}")
    assert (stored.start.tolist(), stored.end.tolist(), stored.frames.tolist()) == (
        [0.1, 0],
        [0.25, 0.1],
        [30, 20],
    )
    assert (stored.layers.tolist(), stored.labels) == ([0, 2], ["café", "ʃ"])
    assert [stored.metadata[key] for key in ("version", "family", "rate")] == [1, "AuriStream", 200]
    np.testing.assert_allclose(stored.states, model.embed(IDS, [0, 2], intervals=WORDS), atol=1e-5)


@SUFFIXES
@pytest.mark.parametrize("options", [{}, {"bins": 0.03}, {"intervals": WORDS}, {"pool": "mean"}])
def test_a_file_holds_what_embed_gives(model, tmp_path, suffix, options):
    model.save_embeddings(IDS, path := tmp_path / f"e.{suffix}", [2, 0], window=16, **options)
    stored = refimpl.load_embeddings(path)
    assert np.array_equal(stored.states, model.embed(IDS, [2, 0], window=16, **options).reshape(2, -1, 160))
    assert (stored.frames.sum(), stored.start.min(), stored.end.max()) == (50, 0, 0.25)
    alone = dict(np.load(path)) if suffix == "npz" else load_file(path)
    assert np.array_equal(alone["states"], stored.states)
    assert list(tmp_path.iterdir()) == [path]


def test_float64_and_the_name_of_a_hub_model(golden, tmp_path):
    folder = tmp_path / "models--lab--tiny" / "snapshots" / "abc123"
    folder.parent.mkdir(parents=True)
    folder.symlink_to(golden / "auristream" / "checkpoint")
    refimpl.load(folder, "numpy", "float64").save_embeddings(IDS, tmp_path / "e.safetensors")
    stored = refimpl.load_embeddings(tmp_path / "e.safetensors")
    assert (stored.states.dtype, stored.metadata["model"]) == (np.float64, "lab/tiny@abc123")


def test_an_interrupted_run_keeps_the_earlier_file(model, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model.save_embeddings(IDS, path := tmp_path / "e.npz")
    before = path.read_bytes()
    monkeypatch.setattr(pooling, "read_back", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.save_embeddings(IDS[:9], path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_other_files_are_refused(tmp_path):
    np.savez(tmp_path / "newer.npz", metadata=json.dumps({"format": "refimpl-embeddings", "version": 2}))
    np.savez(tmp_path / "other.npz", x=IDS)
    np.savez(tmp_path / "pickle.npz", metadata=np.array([{}]))
    (tmp_path / "cut.safetensors").write_bytes(b"\0" * 5)
    cases = {"newer.npz": "version 2", "gone.npz": "No such file", "e.txt": "must end in"}
    for name, message in (
        cases | dict.fromkeys(["other.npz", "pickle.npz", "cut.safetensors"], "damaged")
    ).items():
        with pytest.raises(InputError, match=message):
            refimpl.load_embeddings(tmp_path / name)


def test_nested_metadata_is_refused(tmp_path):
    np.savez(tmp_path / "e.npz", metadata="[" * 100_000)
    save_file({"x": IDS}, tmp_path / "e.safetensors", {"metadata": "[" * 100_000})
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="damaged"):
            refimpl.load_embeddings(path)


def test_a_small_file_that_expands_is_refused_unread(tmp_path):
    np.savez_compressed(tmp_path / "e.npz", states=np.zeros(200_000_000, np.uint8))
    tracemalloc.start()
    with pytest.raises(InputError, match="would unpack to 200 MB"):
        refimpl.load_embeddings(tmp_path / "e.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_is_refused_or_right(tmp_path, save):
    with np.load(Path(__file__).parent / "version1.npz") as file:
        arrays = dict(file) | {"states": file["states"][:, :, :2]}
    save(path := tmp_path / "e.npz", **arrays)
    whole, refused = path.read_bytes(), 0
    assert np.array_equal(refimpl.load_embeddings(path).states, arrays["states"])
    for at in range(0, len(whole), 7):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :])
        try:
            assert np.array_equal(refimpl.load_embeddings(path).states, arrays["states"])
        except InputError:
            refused += 1
    assert refused > len(whole) / 14
