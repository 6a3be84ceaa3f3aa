"""`dtype="fp8"`: rows are quantised by the norm kernel, and multiplied by cuBLASLt.

No other dtype reaches these kernels, since older cards lack their instructions.
"""

from typing import Any

from refimpl.reference.arrays import Array
from refimpl.reference.weights import Activation, Linear, Norm

from .device import Device
from .kernel_ops import ceil_div
from .matrices import ACTS, NORMS, WIDEST_NORM, MatrixOps, norm_arguments

SHRINK = 2.0**-8  # on both sides of an unscaled product, so that 8,192 times 448 squared fits float16


class Fp8Ops(MatrixOps):
    def __init__(self, device: Device, dtype: str | None, half: str) -> None:
        super().__init__(device, dtype, half)
        with self.active():
            self.shrink = self.xp.full(1, SHRINK, self.wide)

    def convert_fp8(self, x: Array, dtype: Any) -> Array:
        """uint8 stands for E4M3, on either side."""
        x, y = x if x.itemsize == 1 else self.contiguous(x), self.xp.empty(x.shape, dtype)
        launch = self.kernel("convert_fp8", FROM_FP8=x.itemsize == 1, TO_FP8=y.itemsize == 1)
        launch((ceil_div(x.size, 2048), 1, 1), 256, x=x, y=y, size=x.size)
        return y

    def round_to_fp8(self, x: Array) -> Array:
        if x.size % 8 or self.storage != "fp8":
            return self.reference.round_to_fp8(x)
        return self.convert_fp8(x, self.dtype)

    def covers(self, w: Linear) -> bool:
        outputs, inputs = w.weight.shape
        fp8 = self.storage == "fp8" and w.weight.dtype == "uint8"
        return fp8 and inputs % 16 == outputs % 16 == 0 and inputs <= WIDEST_NORM

    def feed_forward(self, x: Array, norm: Norm, up: Linear, act: Activation, down: Linear) -> Array:
        """The activation is applied in the pass that quantises the second matmul's rows."""
        if act == "swiglu" or not self.covers(down):
            return super().feed_forward(x, norm, up, act, down)
        return self.fp8_matmul(*self.quantised(self.norm_linear(x, norm, up), None, act), down, None, x)

    def project(
        self,
        x: Array,
        norm: Norm | None,
        w: Linear,
        act: Activation | None,
        residual: Array | None,
        dtype: Any,
    ) -> Array:
        if w.weight.dtype != "uint8":
            return super().project(x, norm, w, act, residual, dtype)
        if not self.covers(w) or act == "swiglu" or (act and residual is not None) or dtype != self.dtype:
            y = self.reference.linear(x if norm is None else self.norm(x, norm), w, act, residual)
            return y.astype(dtype, copy=False)
        return self.fp8_matmul(*self.quantised(x, norm, None), w, act, residual)

    def quantised(self, x: Array, norm: Norm | None, act: Activation | None) -> tuple[Array, Array]:
        """norm(act(x)) in E4M3, and the scale of each row."""
        rows = x.size // x.shape[-1]
        bits, scale = self.xp.empty(x.shape, "uint8"), self.xp.empty(rows, self.wide)
        self.kernel("norm", D=x.shape[-1], NORM=NORMS[type(norm)], FP8=True, ACT=ACTS[act])(
            (ceil_div(rows, 4), 1, 1), 128, x=self.contiguous(x), y=bits, scale=scale, rows=rows,
            **norm_arguments(norm),
        )  # fmt: skip
        return bits, scale

    def fp8_matmul(
        self, bits: Array, scale: Array, w: Linear, act: Activation | None, residual: Array | None
    ) -> Array:
        assert w.scale is not None
        y, residual = self.xp.empty((*bits.shape[:-1], len(w.weight)), self.dtype), self.contiguous(residual)
        if self.uses_hopper_matmul(len(scale), len(w.weight), act, True):
            return self.hopper_matmul(bits, w.weight, w.bias, act, residual, y, (scale, w.scale))
        if self.device.scales_rows:
            self.device.matmul(bits, w.weight, w.bias, residual, y, (scale, w.scale))
            return self.activated(y, act)
        self.device.matmul(bits, w.weight, None, None, y, (self.shrink, self.shrink))
        self.kernel("rescale", ACT=ACTS[act])(
            (len(scale), 1, 1), 128, y=y, bias=w.bias, residual=residual,
            row_scale=scale, column_scale=w.scale, width=len(w.weight), factor=SHRINK**-2,
        )  # fmt: skip
        return y
