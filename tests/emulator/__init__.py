"""A host stand-in for a GPU, behind the backend's `Device` seam. It is test equipment, and times nothing.

The kernels' own text is built by g++ and run on fibers. A captured graph replays its launches with the
arguments frozen, as a CUDA graph does, so Python work inside a step is lost here as it is there.
"""

import ctypes
import functools
import hashlib
import os
import platform
import struct
import subprocess
import tempfile
import threading
from contextlib import nullcontext
from pathlib import Path

import ml_dtypes
import numpy as np

from refimpl_backends.cuda.source import program

HERE = Path(__file__).parent
FLAGS = [
    "-std=c++20",
    "-O1",
    "-w",
    "-Wno-psabi",
    "-shared",
    "-fPIC",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
    f"-I{HERE}",
]
FLAGS += ["-mf16c"] * (platform.machine() == "x86_64")
GUARD = 256  # bytes of 0xFF around each buffer: NaN to a stray read, and evidence of a stray write
ONE_GRID = threading.Lock()


def build(source, mode=ctypes.RTLD_LOCAL):
    folder = Path(tempfile.gettempdir(), f"refimpl-emulator-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    everything = source + (HERE / "fibers.h").read_text() + str(FLAGS[:-2])
    library = folder / f"{hashlib.sha256(everything.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", *FLAGS, "-xc++", "-", "-o", partial], input=source, text=True, check=True)
        partial.replace(library)
    return ctypes.CDLL(str(library), mode)


@functools.cache
def fibers():
    library = build((HERE / "fibers.cpp").read_text(), ctypes.RTLD_GLOBAL)
    library.run_grid.restype = ctypes.c_bool
    return library


def emulated_header(name):
    return (HERE / name).with_suffix(".h").read_text()


class GuardedNumpy:
    """numpy, but `empty` is poisoned and fenced, and a graph repeats the functions that it sees."""

    def __init__(self, device):
        self.device, self.recent = device, []

    def __getattr__(self, name):
        function = getattr(np, name)
        if not self.device.capturing or isinstance(function, type):
            return function

        def recorded(*args, **options):
            result = function(*args, **options)
            if result is not args[0]:
                self.device.submit(lambda: np.copyto(result, function(*args, **options)))
            return result

        return recorded

    def asarray(self, x, dtype=None):
        """An upload of a mapped file is aligned, wherever the tensor lay in it."""
        x = np.asarray(x, dtype)
        return x if x.flags.writeable else x.copy()

    def empty(self, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        raw = np.full(size + 2 * GUARD, 0xFF, np.uint8)
        self.recent = [*self.recent[-3:], raw]
        return raw[GUARD : GUARD + size].view(dtype).reshape(shape)

    def check(self):
        for raw in self.recent:
            assert raw[:GUARD].min() == raw[-GUARD:].min() == 0xFF, "a kernel wrote outside its buffer"


class Emulator:
    label, arch, nvrtc, cluster_size, capturing = "host emulator", 90, (13, 0), 1, False

    def __init__(self, processors=8):
        self.xp, self.processors = GuardedNumpy(self), processors
        self.tape, self.held = [], []

    def pointer(self, x):
        if self.capturing:
            self.held.append(x)
        return x.ctypes.data

    def submit(self, work):
        self.tape.append(work) if self.capturing else work()

    def compile(self, name, defines):
        run_grid = fibers().run_grid
        kernel = build(program(name, {"ARCH": self.arch, **defines}, emulated_header))
        most_threads, size = (ctypes.c_int.in_dll(kernel, key).value for key in ("most_threads", "args_size"))

        def run(grid, threads, arguments):
            assert len(arguments) == size and threads == most_threads
            assert min(grid) >= 1 and max(grid[1:]) < 65536
            with ONE_GRID:
                assert run_grid(kernel.entry, arguments, *grid, threads), f"{name}: its threads are stuck"
            self.xp.check()

        return lambda *launch: self.submit(lambda: run(*launch))

    @property
    def scales_rows(self):
        return self.arch == 90

    def matmul(self, x, weight, bias, residual, y, scales=None):
        def run():
            a, b = ((m.view(ml_dtypes.float8_e4m3fn) if scales else m).astype("f") for m in (x, weight))
            result = a @ b.T
            if scales:
                result = (result.reshape(-1, len(b)) * scales[0][:, None] * scales[1]).reshape(y.shape)
            y[...] = sum((part.astype("f") for part in (bias, residual) if part is not None), result)

        assert not scales or (self.arch >= 89 and (self.scales_rows or scales[0].size == scales[1].size == 1))
        assert all(part is None or part.flags.c_contiguous for part in (x, weight, bias, residual))
        self.submit(run)

    def tensor_map(self, x, positions, panel):
        assert not any(n % 16 for n in (self.pointer(x), *x.strides[:3])) and positions <= 256
        return struct.pack("10q", self.pointer(x), *x.shape, *x.strides[:3], positions, panel)

    def capture_graph(self, step):
        self.tape, self.held, self.capturing = (tape := []), (held := []), True
        try:
            result = step()
        finally:
            self.capturing = False

        def replay(held=held):
            for work in tape:
                work()
            return result

        return replay

    def download(self, x, out=None):
        assert not self.capturing
        if out is None:
            return np.array(x)
        assert (out.shape, out.dtype) == (x.shape, x.dtype) and out.flags.c_contiguous  # as CuPy insists
        out[...] = x
        return out

    def start_download(self, x):
        result = self.download(x)
        return lambda: result

    def describe(self):
        return {"card": self.label}

    def free_memory(self):
        return 4 << 30

    def reserve(self, size):
        return nullcontext()

    def current(self):
        return nullcontext()
