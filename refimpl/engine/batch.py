"""Prefill and decode for the jobs that share one KV cache.

A decode step has fixed shapes and reads nothing back, so a backend may capture it as a graph. The host
looks at the rows only between bursts of steps.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import TypeAlias

import numpy as np

from ..backend import Ops
from ..errors import BackendError
from ..reference.arrays import Array
from ..reference.ops import softmax
from ..reference.sampling import Masks, Rows, Rules
from .cache import KVCache
from .network import Caches, Network, forward, head
from .requests import Hypothesis, Job
from .rows import Member, pack, searches, unpack

MAX_GRAPHS = 64
Candidates: TypeAlias = tuple[Array, Array] | None  # the beams' likeliest ids and their log-probabilities


def num_candidates(jobs: Sequence[Job]) -> int:
    """Each beam offers one token more than there are beams, since one may be the stop token."""
    return max(job.request.beams + 1 if job.request.beams else 0 for job in jobs)


def members_of(jobs: Sequence[Job]) -> list[Member]:
    """The live rows, with those that have the same rules side by side."""
    rules = [job.request.rules for job in jobs]
    return [
        (job, row) for job in sorted(jobs, key=lambda j: rules.index(j.request.rules)) for row in job.live
    ]


def decode_step(
    ops: Ops, caches: Caches, rows: Rows, sampler: tuple[Rules, Masks, int] | None
) -> tuple[Array, Candidates]:
    x = forward(ops, caches, rows.last[:, None], rows.pos[:, None], rows.slot, rows.cross_slot)
    logits = head(ops, caches.net, x[:, -1])
    return logits, ops.mutable.next_token(logits, rows, *sampler) if sampler else None


class Batch:
    """Its methods are called inside `ops.active()`."""

    def __init__(self, ops: Ops, net: Network, capacity: int, masks: Callable[[Rules], Masks]) -> None:
        self.ops, self.net, self.masks, self.cache = ops, net, masks, KVCache(ops, net, capacity)
        self.uploaded: tuple[object, list[Member]] | None = None  # a step, and the rows that it has now

    @property
    def jobs(self) -> list[Job]:
        return self.cache.jobs

    def add(self, jobs: Sequence[Job]) -> None:
        """Read the prompts, and choose each row's first token."""
        self.cache.allocate(jobs)
        for group in self.prefill_groups(jobs):
            self.prefill(members_of(group))

    def prefill_groups(self, jobs: Sequence[Job]) -> Iterator[list[Job]]:
        """Prompts share a pass, padded to the longest, where the padding costs less than another pass."""
        pass_cost = self.ops.prefill_chunk_size // (4 if self.ops.on_gpu else 32)  # in positions
        group: list[Job] = []
        for job in sorted(jobs, key=lambda job: (job.request.num_cached, len(job.request.prompt))):
            last = group[-1].request if group else job.request
            padding = len(group) * (len(job.request.prompt) - len(last.prompt))
            if last.num_cached != job.request.num_cached or padding > pass_cost:
                yield group
                group = []
            group.append(job)
        yield group

    def prefill(self, members: Sequence[Member]) -> None:
        """A prompt is read once, by the job's first row. Its other beams or samples get copies."""
        ops, mutable, jobs = self.ops, self.ops.mutable, list(dict.fromkeys(job for job, _ in members))
        start, length = jobs[0].request.num_cached, max(len(job.request.prompt) for job in jobs)
        tokens = np.zeros((len(jobs), length - start), np.int32)  # no position sees the padding after it
        for row, job in zip(tokens, jobs):
            row[: len(job.request.prompt) - start] = job.request.prompt[start:]
        # Logits are wanted at the end of each row's prompt, and then at the probes.
        probing = [job for job in jobs if job.request.probe is not None]
        place = {job: i for i, job in enumerate(jobs)}
        wanted = [(place[job], len(job.request.prompt) - 1) for job, _ in members]
        where = np.array(wanted + [(place[job], job.request.probe) for job in probing]) - (0, start)
        slots = mutable.asarray(np.array([(job.slots[0], job.cross_slot) for job in jobs], np.int32).T.copy())
        state = mutable.asarray(pack(members, len(members), 1))
        hidden = mutable.xp.empty((len(where), self.net.weights.head.weight.shape[1]), ops.dtype)
        for offset, ids, pos, rows in self.net.chunks(
            ops, tokens, start, [job.request.audio for job in jobs]
        ):
            x = ops.graphed(
                forward, self.cache.arrays, ids, pos, *slots, rows, graphs=self.cache.prefill_graphs
            )
            (inside,) = np.nonzero((offset <= where[:, 1]) & (where[:, 1] < offset + x.shape[1]))
            if len(inside):
                index, row, position = mutable.asarray(np.stack([inside, *(where[inside] - (0, offset)).T]))
                hidden[index] = x[row, position]
        logits = head(ops, self.net, hidden)
        sampled = [job.slots for job in jobs if not job.request.beams]  # a beam search makes its own copies
        mutable.copy_kv(self.cache.arrays.kv, [(s[0], slot, 0, length) for s in sampled for slot in s[1:]])
        self.collect(members, state, logits, self.sample(members, unpack(state), logits[: len(members)]))
        if probing:
            tokens = np.unique([token for job in probing for token in job.request.probe_tokens]).astype("i")
            p = mutable.xp.take(softmax(mutable.xp, logits[len(members) :]), mutable.asarray(tokens), axis=1)
            for job, row in zip(probing, mutable.to_numpy(p)):
                job.probed = row[tokens.searchsorted(job.request.probe_tokens)]

    def sample(self, members: Sequence[Member], rows: Rows, logits: Array) -> Candidates:
        """Choose the next tokens, with one call for each run of rows that have the same rules."""
        ops, count, found, start = self.ops.mutable, num_candidates([job for job, _ in members]), [], 0
        for rules, run in groupby(job.request.rules for job, _ in members):
            stop = start + len(list(run))
            own = slice(start, None if stop == len(members) else stop)  # padding goes with the last row
            part = Rows._make(field[own] for field in rows)
            found.append(ops.next_token(logits[own], part, rules, self.masks(rules), count))
            start = stop
        parts = [pair for pair in found if pair]
        return (ops.xp.concat([a for a, _ in parts]), ops.xp.concat([b for _, b in parts])) if parts else None

    def step(self) -> Callable[[], None]:
        """Start a burst of decode steps with every live row. The function waits for it, and records it."""
        ops, cache, members = self.ops, self.cache, members_of(self.jobs)
        size, count, rules = ops.bucket(len(members)), num_candidates(self.jobs), members[0][0].request.rules
        # Where rules differ, the rows still share the model's graph, and tokens are chosen outside it.
        uniform = rules == members[-1][0].request.rules
        length = min(
            1 << max(127, *(job.request.max_length for job in self.jobs)).bit_length(), cache.capacity
        )
        if (key := (size, length, uniform and (rules, count))) not in cache.step_graphs:
            if len(cache.step_graphs) == MAX_GRAPHS:
                del cache.step_graphs[next(iter(cache.step_graphs))]
            state = ops.mutable.asarray(pack(members, size, length))
            arrays = cache.arrays._replace(kv=cache.arrays.kv[:, :, :, :length])
            run = partial(
                decode_step,
                ops,
                arrays,
                unpack(state),
                (rules, self.masks(rules), count) if uniform else None,
            )
            cache.step_graphs[key] = (
                state,
                run,
                ops.capture_graph(run),
            )  # `run` keeps the graph's inputs alive
        state, run, replay = cache.step_graphs[key]
        if self.uploaded != (run, members):
            state[...] = ops.mutable.asarray(pack(members, size, length))
            self.uploaded = run, members
        left = max(job.request.max_new_tokens - len(row.tokens) for job, row in members)
        steps = min(ops.beam_steps_per_sync if count else ops.steps_per_sync, left)
        steps = 1 if any(job.request.keep_logits for job in self.jobs) or (count and not uniform) else steps
        beams = ops.asarray(searches(members, size)) if count and steps > 1 else np.zeros(0)
        for step in range(1, steps + 1):
            logits, candidates = replay()
            candidates = candidates if uniform else self.sample(members, unpack(state), logits)
            if candidates and len(beams) and step < steps:
                ops.advance_beams(unpack(state), beams, candidates, self.masks(rules).stop, cache.arrays.kv)
        return partial(self.collect, members, state, logits, candidates)

    def collect(self, members: Sequence[Member], state: Array, logits: Array, candidates: Candidates) -> None:
        """Bring the host's hypotheses up to date with the backend's rows."""
        ops, copies, at = self.ops.mutable, [], 0
        rows, jobs = unpack(ops.to_numpy(state)), list(dict.fromkeys(job for job, _ in members))
        kept = ops.to_numpy(logits) if any(job.request.keep_logits for job in jobs) else logits
        counts, scores = rows.num_generated.tolist(), rows.sum_logprob.tolist()
        if candidates:
            ids, logprobs = map(ops.to_numpy, candidates)
            totals = rows.sum_logprob[:, None] + logprobs.astype(np.float32)
        for job in jobs:
            own = slice(at, at := at + len(job.live))
            if job.request.keep_logits:
                job.logits.append(kept[own.start].copy())
            if not all(map(math.isfinite, totals[own, 0].tolist() if job.request.beams else scores[own])):
                advice = "check the weights, or try a wider dtype"
                job.error = BackendError(f"the model's logits are not finite in {ops.dtype}; {advice}")
            elif job.request.beams:
                if counts[own.start] > len(job.live[0].tokens):  # the backend has taken steps of its own
                    beams = zip(
                        rows.slot[own], rows.output_ids[own, : counts[own.start]].tolist(), scores[own]
                    )
                    job.live = [Hypothesis(job.slots.index(slot), 0, *beam) for slot, *beam in beams]
                copies += job.beam_step(ids[own].tolist(), totals[own].tolist())
            else:
                for row, new, count, score in zip(job.live, rows.output_ids[own], counts[own], scores[own]):
                    row.stopped = int(new[count - 1]) in job.request.rules.stop
                    row.tokens += new[len(row.tokens) : count - row.stopped].tolist()
                    row.score = score
                job.retire()
        ops.copy_kv(self.cache.arrays.kv, copies)
