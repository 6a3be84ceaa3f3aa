"""`refimpl serve` against the same work done by direct calls, and under a long mixed load.

    python benchmarks/server.py concurrent SPEECH [--model base] [--clients 8] [--requests 32]
    python benchmarks/server.py lone SPEECH [--model base] [--requests 20]
    python benchmarks/server.py mixed SPEECH --model tiny --requests 2000     # Linux only

SPEECH is a folder of FLAC utterances. The server is a process of its own on loopback. Its clients are
threads on `http.client`, which takes little of the cores that they share with it.
"""

import argparse
import io
import json
import os
import random
import re
import statistics
import subprocess
import sys
import threading
import time
import wave
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

import refimpl
from refimpl.audio import read

PATH, HEADERS = "/v1/audio/transcriptions", {"Content-Type": "multipart/form-data; boundary=refimpl-edge"}


@contextmanager
def served(args):
    command = [sys.executable, "-m", "refimpl", "serve", "--model", args.model, "--backend", args.backend]
    env = os.environ | {"REFIMPL_API_KEY": ""}
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            while not (found := re.search(r":(\d+)/v1$", line := process.stderr.readline())):
                print(line or sys.exit("the server did not start"), end="", file=sys.stderr)
            process.port, process.log = int(found[1]), []
            threading.Thread(target=lambda: process.log.extend(process.stderr), daemon=True).start()
            yield process
        finally:
            process.terminate()


def wav(samples):
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((1, 2, 16000, 0, "NONE", ""))
        out.writeframes((np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def multipart(file, **fields):
    parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in fields.items()]
    parts += [b'name="model"\r\n\r\nwhisper-1', b'name="file"; filename="a"\r\n\r\n' + file]
    start = b"--refimpl-edge\r\nContent-Disposition: form-data; "
    return b"".join(start + part + b"\r\n" for part in parts) + b"--refimpl-edge--\r\n"


def post(server, body, path=PATH):
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST" if body else "GET", path, body, HEADERS)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()


def text_from(server, body):
    return json.loads(post(server, body)[1])["text"]


def utterances(folder, shortest, longest):
    return [path for path in sorted(folder.glob("*.flac")) if shortest <= len(read(path)) / 16000 <= longest]


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def concurrent(args, model, server):
    """Each client sends its next clip when it has the answer to the last."""
    paths = utterances(args.speech, 5, 15)
    paths = [paths[i % len(paths)] for i in range(args.requests or 32)]
    bodies = [multipart(path.read_bytes()) for path in paths]

    def direct(count):
        return [result.text.strip() for result in model.transcribe_many(paths[:count], progress=False)]

    def by_http(count):
        with ThreadPoolExecutor(args.clients) as clients:
            return list(clients.map(lambda body: text_from(server, body), bodies[:count]))

    warm = len(paths) if model.ops.on_gpu else 2  # a GPU captures a graph for each size of batch
    direct(warm), by_http(warm)
    (alone, expected), (shared, texts) = timed(direct, len(paths)), timed(by_http, len(paths))
    return {
        "clips": len(paths),
        "transcribe_many_s": round(alone, 2),
        "server_s": round(shared, 2),
        "percent_of_its_speed": round(100 * alone / shared, 1),
        "same_text": sum(a == b for a, b in zip(expected, texts)),
    }


def lone(args, model, server):
    """A 10 s WAV, by turns. With 10 s of silence the model has little to do, so the figure is steadier."""
    speech, result = read(utterances(args.speech, 10, 30)[0])[:160000], {}
    for name, data in (("speech", wav(speech)), ("silence", wav(0 * speech))):
        pairs, body = [], multipart(data)
        for _ in range(2 + (args.requests or 20)):
            direct, expected = timed(model.transcribe, io.BytesIO(data))
            time.sleep(0.05)  # for the other process's threads to stop spinning
            by_http, text = timed(text_from, server, body)
            time.sleep(0.05)
            assert text == expected.text.strip()
            pairs.append((direct, by_http - direct))
        call, extra = (round(1000 * statistics.median(times[2:]), 1) for times in zip(*pairs))
        result[name] = {"call_ms": call, "server_adds_ms": extra}
    return result


def mixed(args, model, server):
    """Speech must get the text of a direct call on that clip. Silence is cheap, and is told by its length."""
    clips = [path.read_bytes() for path in utterances(args.speech, 0, 8)]
    texts = [model.transcribe(clip).text.strip() for clip in clips]

    def speech(rng):
        i, kind = rng.randrange(len(clips)), rng.choice(["json", "text", "verbose_json", "stream"])
        fields = {"stream": "true"} if kind == "stream" else {"response_format": kind}
        answer = post(server, multipart(clips[i], **fields))[1]
        answer = answer.split("data: ")[-2] if kind == "stream" else answer
        return (answer.strip() if kind == "text" else json.loads(answer)["text"]) == texts[i]

    def silence(rng):
        count = rng.randrange(1600, 32000)
        answer = json.loads(post(server, multipart(wav(np.zeros(count)), response_format="verbose_json"))[1])
        return (answer["text"], answer["duration"]) == ("", count / 16000)

    def bad(rng):
        junk = [b"", rng.choice(clips)[:30], b"not audio " * rng.choice([100, 200_000]), wav(np.zeros(99))]
        bodies = [*map(multipart, junk), multipart(clips[0], language="elvish"), b"no form"]
        status, answer = post(server, rng.choice(bodies))
        return status == 400 and "message" in json.loads(answer)["error"]

    def dropped(rng):
        """During an upload that is large enough to go to disk, or while the work is running."""
        uploading = rng.random() < 0.5
        body = multipart(bytes(3 << 20) if uploading else rng.choice(clips) * 20, stream=rng.random() < 0.5)
        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            sent = body[: rng.randrange(len(body))] if uploading else body
            connection.request("POST", PATH, sent, HEADERS | {"Content-Length": str(len(body))})
            time.sleep(rng.uniform(0, 0.3))
        return True

    def one(seed):
        rng = random.Random(seed)
        [kind] = rng.choices([speech, silence, bad, dropped], [30, 30, 25, 15])
        return f"{kind.__name__} {'right' if kind(rng) else 'WRONG'}"

    counts, total = Counter(), args.requests or 2000
    with ThreadPoolExecutor(args.clients) as clients:
        for start in range(0, total, step := max(total // 10, 1)):
            counts.update(clients.map(one, range(start, min(start + step, total))))
            while json.loads(post(server, None, "/health")[1])["requests"]:
                time.sleep(0.1)
            time.sleep(0.5)
            status = Path(f"/proc/{server.pid}/status").read_text()
            kilobytes, threads = (
                int(re.search(rf"{name}:\s*(\d+)", status)[1]) for name in ("VmRSS", "Threads")
            )
            files = len(os.listdir(f"/proc/{server.pid}/fd"))
            print(
                f"{counts.total()} requests: {kilobytes // 1000} MB, {files} files, {threads} threads",
                flush=True,
            )
    return {"clips": len(clips), **dict(sorted(counts.items())), "log": server.log[:5]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["concurrent", "lone", "mixed"])
    parser.add_argument("speech", type=Path)
    parser.add_argument("--model", default="base")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--requests", type=int)
    args = parser.parse_args()
    with served(args) as server:
        print(json.dumps(globals()[args.measure](args, refimpl.load(args.model, args.backend), server)))
