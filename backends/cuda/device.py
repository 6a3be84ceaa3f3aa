"""The seam between the backend and a card: arrays, kernel launches, large matmuls and graph capture.

The tests put a host emulator behind the same seam.
"""

import ctypes
import gc
import struct
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property, lru_cache, partial
from operator import attrgetter
from typing import Any, Protocol, TypeVar

import numpy as np

from refimpl.errors import BackendError
from refimpl.reference.arrays import Array

from . import blas
from .source import options, program

R = TypeVar("R")
Grid = tuple[int, int, int]
Launch = Callable[[Grid, int, bytes], None]  # blocks, threads, and the kernel's Args
Scales = tuple[Array, Array] | None  # of x and of the weight in fp8: one for each row, or one for all
OVERLAP = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
CONFIG = struct.Struct("7IPPI0P")  # CUlaunchConfig


class Device(Protocol):
    xp: Any  # cupy
    label: str
    arch: int  # compute capability, such as 90
    processors: int
    cluster_size: int  # blocks that share their loads, on Hopper
    capturing: bool
    pointer: Callable[[Array], int]

    @property
    def nvrtc(self) -> tuple[int, int]: ...  # its version
    @property
    def scales_rows(self) -> bool: ...  # whether an fp8 matmul can have a scale for each row
    def compile(self, name: str, defines: Mapping[str, int]) -> Launch: ...
    def matmul(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        residual: Array | None,
        y: Array,
        scales: Scales = None,
    ) -> None: ...
    def tensor_map(self, x: Array, positions: int, panel: int) -> bytes: ...
    def capture_graph(self, step: Callable[[], R]) -> Callable[[], R]: ...
    def download(self, x: Array, out: Array | None = None) -> Array: ...
    def start_download(self, x: Array) -> Callable[[], Array]: ...
    def describe(self) -> dict[str, object]: ...
    def free_memory(self) -> int: ...
    def reserve(self, size: int) -> AbstractContextManager[None]: ...
    def current(self) -> AbstractContextManager[None]: ...


@cache
def driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@lru_cache(1024)
def encode_tensor_map(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], positions: int, panel: int
) -> bytes:
    def listed(kind: Any, values: tuple[int, ...]) -> Any:
        return (kind * len(values))(*reversed(values))

    memory = ctypes.create_string_buffer(128 + 64)
    aligned = ctypes.addressof(memory) + -ctypes.addressof(memory) % 64
    uint16, swizzle, l2_lines_of_128 = 1, {32: 1, 128: 3}[panel], 2
    status = driver().cuTensorMapEncodeTiled(
        ctypes.c_void_p(aligned), uint16, 4, ctypes.c_void_p(address),
        listed(ctypes.c_uint64, shape), listed(ctypes.c_uint64, strides[:3]),
        listed(ctypes.c_uint32, (1, positions, 1, panel // 2)), listed(ctypes.c_uint32, (1, 1, 1, 1)),
        0, swizzle, l2_lines_of_128, 0,
    )  # fmt: skip
    if status:
        raise BackendError(f"no tensor map could be made of {list(shape)}: CUDA error {status}")
    return ctypes.string_at(aligned, 128)


class CudaDevice:
    """One GPU, with a stream of its own."""

    pointer: Callable[[Array], int] = attrgetter("data.ptr")
    cluster_size = 2

    def __init__(self, index: int) -> None:
        import cupy

        self.xp, self.cuda, self.device = cupy, cupy.cuda, cupy.cuda.Device(index)
        properties = self.cuda.runtime.getDeviceProperties(index)
        self.label, self.processors = properties["name"].decode(), properties["multiProcessorCount"]
        self.arch = 10 * properties["major"] + properties["minor"]
        self.pool, self.capturing = cupy.get_default_memory_pool(), False
        with self.device:
            self.stream = self.cuda.Stream(non_blocking=True)
        self.overlap = ctypes.create_string_buffer(struct.pack("i4xi", OVERLAP, 1), 72)
        self.can_overlap = self.cuda.runtime.driverGetVersion() >= 12030  # inside a graph

    @cached_property
    def nvrtc(self) -> tuple[int, int]:
        return self.cuda.nvrtc.getVersion()

    def cuda_versions(self) -> dict[str, int]:
        """Each library's major version. This loads them, so a missing one fails now and not mid-model."""
        return {
            "CuPy": self.cuda.driver.get_build_version() // 1000,
            "NVRTC": self.nvrtc[0],
            "cuBLAS": blas.library().cublasLtGetCudartVersion() // 1000,
        }

    def compile(self, name: str, defines: Mapping[str, int]) -> Launch:
        source = f"#define kernel {name}_kernel\n" + program(name, {"ARCH": self.arch, **defines})
        raw, shared = self.xp.RawKernel(source, f"{name}_kernel", options(defines)), defines.get("SHARED", 0)
        if shared:
            raw.max_dynamic_shared_size_bytes = shared
        kernel = raw.kernel
        start, overlap = driver().cuLaunchKernelEx, ctypes.addressof(self.overlap)

        def launch(grid: Grid, threads: int, arguments: bytes) -> None:
            early = self.capturing and self.arch >= 90 and self.can_overlap
            config = CONFIG.pack(*grid, threads, 1, 1, shared, self.stream.ptr, overlap, early)
            status = start(
                config, ctypes.c_void_p(kernel.ptr), ctypes.byref(ctypes.c_char_p(arguments)), None
            )
            if status:
                raise BackendError(f"the {name} kernel did not start: CUDA error {status}")

        return launch

    @cached_property
    def planner(self) -> tuple[Callable[..., Any], Array]:
        plan = lru_cache(256)(partial(blas.Plan, blas.handle(self.device.id)))
        return plan, self.xp.empty(blas.WORKSPACE, "uint8")

    @cached_property
    def scales_rows(self) -> bool:
        return self.arch == 90 and blas.library().cublasLtGetVersion() >= blas.FIRST_WITH_ROW_SCALES

    def matmul(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        residual: Array | None,
        y: Array,
        scales: Scales = None,
    ) -> None:
        plan, workspace = self.planner
        outputs, inputs = weight.shape
        by_row = scales is not None and scales[1].size > 1
        pitch = y.strides[-2] // y.itemsize
        run = plan(x.size // inputs, outputs, inputs, x.dtype, y.dtype, bias is not None, by_row, pitch)
        pointers = [0 if a is None else self.pointer(a) for a in (x, weight, bias, residual, y, workspace)]
        run(*pointers, self.stream.ptr, scales and tuple(map(self.pointer, scales)))

    def tensor_map(self, x: Array, positions: int, panel: int) -> bytes:
        """For Hopper's TMA, which copies boxes of so many positions by `panel` bytes out of [B,T,H,d]."""
        return encode_tensor_map(self.pointer(x), x.shape, x.strides, positions, panel)

    def capture_graph(self, step: Callable[[], R]) -> Callable[[], R]:
        """`step` as a CUDA graph. Nothing runs until the result is called."""
        # A graph keeps no references, so its temporaries come from a pool that lives as long as it does.
        private = self.cuda.MemoryPool(self.pool.malloc)
        collecting = gc.isenabled()
        gc.disable()  # freeing another model's memory or graphs meanwhile could ruin the capture
        self.stream.begin_capture()
        self.capturing = True
        try:
            with self.cuda.using_allocator(private.malloc):
                result = step()
        finally:
            self.capturing = False
            if collecting:
                gc.enable()
            graph = self.stream.end_capture()

        def replay(held: object = private) -> R:
            graph.launch(self.stream)
            return result

        return replay

    def download(self, x: Array, out: Array | None = None) -> Array:
        return self.xp.asnumpy(x, self.stream, out=out)

    def start_download(self, x: Array) -> Callable[[], Array]:
        pinned = np.frombuffer(self.cuda.alloc_pinned_memory(x.nbytes), x.dtype, x.size).reshape(x.shape)
        self.xp.asnumpy(x, self.stream, out=pinned, blocking=False)
        event = self.stream.record()

        def wait() -> Array:
            event.synchronize()
            return pinned

        weakref.finalize(wait, lambda _: event.synchronize(), pinned).atexit = False  # even if abandoned
        return wait

    def describe(self) -> dict[str, object]:
        with self.device:
            free, total = self.device.mem_info
        return {
            "card": self.label,
            "compute_capability": self.arch / 10,
            "card_memory_gb": round(total / 1e9, 1),
            "card_memory_in_use_gb": round((total - free) / 1e9, 2),
            "cupy": self.xp.__version__,
            "nvrtc": "{}.{}".format(*self.nvrtc),
        }

    def free_memory(self) -> int:
        with self.device:
            return self.device.mem_info[0] + self.pool.free_bytes()

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        """One block for all the weights: cudaMalloc would round each matrix up to 2 MB."""
        self.pool.malloc(size)
        yield
        self.stream.synchronize()
        self.pool.free_all_blocks()

    @contextmanager
    def current(self) -> Iterator[None]:
        with self.device, self.stream:
            self.cuda.runtime.setDevice(self.device.id)  # gives a new thread the context that launches need
            yield
