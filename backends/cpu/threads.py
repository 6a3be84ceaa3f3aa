"""Threads that share the pieces of one op. numpy lets go of the GIL while it computes.

BLAS threads speed up only the matmuls, and spin between them. So BLAS is held to one thread, and ours
each take a piece through its matmul and the elementwise work after it.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")
MOST_THREADS = 16  # more would only queue for the GIL
WAKING = 1 << 17  # elements that one thread can read in the time that another takes to wake


@cache
def blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def quota(path: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores that a container may keep busy, which can be far fewer than it sees."""
    try:
        allowed, period = map(int, path.read_text().split())
    except (OSError, ValueError):  # not in a container, or "max"
        return MOST_THREADS
    return math.ceil(allowed / period)


def usable() -> int:
    """As many threads as BLAS may use, so OMP_NUM_THREADS and threadpoolctl's limits hold for ours too."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(MOST_THREADS, cores, quota(), *(library.num_threads for library in blas().lib_controllers))


def serve(tasks: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        tasks.get()()


class Pool:
    """One for the process, as BLAS's thread count is. Outside `engaged` the caller works alone."""

    def __init__(self) -> None:
        self.size = 1
        self.users = 0
        self.limits = ExitStack()
        self.forget_threads()

    def forget_threads(self) -> None:
        self.lock = threading.Lock()
        self.tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.started = 0

    @contextmanager
    def engaged(self) -> Iterator[None]:
        with self.lock:
            if not self.users:
                self.size = usable()
                self.limits.enter_context(blas().limit(limits=1))
            while self.started < self.size - 1:
                threading.Thread(target=serve, args=[self.tasks], name="refimpl-cpu", daemon=True).start()
                self.started += 1
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.size = 1
                    self.limits.close()

    def each(self, work: Callable[[T], object], pieces: Sequence[T]) -> None:
        """The caller takes pieces too, and never waits for a thread that has yet to wake."""
        if len(pieces) == 1:
            work(pieces[0])
            return
        left, errors = iter(pieces), []

        def assist(turn: threading.Lock) -> None:
            if turn.acquire(blocking=False):
                try:
                    for piece in left:
                        work(piece)
                except BaseException as error:
                    errors.append(error)
                    list(left)  # so that the others stop too
                finally:
                    turn.release()

        turns = [threading.Lock() for _ in range(min(self.size, len(pieces)) - 1)]
        for turn in turns:
            self.tasks.put(partial(assist, turn))
        assist(threading.Lock())
        for turn in turns:
            turn.acquire()
        if errors:
            raise errors[0]


pool = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.forget_threads)


def spans(length: int, most: int, multiple: int = 1) -> list[slice]:
    """Nearly equal slices of at most `most`, in a number that `multiple` threads can share evenly."""
    count = min(-(-length // (max(most, 1) * multiple)) * multiple, length)
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def shares(length: int, work: int) -> list[slice]:
    """A slice for each thread that `work` numbers can keep busy.

    The first is the calling thread's. It is longer, since that thread starts while the others are waking.
    """
    count = min(pool.size, max(work // (2 * WAKING), 1), length)
    lead = (length - count) * WAKING // max(work, WAKING)
    edges = [lead + (length - lead) * i // count for i in range(1, count + 1)]
    return list(map(slice, [0, *edges], edges))
