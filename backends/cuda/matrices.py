"""Launches of the kernels for embeddings, norms and matmuls."""

from itertools import pairwise
from typing import Any

from refimpl.reference.arrays import Array
from refimpl.reference.weights import Activation, LayerNorm, Linear, Norm, RMSNorm

from .device import Scales
from .kernel_ops import KernelOps, ceil_div

ACTS = {None: 0, "gelu": 1, "relu": 2, "silu": 3, "swiglu": 4}  # as in common.cuh
NORMS = {type(None): 0, LayerNorm: 1, RMSNorm: 2}
GEMV_ROWS = 32  # more go to cuBLAS
GEMV_ROWS_INT8 = 128  # which needs the matrix widened first
HOPPER_ROWS = 512  # fewer never go to our matmul for Hopper
WIDEST_NORM = 8192


class MatrixOps(KernelOps):
    always_hopper_matmul = False  # its forms for fp8 and for a residual have not run on a card

    def embed(self, ids: Array, table: Linear, residual: Array | None = None) -> Array:
        if table.weight.shape[1] % 8:
            return self.reference.embed(ids, table, residual)
        return self.gather_rows(self.contiguous(ids, "int32"), ids.shape, table, residual)

    def gather_rows(
        self, ids: Array | None, shape: tuple[int, ...], w: Linear, residual: Array | None
    ) -> Array:
        width = w.weight.shape[1]
        y = self.xp.empty((*shape, width), self.dtype)
        launch = self.kernel("embed", INT8=w.scale is not None)
        residual = self.contiguous(residual)
        launch(
            (y.size // width, 1, 1),
            128,
            ids=ids,
            table=w.weight,
            scale=w.scale,
            residual=residual,
            y=y,
            width=width,
        )
        return y

    def linear(
        self, x: Array, w: Linear, act: Activation | None = None, residual: Array | None = None
    ) -> Array:
        return self.project(x, None, w, act, residual, self.dtype)

    def norm_linear(self, x: Array, norm: Norm, w: Linear, act: Activation | None = None) -> Array:
        return self.project(x, norm, w, act, None, self.dtype)

    def logits(self, x: Array, norm: Norm, head: Linear) -> Array:
        return self.project(x, norm, head, None, None, self.wide)

    def project(
        self,
        x: Array,
        norm: Norm | None,
        w: Linear,
        act: Activation | None,
        residual: Array | None,
        dtype: Any,
    ) -> Array:
        """act(norm(x) W^T + bias) + residual"""
        (height, inputs), int8 = w.weight.shape, w.scale is not None
        rows, outputs = x.size // inputs, height // 2 if act == "swiglu" else height
        x, residual = self.contiguous(x), self.contiguous(residual)
        if rows <= (GEMV_ROWS_INT8 if int8 else GEMV_ROWS) and inputs % (64 if int8 else 32) == 0:
            if norm is not None and inputs > 5120:  # its gains would not fit in shared memory
                x, norm = self.norm(x, norm), None
            y = self.xp.empty((*x.shape[:-1], outputs), dtype)
            self.gemv(x, norm, w, act, residual, y)
            return y
        if norm is not None:
            x = self.norm(x, norm)
        if (
            inputs % 8
            or (act and (outputs % 8 or residual is not None))
            or (dtype == self.wide and w.bias is not None)
        ):
            return self.reference.linear(x, w, act, residual).astype(dtype, copy=False)
        weight = self.gather_rows(None, (height,), w, None) if int8 else w.weight
        if dtype == self.wide:
            return self.wide_matmul(x, weight)
        y = self.xp.empty((*x.shape[:-1], height), dtype)
        if self.uses_hopper_matmul(rows, height, act, False):
            return self.hopper_matmul(x, weight, w.bias, act, residual, y)
        self.device.matmul(x, weight, w.bias, residual, y)
        return self.activated(y, act)

    def wide_matmul(self, x: Array, weight: Array) -> Array:
        """Logits. cuBLAS is slow unless their rows are multiples of 8, so the last few columns come apart."""
        height, edge = len(weight), len(weight) // 8 * 8
        y = self.xp.empty((*x.shape[:-1], ceil_div(height, 8) * 8), self.wide)
        for start, stop in pairwise(sorted({0, edge, height})):
            self.device.matmul(x, weight[start:stop], None, None, y[..., start:stop])
        return y[..., :height]

    def uses_hopper_matmul(self, rows: int, outputs: int, act: Activation | None, fp8: bool) -> bool:
        """In 16 bits it is level with cuBLAS, so it gains only where it saves the activation's pass."""
        covered = self.on_hopper and act != "swiglu" and outputs % 8 == 0 and rows > HOPPER_ROWS
        return covered and (self.always_hopper_matmul or (act is not None and not fp8))

    def hopper_matmul(
        self, x: Array, weight: Array, bias: Array | None, act: Activation | None, residual: Array | None,
        y: Array, scales: Scales = None,
    ) -> Array:  # fmt: skip
        device, cluster = self.device, self.device.cluster_size
        x, weight = (m.reshape(1, -1, 1, m.shape[-1]).view("uint16") for m in (x, weight))
        launch = self.kernel(
            "hopper_matmul", HOPPER=True, ACT=ACTS[act], RESIDUAL=residual is not None,
            FP8=scales is not None, CLUSTER=cluster, SHARED=209 << 10,
        )  # fmt: skip
        launch(
            (device.processors // cluster * cluster, 1, 1), 384, bias=bias, residual=residual, y=y,
            x=device.tensor_map(x, 128, 128), weight=device.tensor_map(weight, 256 // cluster, 128),
            row_scale=scales and scales[0], column_scale=scales and scales[1],
            rows=x.shape[1], outputs=weight.shape[1], inputs=x.shape[3],
        )  # fmt: skip
        return y

    def activated(self, x: Array, act: Activation | None) -> Array:
        """It may overwrite x."""
        if act is None:
            return x
        y = self.xp.empty((*x.shape[:-1], x.shape[-1] // 2), x.dtype) if act == "swiglu" else x
        launch = self.kernel("activate", ACT=ACTS[act])
        launch((ceil_div(y.size, 4096), 1, 1), 256, x=x, y=y, size=y.size, width=y.shape[-1])
        return y

    def conv1d(self, x: Array, w: Linear, stride: int = 1, act: Activation | None = None) -> Array:
        (batch, length, channels), width = x.shape, w.weight.shape[1]
        if channels % 8:
            return super().conv1d(x, w, stride, act)
        columns = self.xp.empty((batch, ceil_div(length, stride), width), self.dtype)
        self.kernel("im2col")(
            (columns.shape[1], batch, 1), 128, x=self.contiguous(x), y=columns,
            length=length, channels=channels, taps=width // channels, stride=stride,
        )  # fmt: skip
        return self.linear(columns, w, act)

    def gemv_warps(self, blocks: int, row_bytes: int, tiles: int) -> int:
        """Small blocks waste least on starting and ending, but a small matrix needs more loads in flight."""
        if blocks > 1.6 * self.device.processors:
            return 4
        return 16 if blocks < self.device.processors and row_bytes >= 4096 and tiles == 1 else 8

    def gemv(
        self, x: Array, norm: Norm | None, w: Linear, act: Activation | None, residual: Array | None, y: Array
    ) -> None:
        inputs, outputs = x.shape[-1], y.shape[-1]
        rows = x.size // inputs
        tiles, blocks = min(ceil_div(rows, 8), 4), ceil_div(outputs, 8 if act == "swiglu" else 16)
        warps = self.gemv_warps(blocks, inputs * w.weight.itemsize, tiles)
        launch = self.kernel(
            "gemv", K=inputs, INT8=w.scale is not None, NORM=NORMS[type(norm)], ACT=ACTS[act],
            WIDE=y.itemsize == 4, TILES=tiles, WARPS=warps,
        )  # fmt: skip
        launch(
            (ceil_div(rows, 8 * tiles), blocks, 1), 32 * warps, x=x, weight=w.weight, scale=w.scale,
            bias=w.bias, residual=residual, y=y, rows=rows, outputs=outputs, **norm_arguments(norm),
        )  # fmt: skip

    def norm(self, x: Array, w: Norm) -> Array:
        width = x.shape[-1]
        if width % 8 or width > WIDEST_NORM:
            return (
                self.reference.layer_norm(x, w) if isinstance(w, LayerNorm) else self.reference.rms_norm(x, w)
            )
        y, rows = self.xp.empty(x.shape, self.dtype), x.size // width
        launch = self.kernel("norm", D=width, NORM=NORMS[type(w)], FP8=False, ACT=0)
        launch(
            (ceil_div(rows, 4), 1, 1),
            128,
            x=self.contiguous(x),
            y=y,
            scale=None,
            rows=rows,
            **norm_arguments(w),
        )
        return y

    layer_norm = rms_norm = norm


def norm_arguments(w: Norm | None) -> dict[str, Any]:
    return {"gain": w and w.gain, "shift": getattr(w, "bias", None), "eps": w.eps if w else 0}
