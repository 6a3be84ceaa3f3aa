"""Launches of the kernels for RoPE, KV cache updates and attention."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refimpl.reference.arrays import Array
from refimpl.reference.weights import KV

from .device import Device, Grid
from .kernel_ops import KernelOps, ceil_div

FEW_QUERIES = 4  # more go to flash attention


class AttentionOps(KernelOps):
    def __init__(self, device: Device, dtype: str | None, half: str) -> None:
        super().__init__(device, dtype, half)
        with self.active():
            self.arrivals = self.xp.zeros(1 << 16, "uint32")  # counts each head's finished splits

    def has_kernel_layout(self, *arrays: Array) -> bool:
        """Whether the attention kernels can read these [B,T,H,d] views."""
        return all(
            x.dtype == self.dtype
            and x.shape[3] % 16 == 0
            and x.shape[3] <= 128
            and (s := x.strides)[3] == 2
            and (s[0] | s[1] | s[2] | self.device.pointer(x)) % 16 == 0
            for x in arrays
        )

    def rope(self, x: Array, inv_freq: Array, pos: Array) -> Array:
        if not self.has_kernel_layout(x):
            return self.reference.rope(x, inv_freq, pos)
        y = self.xp.empty(x.shape, self.dtype)
        self.rope_and_cache(x.shape, inv_freq, pos, q=x, q_out=y)
        return y

    def update_kv_cache(self, cache: KV, k: Array, v: Array, pos: Array) -> KV:
        if not self.has_kernel_layout(k, v, cache.k, cache.v):
            return self.reference.update_kv_cache(cache, k, v, pos)
        self.rope_and_cache(k.shape, None, pos, k=k, v=v, out=cache)
        return cache

    def copy_kv(self, cache: Array, copies: Sequence[tuple[int, int, int, int]]) -> None:
        if not (copies and self.has_kernel_layout(cache[0, 0])):
            return super().copy_kv(cache, copies)
        self.launch_copies(cache, self.asarray(np.array(copies, np.int32)))

    def launch_copies(self, cache: Array, copies: Array) -> None:
        self.kernel("copy_kv")(
            (len(copies), 2 * len(cache), 1), 256, cache=cache[0, 0], per_array=cache.strides[1],
            copies=copies, heads=cache.shape[4], size=cache.shape[5],
        )  # fmt: skip

    def rope_and_cache(
        self, shape: tuple[int, ...], inv_freq: Array | None, pos: Array, *, q: Array | None = None,
        q_out: Array | None = None, k: Array | None = None, v: Array | None = None, out: KV | None = None,
    ) -> None:  # fmt: skip
        """With `v`, `out` is a cache to write at `pos`. Without, its keys only receive the rotated `k`."""
        q_heads, k_heads = (0 if x is None else x.shape[2] for x in (q, k))
        inv_freq, pos = self.contiguous(inv_freq, self.wide), self.contiguous(pos, "int32")
        self.kernel("rope_and_cache", SIZE=shape[3], ROTATE=inv_freq is not None, SCATTER=v is not None)(
            (shape[1], shape[0], 1), 128, inv_freq=inv_freq, pos=pos,
            q=q, k=k, v=v, q_heads=q_heads, k_heads=k_heads, q_out=q_out,
            k_out=out and out.k, v_out=out and out.v, slot=out and self.contiguous(out.slot, "int32"),
        )  # fmt: skip

    def attend(
        self, q: Array, k: Array, v: Array, pos: Array | None, inv_freq: Array | None, cache: KV | None
    ) -> Array:
        if (
            pos is None
            or (inv_freq is None and cache is None)
            or not self.has_kernel_layout(q, k, v, *((cache.k, cache.v) if cache else ()))
        ):
            return super().attend(q, k, v, pos, inv_freq, cache)
        if cache is not None and q.shape[1] == 1:
            return self.flash_decode(q, cache, pos, self.contiguous(inv_freq, self.wide), k, v)
        kv = cache or KV(self.xp.empty(k.shape, self.dtype), v)
        q_out = None if inv_freq is None else self.xp.empty(q.shape, self.dtype)
        self.rope_and_cache(
            q.shape, inv_freq, pos, q=None if q_out is None else q, q_out=q_out,
            k=k, v=v if cache else None, out=kv,
        )  # fmt: skip
        return self.attention(q if q_out is None else q_out, kv, pos)

    def attention(self, q: Array, kv: KV, pos: Array | None = None) -> Array:
        if not self.has_kernel_layout(q, kv.k, kv.v):
            return self.reference.attention(q, kv, pos)
        batch, queries, heads, size = q.shape
        if queries <= FEW_QUERIES:
            return self.flash_decode(q, kv, pos)
        if self.on_hopper and queries > 64:
            return self.hopper_attention(q, kv, pos)
        busy = batch * heads * ceil_div(queries, 128) >= self.device.processors
        fits = size <= 64 and self.device.arch < 120  # two tiles of 16 queries in a warp's registers
        tiles = 2 if busy and fits and queries > 64 else 1
        launch = self.kernel(
            "flash_attention", SIZE=size, CAUSAL=pos is not None, TILES=tiles, WARPS=4, SHARED=512 * size
        )
        return self.launch_attention(launch, (heads, ceil_div(queries, 64 * tiles), batch), 4, q, kv, pos)

    def hopper_attention(self, q: Array, kv: KV, pos: Array | None) -> Array:
        (batch, queries, heads, size), device = q.shape, self.device

        def items(groups: int) -> int:
            return batch * heads * ceil_div(queries, 64 * groups)

        # A third warpgroup makes each round of blocks 1.36 times as long. Its registers fit only small heads.
        two, three = (ceil_div(items(groups), device.processors) for groups in (2, 3))
        groups, panel = 3 if size <= 64 and 1.36 * three < two else 2, 32 if size % 64 else 128
        launch = self.kernel(
            "hopper_attention", HOPPER=True, SIZE=size, CAUSAL=pos is not None, GROUPS=groups, STAGES=groups,
            SHARED=4 * size * 192 * groups + 1024,
        )  # fmt: skip
        y = self.xp.empty((batch, queries, heads * size), self.dtype)
        launch(
            (min(device.processors, items(groups)), 1, 1), 128 * (groups + 1), y=y, scale=size**-0.5,
            q=device.tensor_map(q, 64 * groups, panel), k=device.tensor_map(kv.k, 128, panel),
            v=device.tensor_map(kv.v, 128, panel),
            pos=self.contiguous(pos, "int32"), slot=self.contiguous(kv.slot, "int32"),
            batch=batch, heads=heads, queries=queries, keys=kv.k.shape[1], group=heads // kv.k.shape[2],
        )  # fmt: skip
        return y

    def split_shape(self, heads: int, group: int, keys: int, size: int) -> tuple[int, int, int]:
        """Query heads in a block, its warps, and the blocks along the keys."""
        processors, warps = self.device.processors, 4 if keys * size <= 1 << 16 else 8
        sweeps = ceil_div(keys * size, 1024 * warps)
        if group > 4 or heads * sweeps <= 4 * processors:  # a short cache is read again for each head
            group = 1
        return group, warps, min(sweeps, ceil_div(16 // warps * processors * group, heads))

    def flash_decode(
        self,
        q: Array,
        kv: KV,
        pos: Array | None,
        inv_freq: Array | None = None,
        k: Array | None = None,
        v: Array | None = None,
    ) -> Array:
        batch, queries, heads, size = q.shape
        query_heads = batch * queries * heads
        group, warps, splits = self.split_shape(query_heads, heads // kv.k.shape[2], kv.k.shape[1], size)
        launch = self.kernel(
            "flash_decode",
            SIZE=size,
            FRESH=k is not None,
            ROTATE=inv_freq is not None,
            GROUP=group,
            WARPS=warps,
        )
        partials = self.xp.empty(query_heads * splits * (size + 2), self.wide) if splits > 1 else None
        return self.launch_attention(
            launch, (splits, heads // group, batch * queries), warps, q, kv, pos,
            new_k=k, new_v=v, inv_freq=inv_freq, partials=partials, arrivals=self.arrivals,
        )  # fmt: skip

    def launch_attention(
        self,
        launch: Callable[..., None],
        grid: Grid,
        warps: int,
        q: Array,
        kv: KV,
        pos: Array | None,
        **more: Any,
    ) -> Array:
        batch, queries, heads, size = q.shape
        y = self.xp.empty((batch, queries, heads * size), self.dtype)
        launch(
            grid, 32 * warps, q=q, k=kv.k, v=kv.v, y=y, scale=size**-0.5, **more,
            pos=self.contiguous(pos, "int32"), slot=self.contiguous(kv.slot, "int32"),
            queries=queries, keys=kv.k.shape[1], group=heads // kv.k.shape[2],
        )  # fmt: skip
        return y
