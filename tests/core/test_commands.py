"""`doctor`, `bench`, and what happens where a GPU cannot be used."""

import ctypes
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from emulator import Emulator

from refimpl import BackendError
from refimpl.cli import COMMANDS, main
from refimpl.families import load_random, published_sizes
from refimpl.registry import backend_names, open_backend
from refimpl_backends import cuda


def test_all_four_backends_are_registered():
    assert {"numpy", "cpu", "cupy", "cuda"} <= set(backend_names())


def test_doctor_passes_a_sound_backend_and_fails_a_broken_one(capsys, monkeypatch):
    assert main(["doctor", "--backend", "cpu"]) == 0
    assert "backend: cpu" in capsys.readouterr().out
    monkeypatch.setattr(type(open_backend("cpu")), "rms_norm", lambda self, x, w: x)
    assert main(["doctor", "--backend", "cpu"]) == 1
    assert re.search("FAIL .* rms_norm", capsys.readouterr().out)


def test_bench_prints_json(capsys):
    assert main(["bench", "--random", "tiny", "--tokens", "3", "--repeats", "1", "--backend", "cpu"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["times_real_time"] == pytest.approx(30 / report["seconds"], rel=0.01)
    assert (report["backend"], report["tokens"]) == ("cpu", 3)


@pytest.mark.parametrize("family", ["voxtral", "auristream"])
def test_bench_takes_a_checkpoint(golden, family, capsys):
    assert (
        main(["bench", "--model", str(golden / family / "checkpoint"), "--tokens", "3", "--repeats", "1"])
        == 0
    )
    assert json.loads(capsys.readouterr().out)["first_token_ms"] > 0


def test_bench_refuses_more_tokens_than_the_context_holds(capsys):
    assert main(["bench", "--random", "tiny", "--tokens", "500"]) == 1
    assert "context" in capsys.readouterr().err


def test_bench_lists_every_published_size(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--help"])
    text = "".join(capsys.readouterr().out.split())
    assert all(size in text for size in published_sizes())


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_shows_examples_without_importing_numpy(command):
    line = [sys.executable, "-X", "importtime", "-m", "refimpl", *command.split(), "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "examples:" in result.stdout and "numpy" not in result.stderr


def driver(status=0, cards=1, version=13000):
    def reporting(value):
        return lambda place: ctypes.memmove(place, ctypes.byref(ctypes.c_int(value)), 4) and 0

    return lambda: SimpleNamespace(
        cuInit=lambda _: status,
        cuDevicePrimaryCtxRetain=lambda *_: 0,
        cuDeviceGetCount=reporting(cards),
        cuDriverGetVersion=reporting(version),
    )


@pytest.mark.filterwarnings("error")
def test_without_a_driver_auto_is_silent_and_cuda_says_what_to_install(monkeypatch):
    monkeypatch.setattr(cuda, "driver", lambda: ctypes.CDLL("no-such-library"))
    assert open_backend("auto").name == "cpu"
    with pytest.raises(BackendError, match="cuda13"):
        open_backend("cuda")


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"version": 12040}, r"uninstall.*nvidia-cublas.*\[cuda12\]"),
        ({}, r"\[cuda13\]"),
        ({"version": 11080}, "too old"),
        ({"status": 803}, "803"),
    ],
)
def test_auto_says_so_when_a_gpu_is_present_but_unusable(monkeypatch, state, cause):
    monkeypatch.setattr(cuda, "driver", driver(**state))
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.warns(UserWarning, match=f"GPU is present.*{cause}"):
        assert open_backend("auto").name == "cpu"


def test_a_card_is_picked_by_number(monkeypatch):
    picked = []
    monkeypatch.setattr(cuda, "driver", driver(cards=2))
    monkeypatch.setattr(Emulator, "cuda_versions", lambda self: {}, raising=False)
    monkeypatch.setattr(cuda, "CudaDevice", lambda index: picked.append(index) or Emulator())
    assert open_backend("cuda:1").name == "cuda" and picked == [1]
    with pytest.raises(BackendError, match="no card 2"):
        open_backend("cuda:2")


def test_a_t4_computes_in_float16(monkeypatch):
    monkeypatch.setattr(Emulator, "arch", 75)
    monkeypatch.setattr(cuda, "open_device", lambda index: Emulator())
    assert open_backend("cuda", half="bfloat16").dtype == "float16"
    with pytest.raises(BackendError, match="no bfloat16"):
        open_backend("cuda", "bfloat16")


def test_running_out_of_gpu_memory_gives_the_size_and_what_to_try(monkeypatch):
    monkeypatch.setattr(cuda, "open_device", lambda index: Emulator())
    with pytest.raises(BackendError, match=r"need 9\.4 GB .* 4\.3 GB are free; try dtype int8"):
        load_random("voxtral-mini", "cuda")
    with pytest.raises(BackendError, match=r"allocating 5 bytes.*int8"), open_backend("cuda").active():
        raise MemoryError("Out of memory allocating 5 bytes.")
