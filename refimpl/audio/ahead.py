"""Decodes the next files while a model works on those before them."""

import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias

from .recording import Recording, is_path
from .samples import SAMPLE_RATE
from .workers import WorkerError, Workers

Pending: TypeAlias = Future[Recording | Exception]
THREADS = 6  # one decodes MP3 at a quarter of the pace of turbo on an H100
WORTH_A_PROCESS = 2 << 20  # bytes of MP3 that take as long to decode as a process takes to start
SHORT_FILES = 32 << 20  # bytes in all


class Started(NamedTuple):
    """A path whose decoding has begun."""

    path: str
    pending: Pending

    def __fspath__(self) -> str:
        return self.path


class Reader:
    def __init__(self, sample_rate: int = SAMPLE_RATE) -> None:
        self.sample_rate, self.stop, self.workers = sample_rate, threading.Event(), Workers()
        self.threads = ThreadPoolExecutor(min(THREADS, os.cpu_count() or 1), "refimpl-read")
        self.waiting: deque[Pending] = deque()

    def attempt(self, audio: Any, apart: bool) -> Recording | Exception:
        try:
            if apart:
                with suppress(WorkerError):
                    return Recording(audio, stop=self.stop, decode=self.workers.decode)
            return Recording(audio, self.sample_rate, self.stop)
        except Exception as error:
            return error

    def add(self, audio: Any, apart: bool) -> None:
        """With `apart`, a file is decoded in another process."""
        if isinstance(audio, Started):
            self.waiting.append(audio.pending)
        elif size_of(audio):
            self.waiting.append(self.threads.submit(self.attempt, audio, apart))
        else:  # a pipe must not block a thread past Ctrl-C, and a file object may be closed on `next`
            self.waiting.append(Future())
            self.waiting[-1].set_result(self.attempt(audio, False))

    def close(self) -> None:
        """Abandons whatever is waiting."""
        self.stop.set()
        self.threads.shutdown(wait=False, cancel_futures=True)
        self.workers.close()
        for future in self.waiting:
            future.add_done_callback(discard)


def size_of(audio: Any) -> int:
    """A file's bytes, or 0 for anything else."""
    with suppress(OSError):
        return os.path.getsize(audio) if is_path(audio) and os.path.isfile(audio) else 0
    return 0


def discard(future: Pending) -> None:
    if not future.cancelled() and isinstance(recording := future.result(), Recording):
        recording.close()


def read_ahead(
    audios: Iterable[Any], sample_rate: int = SAMPLE_RATE, ahead: int = 4, gpu_batch: int = 0
) -> Generator[Recording | Exception, None, None]:
    """Each input's `Recording`, or the reason that it has none, in order. The caller closes them.

    Up to `ahead` more files are decoded meanwhile. Closing the generator abandons those. A GPU takes
    `gpu_batch` short files at once, so that many are kept ready, and by other processes.
    """
    sizes, total = deque[int](), 0
    with closing(Reader(sample_rate)) as reader:
        for audio in audios:
            reader.add(audio, apart=gpu_batch > 0 and total > WORTH_A_PROCESS)
            sizes.append(size_of(audio))
            total += sizes[-1]
            most = max(ahead, gpu_batch) if 0 < sum(sizes) < SHORT_FILES else ahead
            while len(sizes) > most or (len(sizes) == 1 and not is_path(audio)):
                sizes.popleft()
                yield reader.waiting.popleft().result()
        while reader.waiting:
            yield reader.waiting.popleft().result()


@contextmanager
def head_start(audio: Any) -> Iterator[Any]:
    """What to give `read_ahead` in place of `audio`. A large file is decoded from now on."""
    if size_of(audio) <= WORTH_A_PROCESS:
        yield audio
        return
    with closing(Reader()) as reader:
        reader.add(audio, apart=True)
        yield Started(audio, reader.waiting[0])
