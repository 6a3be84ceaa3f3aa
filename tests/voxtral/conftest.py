import importlib.util
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import refimpl
from refimpl.reference import voxtral


@pytest.fixture(scope="session")
def folder(golden):
    return golden / "voxtral" / "checkpoint"


@pytest.fixture(scope="session")
def inputs(golden):
    spec = importlib.util.spec_from_file_location("voxtral_inputs", golden / "voxtral" / "inputs.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def expected(golden):
    return load_file(golden / "voxtral" / "tensors.safetensors")


@pytest.fixture
def model(folder):
    return refimpl.load(folder, "cpu")


@pytest.fixture
def edited(folder, tmp_path):
    """A copy of the tiny checkpoint with changes to config.json. A value of ... removes its key."""

    def make(text=(), audio=(), **top):
        copy = shutil.copytree(folder, tmp_path / "edited", dirs_exist_ok=True)
        config = json.loads((copy / "config.json").read_text())
        for part, changes in ((config["text_config"], text), (config["audio_config"], audio), (config, top)):
            part.update(changes)
            for key in [key for key, value in part.items() if value is ...]:
                del part[key]
        (copy / "config.json").write_text(json.dumps(config))
        return copy

    return make


@pytest.fixture
def script(monkeypatch):
    """Makes a model say `tokens`, or `tokens(prompt length)`: random weights seldom stop or spell."""

    def install(model, tokens):
        def sample(logits, rows, rules):
            said = [
                tokens(int(pos - made + 1)) if callable(tokens) else tokens
                for pos, made in zip(rows.pos, rows.num_generated)
            ]
            return np.array([row[min(made, len(row) - 1)] for row, made in zip(said, rows.num_generated)])

        monkeypatch.setattr(model.ops, "sample", sample)

    return install


@pytest.fixture
def encoded(monkeypatch):
    """Gains an entry for each chunk that goes through the encoder."""
    seen, encode = [], voxtral.encode
    monkeypatch.setattr(voxtral, "encode", lambda ops, w, mel: seen.extend(mel) or encode(ops, w, mel))
    return seen
