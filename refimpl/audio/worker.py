"""Runs `decoder.decode` in another process, and gets its items over `multiprocessing`'s connections.

PyAV takes the GIL back after every packet. Beside a thread that is launching kernels, that makes a decoding
thread three times as slow, and the launches twice as slow. The process is not `multiprocessing`'s own, which
would either fork a process that uses CUDA, or run a script that has no `__main__` guard again.
"""

import atexit
import os
import sys
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection, Pipe
from subprocess import DEVNULL, Popen
from typing import Any

from . import decoder
from .samples import Decoded

IDLE: defaultdict[int, list["Worker"]] = defaultdict(list)  # by process id: a fork must not share them


class Worker(Popen[bytes]):
    def __init__(self) -> None:
        if sys.platform != "linux" or not sys.executable or hasattr(sys, "frozen"):
            raise OSError("workers need Linux and a Python interpreter")
        from fcntl import F_SETPIPE_SZ, fcntl

        (requests, self.requests), (self.items, items) = Pipe(duplex=False), Pipe(duplex=False)
        fcntl(items, F_SETPIPE_SZ, 1 << 20)  # so that the worker need not wait for our turn at the GIL
        ends = requests.fileno(), items.fileno()
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve{ends}"]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        with requests, items:
            super().__init__(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, env=env, pass_fds=ends)


def decode(path: Any, *arguments: Any) -> Decoded:
    """If the worker fails for any reason, this process takes over, and names any fault in the file."""
    count, worker = 0, None
    try:
        with suppress(IndexError):
            worker = IDLE[os.getpid()].pop()
        worker = worker or Worker()
        worker.requests.send((os.path.realpath(path), *arguments))
        while (item := worker.items.recv()) is not None:
            yield item
            count += 1
        IDLE[os.getpid()].append(worker)
        worker = None
    except (OSError, EOFError):
        yield from islice(decoder.decode(path, *arguments), count, None)
    finally:
        end([worker] if worker else [])


def end(workers: list[Worker]) -> None:
    while workers:
        with workers.pop() as worker, worker.requests, worker.items:  # which waits for it
            worker.kill()


def serve(*ends: int) -> None:
    requests, items = list[Connection](map(Connection, ends))
    while True:  # until its input closes
        for item in decoder.decode(*requests.recv()):
            items.send(item)
        items.send(None)


atexit.register(lambda: end(IDLE[os.getpid()]))
