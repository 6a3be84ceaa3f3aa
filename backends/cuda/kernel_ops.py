"""What the cuda backend's ops share: compiled kernels, and the fallback to the reference ops."""

from collections.abc import Callable
from typing import Any, overload

from refimpl.backend import as_dtype
from refimpl.reference.arrays import Array

from .device import Device
from .plain import CupyOps
from .source import HOPPER_NVRTC, packer


class NotCapturable(Exception):
    """A step needs a reference op, and CuPy cannot capture its matmuls."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class KernelOps(CupyOps):
    def __init__(self, device: Device, dtype: str | None, half: str) -> None:
        super().__init__(device, dtype)
        self.dtype, self.bf16 = as_dtype(half), half == "bfloat16"
        self.kernels: dict[object, Any] = {}

    def kernel(self, name: str, **defines: int) -> Callable[..., None]:
        """A launcher, `(grid, threads, **args)`, for the kernel compiled with these constants."""
        key = (name, *defines.values())
        if key not in self.kernels:
            launch = self.device.compile(name, {"BF16": self.bf16, **defines})
            pack = packer(name, self.device.pointer)
            self.kernels[key] = lambda grid, threads, **arguments: launch(grid, threads, pack(**arguments))
        return self.kernels[key]

    @property
    def on_hopper(self) -> bool:
        """Whether the kernels that use Hopper's own instructions can run."""
        return self.device.arch == 90 and self.device.nvrtc >= HOPPER_NVRTC

    @property
    def reference(self) -> Any:
        """For shapes that no kernel covers."""
        if self.device.capturing:
            raise NotCapturable
        return super()

    @overload
    def contiguous(self, x: Array, dtype: object = None) -> Array: ...
    @overload
    def contiguous(self, x: Array | None, dtype: object = None) -> Array | None: ...
    def contiguous(self, x: Array | None, dtype: object = None) -> Array | None:
        """Contiguous and of the right type, as it nearly always is already."""
        return None if x is None else self.xp.ascontiguousarray(x, dtype or self.dtype)
