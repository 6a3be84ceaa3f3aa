"""The GPU backends: `cupy` runs the reference ops on CuPy's arrays, and `cuda` runs fused kernels."""

import ctypes

from refimpl.backend import Ops
from refimpl.errors import BackendError
from refimpl.registry import NoGpuError

from .device import CudaDevice, driver
from .fused import CudaOps
from .plain import CupyOps

OLDEST = 75  # the T4


def open_device(index: int | None) -> CudaDevice:
    """The driver is asked first, so that a machine without a GPU never waits for CuPy's import."""
    count, version = ctypes.c_int(), ctypes.c_int()
    try:
        status = driver().cuInit(0) or driver().cuDeviceGetCount(ctypes.byref(count))
    except OSError as error:
        raise NoGpuError(
            "no NVIDIA driver was found; a GPU backend needs a card, its driver, and this package "
            "installed with the cuda13 or cuda12 extra (pip install '.[cuda13]')"
        ) from error
    if status in (34, 100):  # a stub library, or no device
        raise NoGpuError("the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if status:
        raise BackendError(f"the NVIDIA driver does not start (CUDA error {status}); check nvidia-smi")
    if (index or 0) >= count.value:
        raise BackendError(f"there is no card {index}; this machine has cards 0 to {count.value - 1}")
    driver().cuDriverGetVersion(ctypes.byref(version))
    if (major := min(version.value // 1000, 13)) < 12:
        raise BackendError("the NVIDIA driver is too old; install version 525 or later")
    try:
        card = CudaDevice(index or 0)
        if card.arch >= OLDEST:
            card.check()
    except (ImportError, RuntimeError, OSError) as error:
        cause = next((line for line in str(error).splitlines() if line.strip("= ")), "")
        raise BackendError(
            f"CuPy cannot use the GPU ({cause}); install this package with the cuda{major} extra "
            f"(pip install '.[cuda{major}]')"
        ) from error
    if card.arch < OLDEST:
        raise BackendError(f"the {card.label} is too old: compute capability 7.5 (T4) or later is needed")
    return card


def open_cupy(dtype: str | None, half: str, card: int | None) -> Ops:
    return CupyOps(open_device(card), dtype)


def open_cuda(dtype: str | None, half: str, card: int | None) -> Ops:
    if dtype in ("float32", "float64"):  # the kernels are 16-bit
        return open_cupy(dtype, half, card)
    device = open_device(card)
    if device.arch < 80:
        if dtype == "bfloat16":
            raise BackendError(f"the {device.label} has no bfloat16; use dtype float16")
        half = "float16"
    return CudaOps(device, dtype, half if dtype in (None, "int8") else dtype)
