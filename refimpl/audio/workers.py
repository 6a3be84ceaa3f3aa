"""Decodes files in other processes. Each of them runs `serve`.

PyAV takes the GIL back after every packet. Beside a thread that is launching kernels, that makes a decoding
thread four times as slow, and the launches twice as slow.

A worker reads a line of JSON: a path and a name. It writes blocks of float32, each after a line with its
size in bytes; then a size of 0, and a line of JSON with the warnings. On any failure it just exits.
"""

import json
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Generator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from .samples import Samples


class WorkerError(Exception):
    """The file has to be read in this process, which will also name any fault in it."""


class Workers:
    def __init__(self) -> None:
        self.idle: list[Any] = []
        self.lock, self.closed = threading.Lock(), False

    def decode(self, path: Any, name: str) -> Generator[Samples, None, None]:
        """What `decoder.decode` gives. Safe from any thread."""
        with self.lock:
            worker = self.idle.pop() if self.idle else None
        try:
            worker = worker or start()
            worker.stdin.write(json.dumps([os.fsdecode(os.path.realpath(path)), name]).encode() + b"\n")
            worker.stdin.flush()
            while size := int(worker.stdout.readline()):
                yield np.frombuffer(worker.stdout.read(size), np.float32, size // 4)
            messages = json.loads(worker.stdout.readline())
            with self.lock:
                if not self.closed:
                    self.idle.append(worker)
                    worker = None
        except (OSError, ValueError) as error:
            raise WorkerError from error
        finally:
            if worker:
                end(worker)
        for message in messages:
            warnings.warn(message, stacklevel=2)

    def close(self) -> None:
        """A busy worker ends when its generator does."""
        with self.lock:
            self.closed = True
            while self.idle:
                end(self.idle.pop())


def start() -> Any:
    if not sys.executable or hasattr(sys, "frozen"):  # that program is not Python
        raise WorkerError
    settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | settings,
        pipesize=1 << 20,
    )


def end(worker: Any) -> None:
    with suppress(OSError), worker:  # which closes the pipes, and waits
        worker.kill()


def serve() -> None:
    from .decoder import decode

    out = sys.stdout.buffer
    for line in sys.stdin.buffer:
        path, name = json.loads(line)
        with open(path, "rb") as file, warnings.catch_warnings(record=True, action="default") as caught:
            blocks = (block for block in decode(file, name) if len(block))
            while group := list(islice(blocks, 4)):  # the reader needs the GIL for each block
                samples = np.concatenate(group)
                out.writelines([b"%d\n" % samples.nbytes, samples.data])
        messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
        out.write(b"0\n%s\n" % json.dumps(messages).encode())
        out.flush()
