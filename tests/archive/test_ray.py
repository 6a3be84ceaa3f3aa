"""The Ray Data example on a local cluster of two workers, one of which is killed in mid-run."""

import os
import runpy
import select
import shutil
import signal
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

ROOT = Path(__file__).parents[2]


@pytest.fixture
def loopback_only(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system: stay on loopback
    # Even with usage stats off, Ray asks cloud metadata servers where it runs, unless it finds this file.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as proxy:  # any other request ends here, and fails the test
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        assert not select.select([proxy], [], [], 0)[0]


@pytest.fixture
def example(loopback_only):  # Ray reads some settings when it is imported
    pytest.importorskip("ray")
    return SimpleNamespace(
        **runpy.run_path(str(ROOT / "examples" / "ray_archive.py"), run_name="__example__")
    )


@pytest.fixture
def ray(loopback_only, monkeypatch, tmp_path):
    """The example starts the cluster. It may do so only if its own precautions are in place."""
    ray = pytest.importorskip("ray")
    init = ray.init
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("HF_HUB_CACHE", HF_HUB_CACHE)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def checked_init(address, **options):
        assert Path.home() != tmp_path and (Path.home() / "ray_bootstrap_config.yaml").read_text()
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert not os.environ["XDG_CACHE_HOME"].startswith(str(Path.home()))
        small = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 100 << 20}
        return init(address, **options, **small, _node_ip_address="127.0.0.1", _temp_dir=folder)

    monkeypatch.setattr(ray, "init", checked_init)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # short, for socket paths
        yield ray
        ray.shutdown()


@pytest.fixture(scope="module")
def expected(whisper_tiny):
    return {p.stem: whisper_tiny.transcribe(p).render() for p in (ROOT / "tests" / "clips").glob("*.ogg")}


def workers(ray):
    actors = ray._private.state.actors().values()
    return [a for a in actors if "Worker" in a["ActorClassName"] and a["State"] == "ALIVE"]


def test_usage_reports_are_turned_off_before_ray_starts(example, monkeypatch):
    seen = []
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED")  # safe: Ray is not started
    monkeypatch.setattr(
        example.ray, "init", lambda *_, **__: nullcontext(seen.append(os.environ["RAY_USAGE_STATS_ENABLED"]))
    )
    with example.cluster():
        assert seen == ["0"]


def test_ray_accepts_the_plan_for_gpus(example, ray, monkeypatch):
    """Ray's own checks run on a stand-in for the data, so no cluster starts."""
    dataset = Mock(map_batches_internal=lambda _, **options: options)
    dataset.map_batches = partial(example.ray.data.Dataset.map_batches, dataset)
    monkeypatch.setattr(example.ray.data, "from_items", lambda *_, **__: dataset)
    args = SimpleNamespace(model="tiny", backend="cuda", format="txt", workers=2, files_per_batch=32)
    plan = example.transcribed(list("abcde"), args)
    assert (plan["num_gpus"], plan["batch_size"]) == (1, 3)


def test_a_killed_worker_loses_nothing(expected, example, ray, whisper_tiny, tmp_path, capsys):
    archive, out = tmp_path / "archive", tmp_path / "out"
    shutil.copytree(ROOT / "tests" / "clips", archive)
    (archive / "broken.mp3").write_text("not audio")
    flags = ["--model", str(whisper_tiny.folder), "--backend", "cpu", "--workers", "2"]
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(example.main, [str(archive), "-o", str(out), "--files-per-batch", "1", *flags])
        while not (any(out.glob("*.txt")) and len(alive := workers(ray)) == 2):
            assert not run.done(), run.result()
            time.sleep(0.02)
        os.kill(alive[0]["Pid"], signal.SIGKILL)
        written = len(list(out.glob("*.txt")))
        assert run.result(timeout=300) == 1
    assert written < len(expected)
    assert {path.stem: path.read_text() for path in out.glob("*.txt")} == expected
    assert "broken.mp3: not an audio" in capsys.readouterr().err
