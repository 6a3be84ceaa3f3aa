"""Downloads and the cache, against a small hub on the loopback interface."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import refimpl
from refimpl import CheckpointError
from refimpl.checkpoints.hub import fetch

COMMIT, REPO, IDS = "c0ffee" * 6 + "0123", "someone/model", [1, 50, 60]
INDEX = "model.safetensors.index.json"


class Handler(BaseHTTPRequestHandler):
    """Like a mirror, it gives a bare 404 for a missing file."""

    def do_GET(self):
        hub, parts = self.server.hub, self.path.partition("?")[0].strip("/").split("/")
        is_listing = parts[0] == "api"
        folder = hub.repos.get("/".join(parts[2:4] if is_listing else parts[:2]))
        hub.requests.append(self.path)
        if hub.refusal or not folder:
            return self.answer(*(hub.refusal or (404, "RepoNotFound")))
        if is_listing:
            files = [{"rfilename": path.name} for path in folder.iterdir()]
            return self.answer(200, body=json.dumps({"id": REPO, "sha": COMMIT, "siblings": files}).encode())
        if not (folder / parts[-1]).exists():
            return self.answer(404)
        hub.fetched += [parts[-1]] * (self.command == "GET")
        return self.answer(200, body=(folder / parts[-1]).read_bytes())

    do_HEAD = do_GET

    def answer(self, status, code="", body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Error-Code", code)
        if status == 200:
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.end_headers()
        if self.command == "GET" and self.server.hub.stall and self.path.endswith(".safetensors"):
            self.wfile.write(body[:1000])
            self.server.hub.stalled.set()
            self.server.hub.release.wait(60)
        elif self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = hub = SimpleNamespace(
        repos={REPO: folder}, requests=[], fetched=[], refusal=None, stall=False
    )
    hub.url, hub.cache = f"http://127.0.0.1:{server.server_port}", str(tmp_path / "cache")
    hub.stalled, hub.release = threading.Event(), threading.Event()
    hub.load = lambda name=REPO: refimpl.load(name, "numpy", cache_dir=hub.cache)
    download, api = huggingface_hub.hf_hub_download, huggingface_hub.HfApi(hub.url, token=False)
    monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *a, **k: download(*a, endpoint=hub.url, token=False, **k)
    )
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield hub
    hub.release.set()
    server.shutdown()
    server.server_close()


def add_shard(folder, factor):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: x * factor for name, x in tensors.items()}, folder / "model-1.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "model-1.safetensors")}))


def test_only_needed_files_are_fetched_and_only_once(hub, folder, model, encoded):
    add_shard(folder, 1)
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    assert np.array_equal(hub.load().logits(IDS, encoded), model.logits(IDS, encoded))
    assert hub.fetched == ["config.json", "generation_config.json", INDEX, "model-1.safetensors"]
    hub.requests.clear()
    assert hub.load().folder.name == COMMIT and not hub.requests


def test_weights_wait_for_the_config_to_pass(hub, configure):
    configure(model_type="bert")
    with pytest.raises(CheckpointError, match="bert"):
        hub.load()
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize("cached", [[], ["config.json", INDEX, "model-1.safetensors"]])
def test_a_single_file_wins_over_a_stale_index(hub, folder, model, encoded, cached):
    add_shard(folder, 2)
    for name in cached:
        fetch(REPO, name, hub.cache)
    hub.fetched.clear()
    assert np.array_equal(hub.load().logits(IDS, encoded), model.logits(IDS, encoded))
    assert "model-1.safetensors" not in hub.fetched


def test_a_snapshot_that_another_library_left_incomplete(hub, golden):
    hub.repos[REPO] = golden / "voxtral" / "checkpoint"
    for path in hub.repos[REPO].iterdir():
        if path.name != "tekken.json":
            fetch(REPO, path.name, hub.cache)
    hub.refusal = 403, ""
    with pytest.warns(UserWarning, match="may lack files"):
        assert hub.load().logits(IDS).shape == (3, 512)
    hub.refusal, hub.fetched = None, []
    assert hub.load().chat("Hello", max_new_tokens=1).finish_reason == "length"
    assert hub.fetched == ["tekken.json"]


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        ((403, "GatedRepo"), "gated"),
        ((404, "RepoNotFound"), "no such public model"),
        ((403, ""), "download failed"),
    ],
)
def test_the_hubs_refusals_get_one_line(hub, refusal, cause):
    hub.refusal = refusal
    with pytest.raises(CheckpointError, match=f"^{REPO}.*{cause}[^\n]*$"):
        hub.load()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.bin", "CTranslate2.*converted from"),
        ("ggml-base.en.bin", "ggml.*converted from"),
        ("model-q4.gguf", "ggml"),
        ("large-v3.pt", "openai-whisper.*give a size"),
        ("pytorch_model.bin", r"pickled checkpoint \(.bin\).*as safetensors"),
        ("weights.npz", "MLX"),
    ],
)
def test_other_formats_are_named(hub, folder, name, cause):
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").rename(folder / name)
    for given in (folder, str(folder / name), REPO):
        with pytest.raises(CheckpointError, match=cause):
            hub.load(given)
    assert not hub.fetched


@pytest.mark.parametrize("name", ["distil-large-v3", "distil-large-v3.5"])
def test_short_names(hub, folder, name):
    hub.repos = {f"distil-whisper/{name}": folder}
    assert hub.load(name).family == "Whisper"


@pytest.mark.parametrize("name", ["enormous", "./missing/folder", "a/b/c", "not a/name!"])
def test_an_unknown_name_is_refused_without_the_network(hub, name):
    with pytest.raises(CheckpointError, match="no such folder"):
        hub.load(name)
    assert not hub.requests


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_a_download_shows_bytes_and_stops_on_one_interrupt(hub):
    hub.stall = True
    env = os.environ | {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_CACHE": hub.cache,
        "HF_HUB_DISABLE_PROGRESS_BARS": "0",
    }
    env |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "TQDM_POSITION": "-1"}  # a bar, even into a pipe
    code = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "from refimpl.cli import main; sys.exit(main(sys.argv[1:]))"
    command = [sys.executable, "-c", code, "bench", "--model", REPO, "--backend", "cpu"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        assert hub.stalled.wait(30)
        shown = ""
        while "model.safetensors" not in shown or "B/s" not in shown.partition("model.safetensors")[2]:
            shown += process.stderr.read(1) or pytest.fail(shown)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130 and "Traceback" not in process.stderr.read()
    hub.stall = False
    assert hub.load().family == "Whisper"


@pytest.mark.parametrize("leftover", [False, True])
def test_an_adapter_repo_is_merged_into_the_base_that_it_names(hub, folder, golden, tmp_path, leftover):
    repo = hub.repos["someone/adapter"] = shutil.copytree(
        golden / "checkpoints" / "head", tmp_path / "adapter"
    )
    if leftover:  # weights into which the adapter was merged already
        shutil.copy(folder / "config.json", repo)
        tensors = load_file(folder / "model.safetensors")
        save_file({name: 2 * x for name, x in tensors.items()}, repo / "model.safetensors")
    audio = load_file(golden / "whisper" / "random.safetensors")["audio"]
    expected = load_file(golden / "checkpoints" / "logits.safetensors")["head"]
    for _ in range(2):
        hub.requests.clear()
        got = hub.load("someone/adapter").logits([*IDS, 399], audio)
        assert np.linalg.norm(got - expected) < 1e-4 * np.linalg.norm(expected)
    assert not hub.requests
