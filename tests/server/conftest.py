"""Real server processes on loopback."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from json import loads

import ml_dtypes  # noqa: F401  (safetensors needs it for bfloat16)
import openai
import pytest
from safetensors.numpy import load_file, save_file


class Server:
    def __init__(self, process, log, key):
        self.process, self.log = process, log
        self.wait_until(lambda: "serving" in log.read_text() or process.poll() is not None, 120)
        found = re.search(r"http://127\.0\.0\.1:(\d+)/v1", log.read_text())
        assert found, log.read_text()
        self.port, self.headers = int(found[1]), {"Authorization": f"Bearer {key}"}
        self.client = openai.OpenAI(base_url=found[0], api_key=key, max_retries=0)

    def begin(self, path, body=None, **headers):
        """A request whose answer has not been read."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("GET" if body is None else "POST", path, body, self.headers | headers)
        return connection

    def ask(self, path, body=None, **headers):
        connection = self.begin(path, body, **headers)
        answer = connection.getresponse()
        result = answer.status, loads(answer.read())
        connection.close()
        return result

    def wait_for_requests(self, count):
        self.wait_until(lambda: self.ask("/health")[1]["requests"] == count, 20)

    def wait_until(self, holds, seconds):
        deadline = time.monotonic() + seconds
        while not holds():
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    @contextmanager
    def start(model, *flags, key=""):
        log = tmp_path_factory.mktemp("server") / "log"
        command = [sys.executable, "-m", "refimpl", "serve", "-m", model, "--backend", "cpu", "--port", "0"]
        env = os.environ | {"REFIMPL_API_KEY": key}
        with (
            log.open("w") as file,
            subprocess.Popen([*command, *flags], stdout=file, stderr=file, env=env) as process,
        ):
            try:
                with (server := Server(process, log, key or "ignored")).client:
                    yield server
            finally:
                process.kill()

    return start


@pytest.fixture(scope="session")
def whisper(serve):
    with serve("tiny", "--max-upload", "8", "--max-duration", "3000") as server:
        yield server


@pytest.fixture(scope="session")
def checkpoint(golden, tmp_path_factory):
    """The tiny random Voxtral, with a logit of zero for its stop token, so that it talks for minutes."""
    folder = shutil.copytree(golden / "voxtral" / "checkpoint", tmp_path_factory.mktemp("a") / "checkpoint")
    tensors = load_file(shard := folder / "model-00002-of-00002.safetensors")
    tensors["language_model.lm_head.weight"][2] = 0
    save_file(tensors, shard)
    return str(folder)


@pytest.fixture(scope="session")
def voxtral(serve, checkpoint):
    with serve(checkpoint, "--max-requests", "2", key="sesame") as server:
        yield server


@pytest.fixture(scope="session")
def clip(golden):
    return lambda name: (golden.parent / "tests" / "clips" / f"{name}.ogg").read_bytes()


@pytest.fixture
def refusal():
    """The status and the error of a call that must fail, in OpenAI's shape."""

    def of(function, *arguments, **options):
        with pytest.raises(openai.APIStatusError) as caught:
            function(*arguments, **options)
        error = caught.value.response.json()["error"]
        assert set(error) == {"message", "type", "param", "code"} and error["type"] == "invalid_request_error"
        return caught.value.status_code, error

    return of
