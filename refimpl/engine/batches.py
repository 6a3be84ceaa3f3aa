"""A model's batches, one for each size of KV cache in use, and which of them a job runs in."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial

import numpy as np

from ..backend import Ops
from ..errors import BackendError
from ..reference.arrays import Array
from ..reference.sampling import make_masks
from ..reference.weights import KV
from .batch import Batch
from .network import Network, layer_views
from .requests import Job

HEADROOM = 512  # positions that a job can fill before it has to move
MAX_WASTE = 256 << 20  # bytes that a short job may leave unused in a long job's batch


class Batches:
    def __init__(self, ops: Ops, net: Network) -> None:
        self.ops, self.net = ops, net
        self.all: list[Batch] = []
        self.masks = lru_cache(16)(partial(make_masks, ops.mutable.xp, vocabulary=net.vocabulary))

    @property
    def running(self) -> list[Batch]:
        return [batch for batch in self.all if batch.jobs]

    def capacity_for(self, job: Job) -> int:
        """A request that may run to the end of the context seldom does, so its cache starts smaller."""
        if self.net.context <= HEADROOM and not self.ops.on_gpu:  # there, unused zeros take no memory
            return self.net.context
        wanted = min(job.length * 5 // 4 + HEADROOM, job.request.max_length)
        step = max(1 << wanted.bit_length() >> 3, 128)  # four sizes in each doubling
        return min(-(-wanted // step) * step, self.net.context)

    def suits(self, capacity: int, job: Job) -> bool:
        """Whether slots of this capacity hold the job, and waste no great amount of memory on it."""
        own = self.capacity_for(job)
        waste = self.net.cache_bytes(self.ops, capacity) - self.net.cache_bytes(self.ops, own)
        return own <= capacity and (capacity <= 4 * own or waste <= MAX_WASTE)

    def choose(self, jobs: Sequence[Job]) -> Batch:
        """A batch that suits the largest job: one that is running, an idle one, or else a new one."""
        largest = max(jobs, key=self.capacity_for)
        for batch in [*self.running, *self.all]:
            if self.suits(batch.cache.capacity, largest):
                return batch
        self.all = [*self.running, Batch(self.ops, self.net, self.capacity_for(largest), self.masks)]
        return self.all[-1]

    def add(self, jobs: Sequence[Job]) -> None:
        """Prefill new jobs. Those that need a cache of about the same size stay together."""
        jobs = sorted(jobs, key=lambda job: -self.capacity_for(job))
        while jobs:
            count = sum(self.suits(self.capacity_for(jobs[0]), job) for job in jobs)
            self.choose(jobs[:count]).add(jobs[:count])
            jobs = jobs[count:]

    def make_room(self, batch: Batch) -> None:
        """Before a burst would overrun the cache, the jobs that may outgrow it move to a larger one."""
        capacity = batch.cache.capacity
        long = [job for job in batch.jobs if job.request.max_length > capacity]
        if any(job.length + self.ops.steps_per_sync > capacity for job in long):
            try:
                with self.ops.active():
                    self.choose(long).cache.adopt(long, batch.cache)
            except BackendError as error:  # out of memory
                for job in long:
                    job.error = error

    def cache_of(self, job: Job) -> Array | None:
        """What `job.cache` is, or would be if the job stopped now."""
        with self.ops.active():
            return next((batch.cache.view(job).copy() for batch in self.all if job in batch.jobs), job.cache)

    def cross_kv(self, encoded: Sequence[Array]) -> Iterable[KV]:
        """Each layer's cross-attention keys and values. Those of requests that have just ended are reused."""
        ops, net = self.ops, self.net
        for batch in self.all:
            held = {id(audio): slot for slot, audio in batch.cache.encoded.items()}
            if (cross := batch.cache.arrays.cross) is not None and all(id(x) in held for x in encoded):
                slots = np.array([held[id(x)] for x in encoded], np.int32)
                used = cross[:, :, slots.min() : slots.max() + 1]  # or choosing heads would copy every slot
                return layer_views(ops, used, slots - slots.min())
        assert net.cross_kv
        return net.cross_kv(ops, net.weights, ops.xp.stack([ops.asarray(x) for x in encoded]))

    def release(self, job: Job) -> None:
        for batch in self.all:
            if job in batch.jobs:
                batch.cache.release(job)
                batch.uploaded = None

    def rest(self) -> None:
        """With nothing running, free the caches. A GPU keeps the last one, for the sake of its graphs."""
        self.all = self.all[-1:] if self.ops.on_gpu else []
        for batch in self.all:
            batch.cache.encoded.clear()
