"""Prefix caching: a conversation's keys and values are kept, so that its next turn reads only what is new."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace

import numpy as np

from ..engine import Job, Request, Scheduler
from ..model import decode
from ..reference.arrays import Array
from .clips import Clip

Encode = Callable[[list[list[Clip]]], list[Array | None]]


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

    def answer(self, request: Request, clips: Sequence[Clip], encode: Encode) -> Generator[Job, None, None]:
        """Yields the reply's job as it grows. Only clips past the cached prefix are encoded."""
        keys = np.array(request.prompt, np.int64)
        is_audio = keys == self.scheduler.net.audio_token
        keys[is_audio] = np.repeat([clip.fingerprint() for clip in clips], [clip.rows for clip in clips])
        starts = np.flatnonzero(is_audio[1:] & ~is_audio[:-1]) + 1
        prefix = self.longest_prefix(keys)
        cached = 0 if prefix is None else prefix.shape[2]  # a clip is cached whole or not at all
        with self.scheduler.client(1, streaming=True) as client:
            [audio] = encode([[clip for clip, start in zip(clips, starts) if start >= cached]])
            work = decode(replace(request, audio=audio, prefix=prefix, num_cached=cached, keep_cache=True))
            task = client.submit(work)
            del prefix  # or the previous turn's cache would stay in memory
            while True:
                client.step()
                done = task.done and task.result()
                if task.job:
                    self.latest = keys, task.job
                    yield task.job
                if done:
                    return
