"""The decoding loop.

A decoder has a fixed number of places. `add` prefills requests into free places, and `advance`
steps every live row together. A step has fixed shapes and reads nothing back, so a backend may
replay it; the host looks at the rows only between bursts of steps. Caches never move: rows point
into them, so finished rows drop out of the batch and beams share their window.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from ..backend import Ops
from ..errors import BackendError, InputError
from ..reference.layers import positions
from ..reference.ops import softmax
from ..reference.sampling import Masks, Rows, Rules
from ..reference.weights import Array
from .network import Network, layer_views
from .requests import Job, Request
from .state import Member, pack, unpack

Outcome: TypeAlias = tuple[Array, tuple[Array, Array] | None]  # raw logits, and the beam_candidates for beams


class Caches(NamedTuple):
    net: Network
    own: Array  # [layers, 2, places * width, S, K, d]
    memory: Array  # [layers, 2, places, 1500, K, d] for cross-attention, or None


def cross_kv(ops: Ops, caches: Caches, encoded: Array, place: Array) -> None:
    net, pos = caches.net, positions(ops, *encoded.shape[:2])
    assert net.cross_kv
    for cache, kv in zip(layer_views(caches.memory, place), net.cross_kv(ops, net.weights, encoded)):
        ops.update_kv_cache(cache, kv.k, kv.v, pos)


def feed(
    ops: Ops, caches: Caches, ids: Array, pos: Array, slot: Array, source: Array, rows: Array | None = None
) -> Array:
    audio = rows if caches.memory is None else layer_views(caches.memory, source)
    return caches.net.feed(ops, ids, pos, layer_views(caches.own, slot), audio)


def choose(
    ops: Ops, net: Network, rules: Rules, masks: Masks, beam_candidates: int, x: Array, rows: Rows
) -> Outcome:
    logits = ops.logits(x[:, -1], net.weights.norm, net.weights.head)  # [B,V]
    return logits, ops.next_token(logits, rows, rules, masks, beam_candidates)


def step(ops: Ops, caches: Caches, rules: Rules, masks: Masks, beam_candidates: int, rows: Rows) -> Outcome:
    x = feed(ops, caches, rows.last[:, None], rows.pos[:, None], rows.slot, rows.source)
    return choose(ops, caches.net, rules, masks, beam_candidates, x, rows)


class Decoder:
    """For one thread at a time. `width` is the most beams or samples that a request will have."""

    def __init__(
        self, ops: Ops, net: Network, rules: Rules, places: int = 1, width: int = 1, keep_logits: bool = False
    ) -> None:
        self.ops, self.net, self.rules = ops, net, rules
        self.places, self.width, self.keep_logits = places, width, keep_logits
        self.jobs: dict[int, Job] = {}  # by place
        self.capacity = 0
        self.caches = Caches(net, None, None)
        self.passes: dict[object, object] = {}  # the backend's recordings of prefills
        self.steps: dict[
            tuple[int, int], tuple[Array, Callable[[], Outcome]]
        ] = {}  # by size and beam_candidates
        self.loaded: list[Member] = []  # the rows whose state is current on the backend
        ids = np.arange(net.vocabulary)
        with ops.active():
            self.masks = Masks(*(ops.asarray(np.isin(ids, getattr(rules, name))) for name in Masks._fields))

    @property
    def room(self) -> int:
        """How many requests to add now. A refill waits for a quarter of the places, to be a batch itself."""
        free = self.places - len(self.jobs)
        return free if 4 * free >= self.places else 0

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches[1:] if cache is not None)

    def add(self, requests: Sequence[Request]) -> list[Job]:
        """Read the prompts and choose each first token. Every job is later returned by `advance`."""
        if not requests:
            return []
        for request in requests:  # a kernel would write past the cache without a word
            if len(request.prompt) + request.max_new_tokens - 1 > self.net.context:
                raise InputError(
                    f"{request.max_new_tokens} new tokens pass the context of {self.net.context}"
                )
            assert request.width <= self.width
        free = [place for place in range(self.places) if place not in self.jobs][: len(requests)]
        jobs = [
            Job(request, place, place * self.width) for request, place in zip(requests, free, strict=True)
        ]
        self.jobs |= {job.place: job for job in jobs}
        alike = defaultdict(list)
        for job in jobs:
            request = job.request
            alike[request.cached, len(request.prompt), request.probe, request.audio is None].append(job)
        with self.ops.active():
            self.reserve(jobs)
            if self.net.cross_kv:
                self.cross_kv(jobs)
            for group in alike.values():
                self.prefill(group)
        return jobs

    def advance(self) -> list[Job]:
        """Take a burst of steps, unless a job is waiting to be returned. Returns the finished jobs."""
        if self.jobs and all(job.live for job in self.jobs.values()):
            with self.ops.active():
                self.burst(list(self.jobs.values()))
        return [self.jobs.pop(place) for place, job in list(self.jobs.items()) if not job.live]

    def reserve(self, jobs: Sequence[Job]) -> None:
        """Grow the cache, if need be, to hold the next burst."""
        ends = [(len(job.request.prompt) + len(job.live[0].tokens), job.request) for job in jobs]
        if max(end for end, _ in ends) + self.ops.poll <= self.capacity:
            return
        wanted = max(min(end * 5 // 4 + 512, len(r.prompt) + r.max_new_tokens) for end, r in ends)
        capacity = min(-(-wanted // 128) * 128, self.net.context)
        if capacity > self.capacity:
            self.resize(capacity, self.caches.own)

    def resize(self, capacity: int, start: Array | None) -> None:
        """Move to a new cache, which begins with `start`. Recordings point into the old one, so they go."""
        cache = self.net.new_cache(self.ops, self.places * self.width, capacity)
        if start is not None:
            cache[:, :, :, : start.shape[3]] = start
        self.caches, self.capacity = self.caches._replace(own=cache), capacity
        self.steps, self.passes, self.loaded = {}, {}, []

    def cross_kv(self, jobs: Sequence[Job]) -> None:
        ops = self.ops
        for start in range(0, len(jobs), ops.windows):
            group = jobs[start : start + ops.windows]
            encoded = ops.xp.stack([job.request.audio for job in group])
            if self.caches.memory is None:
                self.caches = self.caches._replace(
                    memory=self.net.new_cache(ops, self.places, encoded.shape[1])
                )
            place = ops.asarray(np.array([job.place for job in group], np.int32))
            ops.repeat(cross_kv, self.caches, encoded, place, kept=self.passes)

    def prefill(self, jobs: Sequence[Job]) -> None:
        ops, net, first = self.ops, self.net, jobs[0].request
        members = [(job, hypothesis) for job in jobs for hypothesis in job.live]
        state = ops.asarray(pack(members, len(members), 1))
        rows = unpack(state)
        tokens = np.array([job.request.prompt[first.cached :] for job in jobs])
        audio, probed = [job.request.audio for job in jobs], None
        # A prompt is read once, by the job's first row. Its other beams or samples get copies.
        slot, source = ops.asarray(np.array([(job.slots[0], job.place) for job in jobs], np.int32).T.copy())
        for offset, ids, pos, heard in net.chunks(ops, tokens, first.cached, audio):
            x = ops.repeat(feed, self.caches, ids, pos, slot, source, heard, kept=self.passes)
            if first.probe and 0 <= (at := first.probe[0] - first.cached - offset) < x.shape[1]:
                logits = ops.logits(x[:, at], net.weights.norm, net.weights.head)
                probed = softmax(ops.xp, logits)[:, first.probe[1]]
        if len(members) > len(jobs):
            sampled = [job.slots for job in jobs if not job.request.beams]  # a search makes its own
            self.copy([(slots[0], slot) for slots in sampled for slot in slots[1:]], len(first.prompt))
            x = x[ops.asarray(np.array([i for i, job in enumerate(jobs) for _ in job.live])), -1:]
        self.collect(members, state, choose(ops, net, self.rules, self.masks, beam_candidates(jobs), x, rows))
        if probed is not None:
            for job, probability in zip(jobs, ops.to_numpy(probed).tolist()):
                job.probed = probability

    def burst(self, jobs: Sequence[Job]) -> None:
        ops = self.ops
        self.reserve(jobs)
        members = [(job, hypothesis) for job in jobs for hypothesis in job.live]
        size, wanted = ops.bucket(len(members)), beam_candidates(jobs)
        if (size, wanted) not in self.steps:
            state = ops.asarray(pack(members, size, self.capacity))
            run = partial(step, ops, self.caches, self.rules, self.masks, wanted, unpack(state))
            self.steps[size, wanted] = state, ops.replay(run)
        state, replay = self.steps[size, wanted]
        if members != self.loaded:
            state[...] = ops.asarray(pack(members, size, self.capacity))
            self.loaded = members
        left = max(job.request.max_new_tokens - len(hypothesis.tokens) for job, hypothesis in members)
        for _ in range(1 if wanted or self.keep_logits else min(ops.poll, left)):
            outcome = replay()
        self.collect(members, state, outcome)

    def collect(self, members: Sequence[Member], state: Array, outcome: Outcome) -> None:
        """Bring the host's hypotheses up to date with the backend's rows."""
        ops, (logits, likeliest) = self.ops, outcome
        rows = unpack(ops.to_numpy(state))
        if np.isnan(rows.score).any():
            raise BackendError(
                f"the model's logits are not finite in {ops.dtype}; check the weights, or try a wider dtype"
            )
        kept = ops.to_numpy(logits) if self.keep_logits else None
        ids, logprobs = (ops.to_numpy(part).tolist() for part in likeliest) if likeliest else ([], [])
        copies, at = [], 0
        for job in dict.fromkeys(job for job, _ in members):
            own = slice(at, at := at + len(job.live))
            if kept is not None:
                job.logits.append(kept[own.start].copy())
            if job.request.beams:
                copies += job.search(ids[own], logprobs[own], self.rules.stop)
                continue
            for hypothesis, new, made, score in zip(
                job.live, rows.new[own], rows.num_generated[own], rows.score[own]
            ):
                hypothesis.stopped = int(new[made - 1]) in self.rules.stop
                hypothesis.tokens += new[len(hypothesis.tokens) : made - hypothesis.stopped].tolist()
                hypothesis.score = float(score)
            job.retire()
        self.copy(copies, int(rows.pos.max()) + 1)

    def copy(self, pairs: Sequence[tuple[int, int]], used: int) -> None:
        """The first `used` positions of some slots, to others: (from, to)."""
        if pairs:
            source, target = self.ops.asarray(np.array(pairs).T)
            self.caches.own[:, :, target, :used] = self.caches.own[:, :, source, :used]


def beam_candidates(jobs: Sequence[Job]) -> int:
    """Each beam offers one token more than there are beams, since one may be the stop token."""
    return max(job.request.beams + 1 if job.request.beams else 0 for job in jobs)
