"""The voice detector against onnxruntime."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from emulator import Emulator
from pages import ROOT
from safetensors.numpy import load_file

from refimpl import CheckpointError
from refimpl.backend import Ops
from refimpl.frameworks import move_weights
from refimpl.reference import vad
from refimpl.registry import open_backend
from refimpl.vad import WINDOW, VoiceDetector, load_detector, read_weights
from refimpl_backends import cuda

RANDOM = ROOT / "golden" / "vad" / "random.onnx"
EXPECTED = load_file(RANDOM.with_name("expected.safetensors"))
SAMPLE = soundfile.read(ROOT / "examples" / "sample.flac", dtype="float32")[0]


def close(probabilities, key):
    assert probabilities.shape == EXPECTED[key].shape and probabilities.dtype == np.float32
    assert np.abs(probabilities - np.exp(EXPECTED[key])).max() < 5e-5


def emulated(monkeypatch, dtype):
    monkeypatch.setattr(cuda, "open_device", lambda index: Emulator())
    monkeypatch.setattr(Ops, "bilstm", lambda *_: pytest.fail("the kernel was not used"))
    return open_backend("cuda", dtype)


@pytest.mark.parametrize("length", [4000, 1800, 1261])
def test_random_weights(variant, length):
    close(VoiceDetector(open_backend(*variant), RANDOM)(EXPECTED["samples"][:, :length]), f"random.{length}")


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "int8"])
@pytest.mark.parametrize("name", ["numpy", "cpu"])
def test_the_models_type_changes_nothing(name, dtype):
    close(VoiceDetector(open_backend(name, dtype), RANDOM)(EXPECTED["samples"]), "random.4000")


@pytest.mark.parametrize("dtype", [None, "int8", "float32"])
def test_random_weights_on_the_emulator(monkeypatch, dtype):
    close(VoiceDetector(emulated(monkeypatch, dtype), RANDOM)(EXPECTED["samples"]), "random.4000")


def test_real_weights(variant):
    detector = load_detector(open_backend(*variant))
    close(detector(np.pad(SAMPLE, (WINDOW - len(SAMPLE), 0))[None]), "real.window")
    close(detector(SAMPLE[:48_000].reshape(2, -1)), "real.short")


def test_real_weights_on_the_emulator(monkeypatch):
    close(load_detector(emulated(monkeypatch, None))(SAMPLE[:48_000].reshape(2, -1)), "real.short")


@pytest.mark.parametrize("name", ["array_api_strict", "jax.numpy", "torch", "mlx.core"])
def test_other_array_modules(name):
    ops = Ops(xp=pytest.importorskip(name))

    def forward(w, samples):
        return vad.classify(ops, w, vad.sincnet(ops, w, samples))

    run = pytest.importorskip("jax").jit(forward) if name == "jax.numpy" else forward
    result = run(move_weights(ops, read_weights(Ops(), RANDOM)), ops.asarray(EXPECTED["samples"][:, :1800]))
    close(np.exp(ops.to_numpy(result)), "random.1800")
    close(VoiceDetector(ops, RANDOM)(EXPECTED["samples"]), "random.4000")


@pytest.mark.parametrize(("length", "frames"), [(0, 1), (990, 1), (1260, 1), (1261, 2), (WINDOW, 589)])
def test_silence_of_any_length(length, frames):
    probabilities = VoiceDetector(open_backend("cpu"), RANDOM)(np.zeros((1, length)))
    assert probabilities.shape == (1, frames, 7) and np.allclose(probabilities.sum(axis=-1), 1)
    assert frames == max(length - vad.FRAME_LENGTH, 0) // vad.FRAME_STEP + 1


@pytest.mark.parametrize("kept", [0, 1000])
def test_a_damaged_file_is_named(tmp_path, kept):
    (path := tmp_path / "model.onnx").write_bytes(RANDOM.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"model\.onnx: .*damaged"):
        VoiceDetector(Ops(), path)


def test_with_no_hub_there_is_one_warning_and_no_detector(tmp_path):
    code = "from refimpl import vad, backend; print(vad.load_detector(backend.Ops()))"
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{refusing.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert result.stdout == "None\n" and result.stderr.count("without the voice detector") == 1
    assert "Retrying" not in result.stderr
