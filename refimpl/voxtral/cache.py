"""Prefix caching: a conversation's keys and values are kept, so that its next turn reads only what is new."""

from collections.abc import Callable, Generator
from dataclasses import replace

import numpy as np

from ..engine import Job, Request, Scheduler
from ..model import decode
from ..reference.arrays import Array


class PrefixCache:
    """It holds the latest conversation. Any other shares as much of it as is the same.

    A prompt is known by its `keys`: its token ids, with a clip's fingerprint in place of each placeholder.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.latest: tuple[Array, Job] | None = None

    def longest_prefix(self, keys: Array) -> Array | None:
        """The KV cache of the longest known start of the prompt that leaves a token to feed."""
        if (latest := self.latest) is None or (cache := self.scheduler.batches.cache_of(latest[1])) is None:
            return None
        known = np.concatenate([latest[0], np.array(latest[1].best.tokens, np.int64)])
        length = min(cache.shape[2], len(keys) - 1)
        same = int(np.append(known[:length] != keys[:length], True).argmax())
        return cache[:, :, :same] if same else None

    def answer(self, keys: Array, request: Callable[[int], Request]) -> Generator[Job, None, None]:
        """Yields the reply's job as it grows. `request` is told how many positions are cached."""
        prefix = self.longest_prefix(keys)
        with self.scheduler.client(1, streaming=True) as client:
            cached = 0 if prefix is None else prefix.shape[2]
            task = client.submit(
                decode(replace(request(cached), prefix=prefix, num_cached=cached, keep_cache=True))
            )
            del prefix
            while True:
                client.step()
                done = task.done and task.result()
                if task.job:
                    self.latest = keys, task.job
                    yield task.job
                if done:
                    return
