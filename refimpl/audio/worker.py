"""Runs `decoder.decode` in another process, which marshals each item to its standard output.

PyAV takes the GIL back after every packet. Beside a thread that is launching kernels, that makes a decoding
thread three times as slow, and the launches twice as slow. `multiprocessing` would either fork a process that
uses CUDA, or run a script that has no `__main__` guard again.
"""

import atexit
import marshal
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np

from . import decoder
from .samples import Decoded

IDLE: defaultdict[int, list[Any]] = defaultdict(list)  # by process id: a fork must not share them


def decode(path: Any, *arguments: Any) -> Decoded:
    """If the worker fails for any reason, this process takes over, and names any fault in the file."""
    count, worker = 0, None
    try:
        with suppress(IndexError):
            worker = IDLE[os.getpid()].pop()
        worker = worker or start()
        marshal.dump((os.path.realpath(path), *arguments), worker.stdin)
        worker.stdin.flush()
        while (item := marshal.load(worker.stdout)) is not None:
            yield np.frombuffer(item[1], np.float32).reshape(item[0]) if isinstance(item, tuple) else item
            count += 1
        IDLE[os.getpid()].append(worker)
        worker = None
    except (OSError, EOFError, ValueError):
        yield from islice(decoder.decode(path, *arguments), count, None)
    finally:
        end([worker] if worker else [])


def start() -> Any:
    if not sys.executable or hasattr(sys, "frozen"):
        raise OSError("this program is not Python")
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    pipe = subprocess.PIPE
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=env, pipesize=1 << 20
    )


def end(workers: list[Any]) -> None:
    while workers:
        with suppress(OSError), workers.pop() as worker:  # which closes the pipes, and waits
            worker.kill()


def serve() -> None:
    while True:  # until its input closes
        for item in chain(decoder.decode(*marshal.load(sys.stdin.buffer)), [None]):
            plain = (item.shape, item.tobytes()) if isinstance(item, np.ndarray) else item
            marshal.dump(plain, sys.stdout.buffer)
            sys.stdout.buffer.flush()


atexit.register(lambda: end(IDLE[os.getpid()]))
