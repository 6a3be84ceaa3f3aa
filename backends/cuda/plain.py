"""The `cupy` backend: the reference ops, unchanged, on a card's arrays."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from refimpl.backend import Ops, as_dtype
from refimpl.errors import BackendError
from refimpl.reference.arrays import Array

from .device import Device

ADVICE = "try dtype int8, a smaller batch size, shorter input or a smaller model"


class CupyOps(Ops):
    name = "cupy"
    on_gpu = True
    steps_per_sync = 8
    passes_in_flight = 12
    prefill_chunk_size = 2048

    def __init__(self, device: Device, dtype: str | None = None) -> None:
        super().__init__(dtype)
        self.device, self.xp = device, device.xp
        if dtype in ("float16", "bfloat16"):
            self.dtype = as_dtype(dtype)

    def for_vad(self) -> Ops:
        return CupyOps(self.device, "float32")

    def to_numpy(self, x: Array) -> np.ndarray[Any, Any]:
        return self.device.download(x)

    def start_download(self, x: Array) -> Callable[[], Array]:
        return self.device.start_download(x)

    def copy_to(self, out: np.ndarray[Any, Any], x: Array) -> None:
        """Fresh pages take longer to fault in than to fill, so that is done while the card still works."""
        out.reshape(-1)[:: mmap.PAGESIZE // out.itemsize] = 0
        self.device.download(x, out)

    def describe(self) -> dict[str, object]:
        return {**super().describe(), **self.device.describe()}

    def spare_memory(self) -> int:
        return max(self.device.free_memory() - (1 << 30), 0) // 2  # growing a cache holds two at once

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.lock, self.device.current():
            try:
                yield
            except MemoryError as error:
                free = self.device.free_memory() / 1e9
                raise BackendError(
                    f"out of GPU memory, with {free:.1f} GB free: {error} To fit, {ADVICE}"
                ) from error

    @contextmanager
    def loading(self, parameters: int) -> Iterator[None]:
        size = parameters * (1 if self.storage in ("int8", "fp8") else self.dtype.itemsize)
        with self.active():
            if size > (free := self.device.free_memory()):
                raise BackendError(
                    f"the weights need {size / 1e9:.1f} GB of GPU memory and {free / 1e9:.1f} GB are free; "
                    "try dtype int8, a smaller model or the cpu backend"
                )
            with self.device.reserve(size):
                yield
