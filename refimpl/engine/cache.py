"""The KV cache of a batch: which slots each job has, and the graphs that point into them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from ..backend import Ops
from ..reference.arrays import Array
from .network import Caches, Network, write_cross_kv
from .requests import Job


def rounded_up(slots: int) -> int:
    return 1 << (slots - 1).bit_length() if slots <= 8 else -(-slots // 8) * 8


class KVCache:
    """Slots of `capacity` positions. Rows point at their slots, so jobs come and go and nothing moves."""

    def __init__(self, ops: Ops, net: Network, capacity: int) -> None:
        self.ops, self.net, self.capacity = ops, net, capacity
        self.arrays = Caches(net, net.new_cache(ops, 0, capacity))
        self.jobs: list[Job] = []
        self.encoded: dict[int, Array] = {}  # the encoder output that each cross slot is for
        self.step_graphs: dict[object, Any] = {}
        self.prefill_graphs: dict[object, Any] = {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays[1:] if array is not None)

    def allocate(self, jobs: Sequence[Job]) -> None:
        """Give each job the lowest free slots, with its prefix and its cross-attention keys and values."""
        taken = {slot for job in self.jobs for slot in job.slots}
        free = (slot for slot in count() if slot not in taken)
        slots = [[next(free) for _ in range(job.request.num_rows)] for job in jobs]
        if slots[-1][-1] >= self.arrays.kv.shape[2]:
            self.grow(kv=self.enlarged(self.arrays.kv, slots[-1][-1], self.capacity))
        if self.net.cross_kv:
            self.allocate_cross(jobs)
        for job, own in zip(jobs, slots):
            job.slots = own
            if job.request.prefix is not None:
                self.arrays.kv[:, :, own[0], : job.request.num_cached] = job.request.prefix
        self.jobs += jobs

    def allocate_cross(self, jobs: Sequence[Job]) -> None:
        """A job shares the slot that holds its audio already, as a retry of the same window does."""
        ops, net = self.ops, self.net
        if self.arrays.encoded is not None and not self.encoded and not net.skips_cross_kv(ops, len(jobs)):
            self.grow(encoded=None)  # only after a rest, since the graphs are lost
        held = {id(audio): slot for slot, audio in self.encoded.items()}
        taken = {job.cross_slot for job in self.jobs} | {held.get(id(job.request.audio)) for job in jobs}
        free, fresh = (slot for slot in count() if slot not in taken), dict[int, Array]()
        for job in jobs:
            audio = job.request.audio
            assert audio is not None
            if id(audio) not in held:
                held[id(audio)] = slot = next(free)
                fresh[slot] = audio
                self.encoded.pop(slot, None)
            job.cross_slot = held[id(audio)]
        slots, cross = list(fresh), self.arrays.cross
        if slots and (cross is None or max(slots) >= cross.shape[2]):
            if self.arrays.encoded is not None or net.skips_cross_kv(ops, max(slots) + 1):
                return self.store_encoded(fresh)
            self.grow(cross=self.enlarged(cross, max(slots), net.cross_length))
        for start in range(0, len(slots), ops.encoder_batch_size):
            group = slots[start : start + ops.encoder_batch_size]
            encoded = ops.xp.stack([ops.asarray(fresh[slot]) for slot in group])
            index = ops.mutable.asarray(np.array(group, np.int32))
            ops.graphed(write_cross_kv, self.arrays, encoded, index, graphs=self.prefill_graphs)
        self.encoded |= fresh

    def store_encoded(self, fresh: dict[int, Array]) -> None:
        """Keep the encoder's outputs themselves, from now on in place of any keys and values."""
        ops, table = self.ops, self.arrays.encoded
        if table is None or max(fresh) >= len(table):
            table, fresh = None, self.encoded | fresh
        for slot, audio in fresh.items():
            packed = ops.to_mutable(ops.pack_encoded(ops.asarray(audio)))
            if table is None:
                table = ops.mutable.xp.zeros((rounded_up(max(fresh) + 1), *packed.shape), packed.dtype)
            table[slot] = packed
        if table is not self.arrays.encoded:
            self.grow(cross=None, encoded=table)
        self.encoded |= fresh

    def enlarged(self, old: Array | None, last_slot: int, capacity: int) -> Array:
        ops, slots = self.ops, rounded_up(last_slot + 1)
        always_cross_kv = self.net.cross_kv and self.net.max_cross_kv_windows(ops) is None
        if always_cross_kv and ops.mutable is ops and not ops.on_gpu:
            # Zeros take no host memory until they are written, while growing later would hold two copies.
            slots = max(slots, min(16, ops.spare_memory() // self.net.cache_bytes(ops, self.capacity)))
        new = self.net.new_cache(ops, slots, capacity)
        if old is not None:
            new[:, :, : old.shape[2]] = old
        return new

    def grow(self, **arrays: Any) -> None:
        self.arrays, self.step_graphs, self.prefill_graphs = self.arrays._replace(**arrays), {}, {}

    def adopt(self, jobs: Sequence[Job], other: "KVCache") -> None:
        """Take over jobs that have outgrown another cache. That one's other jobs keep their graphs."""
        old = [job.slots for job in jobs]
        self.allocate(jobs)
        for job, slots in zip(jobs, old):
            for source, target in zip(slots, job.slots):
                self.arrays.kv[:, :, target, : job.length] = other.arrays.kv[:, :, source, : job.length]
            other.jobs.remove(job)

    def release(self, job: Job) -> None:
        self.jobs.remove(job)
        if job.error:  # its values may be NaN, and no mask hides those from the slot's next user
            for slot in job.slots:
                self.arrays.kv[:, :, slot] = 0
        elif job.request.keep_cache:
            job.request = replace(job.request, prefix=None)  # or each turn would keep the last one's cache
            alone = (
                self.arrays.kv.shape[2] == 1 and not self.ops.on_gpu
            )  # a GPU's graphs point into the array
            job.cache = self.view(job) if alone else self.view(job).copy()
            if alone:
                self.grow(kv=self.net.new_cache(self.ops, 0, self.capacity))

    def view(self, job: Job) -> Array:
        return self.arrays.kv[:, :, job.slots[0], : job.length]
