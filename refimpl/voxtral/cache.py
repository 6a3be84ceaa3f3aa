"""Keeps a conversation's keys and values, so that its next turn reads only what is new."""

from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from ..backend import Ops
from ..engine import Decoder, Network, Request
from ..engine.requests import Hypothesis
from ..reference.sampling import Rules

Marks = np.ndarray[Any, np.dtype[np.int64]]  # token ids, with a clip's fingerprint for each placeholder


class Held:
    """A decoder of one place, and what its cache holds."""

    def __init__(self, decoder: Decoder, marks: Marks) -> None:
        self.decoder, self.marks, self.busy = decoder, marks, True


class PrefixCache:
    """It holds the latest conversation. Any other shares as much of it as is the same."""

    def __init__(self, ops: Ops, net: Network) -> None:
        self.ops, self.net = ops, net
        self.latest: Held | None = None

    def take(self, marks: Marks, rules: Rules) -> Held:
        """For the caller alone, holding the longest known start of `marks` that leaves a token to feed."""
        with self.ops.active():
            old, same = self.latest, 0
            if old is not None:
                length = min(len(old.marks), len(marks) - 1)
                same = int(np.append(old.marks[:length] != marks[:length], True).argmax())
            if old is not None and not old.busy and old.decoder.rules == rules:
                old.decoder.jobs.clear()  # an abandoned reply's
                old.marks, old.busy = marks[:same], True
                return old
            decoder = Decoder(self.ops, self.net, rules)
            if old is not None and same:
                # A busy one belongs to another thread, or to a stream that may yet be resumed.
                decoder.resize(same, old.decoder.caches.own[:, :, :, :same])
            self.latest = Held(decoder, marks[:same])
            return self.latest

    def answer(
        self, marks: Marks, rules: Rules, request: Callable[[int], Request]
    ) -> Generator[tuple[Hypothesis, int], None, None]:
        """Yields the reply so far, with the number of positions that were cached, which `request` takes."""
        held = self.take(marks, rules)
        cached, decoder = len(held.marks), held.decoder
        try:
            (job,) = decoder.add([request(cached)])
            while True:
                made = job.best
                fed = made.tokens if made.stopped else made.tokens[:-1]  # the newest token has no keys yet
                held.marks = np.concatenate([marks, np.array(fed, np.int64)])
                yield made, cached
                if not job.live:
                    return
                decoder.advance()
        except Exception:
            self.latest = None  # it may hold NaNs, or be what filled the memory
            raise
        finally:
            held.busy = False
