"""Decodes the next files while a model works on those before them."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from .recording import Recording, is_path
from .samples import SAMPLE_RATE

AHEAD = 4  # files, at least
THREADS = min(10, os.cpu_count() or 1)  # one decodes MP3 at a quarter of the pace of turbo on an H100
WORTH_A_PROCESS = 2 << 20  # bytes of MP3 that take as long to decode as a process takes to start
SHORT_FILES = 32 << 20  # the waiting files count as short while their bytes add up to less than this


def read_ahead(
    audios: Iterable[object], sample_rate: int = SAMPLE_RATE, gpu_batch: int = 0
) -> Generator[Recording | Exception, None, None]:
    """Each input's `Recording`, which may still be growing, or why it has none. The caller closes them.

    The next files are decoded meanwhile, and closing the generator abandons those. A GPU takes `gpu_batch`
    short files at once, so that many are kept ready, by worker processes. An input may be a `Recording`.
    """
    threads, total = ThreadPoolExecutor(THREADS, "refimpl-read"), 0
    waiting: deque[tuple[Recording | Exception, int]] = deque()  # each with its file's size
    try:
        for audio in audios:
            total += (size := size_of(audio))
            # A pipe must not block the pool past Ctrl-C, and a generator may close a file object on `next`.
            background = threads if size else isinstance(audios, Sequence)
            in_worker = size > 0 and gpu_batch > 0 and total > WORTH_A_PROCESS
            try:
                if not isinstance(item := audio, Recording):
                    item = Recording(audio, sample_rate, background=background, in_worker=in_worker)
                waiting.append((item, size))
            except Exception as error:
                waiting.append((error, size))
            short = 0 < sum(size for _, size in waiting) < SHORT_FILES
            most = max(AHEAD, gpu_batch if short else min(gpu_batch, THREADS - 1))
            while len(waiting) > most or (len(waiting) == 1 and not is_path(audio)):
                yield waiting.popleft()[0]
        while waiting:
            yield waiting.popleft()[0]
    finally:
        threads.shutdown(wait=False)
        for abandoned, _ in waiting:
            if isinstance(abandoned, Recording):
                abandoned.close()


def size_of(audio: Any) -> int:
    """A file's bytes, or 0 for anything else."""
    with suppress(OSError, ValueError):
        return os.path.getsize(audio) if is_path(audio) and os.path.isfile(audio) else 0
    return 0


def head_start(audio: object) -> AbstractContextManager[object]:
    """What to give `read_ahead` in place of `audio`. A large file is decoded from now on."""
    large = size_of(audio) > WORTH_A_PROCESS
    return Recording(audio, background=True, in_worker=True) if large else nullcontext(audio)
