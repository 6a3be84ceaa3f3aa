"""The GPU backends: `cupy` runs the reference ops on CuPy's arrays, and `cuda` runs fused kernels."""

import ctypes
from threading import Thread

from refimpl.backend import Ops
from refimpl.errors import BackendError
from refimpl.registry import NoGpuError

from .device import CudaDevice, driver
from .fused import CudaOps
from .plain import CupyOps
from .vad import RecurrenceOps

OLDEST, OLDEST_WITH_FP8 = 75, 89  # the T4, and Ada
FP8_NVRTC = (12, 4)  # 12.0 lacks Ada's conversion instruction
BLACKWELL, BLACKWELL_NVRTC = 100, (12, 8)
# The two CuPys overwrite each other's files, and CUDA 13's libraries are loaded in preference to 12's.
CONFLICTS = {
    12: "cupy-cuda12x cupy-cuda13x nvidia-cublas nvidia-cuda-nvrtc nvidia-cuda-runtime",
    13: "cupy-cuda12x cupy-cuda13x",
}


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
    # Making the context takes as long as importing CuPy, and frees the GIL.
    context = Thread(
        target=driver().cuDevicePrimaryCtxRetain, args=(ctypes.byref(ctypes.c_void_p()), index or 0)
    )
    context.start()
    advice = f"run `pip uninstall -y {CONFLICTS[major]}`, then `pip install '.[cuda{major}]'`"
    try:
        card = CudaDevice(index or 0)
        versions = card.cuda_versions() if card.arch >= OLDEST else {}
    except (ImportError, RuntimeError, OSError) as error:
        cause = next((line for line in str(error).splitlines() if line.strip("= ")), "")
        raise BackendError(f"CuPy cannot use the GPU ({cause}); {advice}") from error
    finally:
        context.join()
    if card.arch < OLDEST:
        raise BackendError(f"the {card.label} is too old: compute capability 7.5 (T4) or later is needed")
    if len(set(versions.values())) > 1:
        found = ", ".join(f"{name} is for CUDA {number}" for name, number in versions.items())
        raise BackendError(f"the CUDA libraries are mixed ({found}); {advice}")
    if card.arch >= BLACKWELL and card.nvrtc < BLACKWELL_NVRTC:
        raise BackendError(f"the {card.label} needs NVRTC 12.8 or later; {advice}")
    return card


def open_cupy(dtype: str | None, half: str, card: int | None) -> Ops:
    return CupyOps(open_device(card), dtype)


def open_cuda(dtype: str | None, half: str, card: int | None) -> Ops:
    if dtype == "float64":
        return open_cupy(dtype, half, card)
    device = open_device(card)
    if dtype == "float32":  # every other kernel is 16-bit
        return RecurrenceOps(device, dtype, dtype)
    if dtype == "fp8" and device.arch < OLDEST_WITH_FP8:
        raise BackendError(
            f"the {device.label} has no fp8, which needs compute capability 8.9 (L4, RTX 40, H100) or later; "
            "use dtype int8 or float16"
        )
    if dtype == "fp8" and device.nvrtc < FP8_NVRTC:
        raise BackendError("fp8 needs NVRTC 12.4 or later; run `pip install -U nvidia-cuda-nvrtc-cu12`")
    if device.arch < 80:
        if dtype == "bfloat16":
            raise BackendError(f"the {device.label} has no bfloat16; use dtype float16")
        half = "float16"
    return CudaOps(device, dtype, half if dtype in (None, "int8", "fp8") else dtype)
