"""Checkpoints as people save them, and as they break."""

import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import refimpl
from refimpl import CheckpointError, InputError
from refimpl.cli import main

IDS = [1, 50, 60]
FC1 = "model.decoder.layers.1.fc1.weight"


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(change(tensors), folder / "model.safetensors")


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: x for name, x in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize(
    "resave",
    [
        shard,
        lambda folder: rewrite(folder, lambda all: {name: x.astype("float32") for name, x in all.items()}),
        lambda folder: rewrite(
            folder, lambda all: {name.removeprefix("model."): x for name, x in all.items()}
        ),
    ],
)
def test_other_layouts_give_the_same_logits(folder, model, encoded, resave):
    resave(folder)
    assert np.array_equal(refimpl.load(folder, "numpy").logits(IDS, encoded), model.logits(IDS, encoded))


def test_bfloat16_files_are_read_exactly(folder, encoded):
    rewrite(folder, lambda all: {name: x.astype(ml_dtypes.bfloat16) for name, x in all.items()})
    narrow = refimpl.load(folder, "numpy").logits(IDS, encoded)
    rewrite(folder, lambda all: {name: x.astype("float32") for name, x in all.items()})
    assert narrow.dtype == np.float32
    assert np.array_equal(narrow, refimpl.load(folder, "numpy").logits(IDS, encoded))


@pytest.mark.parametrize("padding", [0, 1])
def test_only_a_file_in_the_hubs_cache_is_mapped(folder, model, encoded, padding):
    rewrite(folder, lambda all: {name: x.astype("float32") for name, x in all.items()})
    data = (path := folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")  # early files did not align their tensors
    path.write_bytes((end - 8 + padding).to_bytes(8, "little") + data[8:end] + b" " * padding + data[end:])
    snapshot = shutil.copytree(folder, folder.parent / "models--some--name" / "snapshots" / "0123")
    copied, mapped = refimpl.load(folder, "numpy"), refimpl.load(snapshot, "numpy")
    path.write_bytes(b"saved over")
    for loaded, is_mapped in ((copied, False), (mapped, not padding)):
        owner = loaded.weights.decoder.head.weight
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        assert isinstance(owner, np.memmap) == is_mapped
        assert np.array_equal(loaded.logits(IDS, encoded), model.logits(IDS, encoded))


def test_an_untied_head_is_used(folder, configure, model, encoded):
    configure(tie_word_embeddings=False)
    rewrite(folder, lambda all: all | {"proj_out.weight": -all["model.decoder.embed_tokens.weight"]})
    assert np.array_equal(refimpl.load(folder, "numpy").logits(IDS, encoded), -model.logits(IDS, encoded))


def test_int8_halves_the_matrices_and_stays_close(folder, model, encoded):
    quantised = refimpl.load(folder, "numpy", "int8")
    assert quantised.weights.decoder.blocks[0].mlp.up.weight.dtype == np.int8
    assert np.array_equal(quantised.weights.decoder.head.weight, model.weights.decoder.head.weight)
    got, expected = quantised.logits(IDS, encoded), model.logits(IDS, encoded)
    assert 0 < np.linalg.norm(got - expected) < 0.03 * np.linalg.norm(expected)


def truncate(folder):
    os.truncate(path := folder / "model.safetensors", path.stat().st_size - 10)


def lose_a_shard(folder):
    shard(folder)
    (folder / "model-00002-of-00003.safetensors").unlink()


def point_outside(folder):
    shard(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')


def list_no_shards(folder):
    shard(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {}}')


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (truncate, "model.safetensors: truncated"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "truncated"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "pickled"),
        (
            lambda folder: (folder / "model.safetensors").unlink(),
            "model.safetensors: this weights file is missing",
        ),
        (lose_a_shard, "00002-of-00003.safetensors: this weights file is missing"),
        (point_outside, "same folder"),
        (list_no_shards, "weight_map must name files"),
        (lambda folder: (folder / "config.json").unlink(), "config.json: No such file"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json: not valid JSON"),
        (lambda folder: rewrite(folder, lambda all: all | {FC1: all[FC1][1:]}), f"{FC1} has shape"),
        (lambda folder: rewrite(folder, lambda all: all | {FC1: all[FC1].astype("i1")}), f"{FC1} is I8"),
        (
            lambda folder: rewrite(folder, lambda all: {n: x for n, x in all.items() if n != FC1}),
            f"{FC1} is missing",
        ),
    ],
)
def test_a_bad_checkpoint_gets_one_line(folder, spoil, cause, capsys):
    spoil(folder)
    assert main(["bench", "--model", str(folder), "--backend", "cpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model_type": "bert"}, "'bert' is not Whisper"),
        ({"d_model": "wide"}, "d_model must be"),
        ({"activation_function": "gelu_new"}, "gelu_new"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_a_bad_config_is_named(folder, configure, values, cause):
    configure(**values)
    with pytest.raises(CheckpointError, match=cause):
        refimpl.load(folder)


def test_a_cached_model_needs_no_network(whisper_tiny, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "model_info", pytest.fail)
    assert refimpl.load("tiny", "numpy").folder == whisper_tiny.folder


def test_arrays_and_a_folder_import_neither_av_nor_the_hub(folder):
    code = "import sys, numpy, refimpl; refimpl.load(sys.argv[1], 'cpu').logits([1], numpy.zeros(9))"
    code += "; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, folder], text=True).split()
    assert "refimpl.reference.ops" in modules
    assert not {"av", "huggingface_hub", "torch", "cupy"} & set(modules)


@pytest.mark.parametrize(
    "choice", [{"backend": "tpu"}, {"backend": "cuda:x"}, {"backend": "cpu:1"}, {"dtype": "int4"}]
)
def test_unknown_backends_and_dtypes(folder, choice):
    with pytest.raises(InputError):
        refimpl.load(folder, **choice)


def test_a_tokenizer_with_no_control_tokens_is_named(folder):
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(CheckpointError, match="places its control"):
        refimpl.load(folder, "numpy").transcribe(np.zeros(16000))
