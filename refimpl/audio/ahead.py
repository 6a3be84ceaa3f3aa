"""Decodes the next files while a model works on those before them."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from .recording import Recording, is_path
from .samples import MAX_DURATION, SAMPLE_RATE

THREADS = min(10, os.cpu_count() or 1)  # one decodes MP3 at a quarter of the pace of turbo on an H100
WORTH_A_PROCESS = 2 << 20  # bytes of MP3 that take as long to decode as a process takes to start
SHORT_FILES = 32 << 20  # bytes in all


def read_ahead(
    audios: Iterable[object],
    sample_rate: int = SAMPLE_RATE,
    ahead: int = 4,
    gpu_batch: int = 0,
    *,
    growing: bool = False,
    max_duration: float = MAX_DURATION,
) -> Generator[Recording | Exception, None, None]:
    """Each input's `Recording`, or the reason that it has none, in order. The caller closes them.

    Up to `ahead` more files are decoded meanwhile. Closing the generator abandons those. A GPU takes
    `gpu_batch` short files at once, so that many are kept ready, and by other processes. With `growing`,
    a recording comes before it is complete. An input may be a `Recording` already.
    """
    threads, total = ThreadPoolExecutor(THREADS, "refimpl-read"), 0
    waiting: deque[tuple[Recording | Exception, int]] = deque()

    def take() -> Recording | Exception:
        if isinstance(first := waiting[0][0], Recording) and not growing:
            try:
                first.wait()
            except Exception as error:
                first = error
        waiting.popleft()
        return first

    try:
        for audio in audios:
            total += (size := size_of(audio))
            # A pipe must not block the pool past Ctrl-C, and a generator may close a file object on `next`.
            background = threads if size else growing and isinstance(audios, Sequence)
            try:
                if not isinstance(item := audio, Recording):
                    in_worker = size > 0 and gpu_batch > 0 and total > WORTH_A_PROCESS
                    item = Recording(
                        audio,
                        sample_rate,
                        background=background,
                        max_duration=max_duration,
                        in_worker=in_worker,
                    )
                waiting.append((item, size))
            except Exception as error:
                waiting.append((error, size))
            short = 0 < sum(size for _, size in waiting) < SHORT_FILES
            most = max(ahead, gpu_batch if short else min(gpu_batch, THREADS - 1))
            while len(waiting) > most or (len(waiting) == 1 and not is_path(audio)):
                yield take()
        while waiting:
            yield take()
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
