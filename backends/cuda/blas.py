"""Large matmuls through cuBLASLt, which adds bias and residual itself and can be captured in a graph.

CuPy wraps only the older cuBLAS, and refuses it during capture.
"""

import ctypes
import weakref
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

from refimpl.errors import BackendError

TYPES = {"float32": 0, "float16": 2, "bfloat16": 14, "uint8": 28}  # cudaDataType; uint8 holds E4M3
COMPUTE_32F, TRANSPOSE, WITH_BIAS, SUM_IN_COMPUTE_TYPE = 68, 1, 4, 2
DESC_TRANSA, DESC_EPILOGUE, DESC_BIAS, DESC_FAST_ACCUM = 3, 7, 8, 25
DESC_A_SCALE, DESC_B_SCALE, DESC_SCALE_MODES, SCALE_OUTER_VECTOR = 17, 18, (31, 32), 3
FIRST_WITH_ROW_SCALES = 120900  # version 12.9, and only on Hopper
PREF_WORKSPACE, PREF_REDUCTION, PREF_ALIGNMENTS = 1, 3, (5, 6, 7, 8)
WORKSPACE = 32 << 20
ONE, ZERO = byref(c_float(1)), byref(c_float(0))


@cache
def library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    loaded = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    loaded.cublasLtMatmul.argtypes = [c_void_p] * 14 + [c_size_t, c_void_p]
    return loaded


def check(status: int) -> None:
    if status:
        raise (
            MemoryError("in cuBLAS") if status == 3 else BackendError(f"cuBLASLt failed with status {status}")
        )


@cache
def handle(card: int) -> c_void_p:
    """For the current card. It is never destroyed, since that would ruin any graph capture under way."""
    check(library().cublasLtCreate(byref(blas := c_void_p())))
    return blas


def create(owner: object, kind: str, *arguments: object) -> c_void_p:
    """A cuBLASLt object that lives as long as its owner."""
    handle = c_void_p()
    check(getattr(library(), f"cublasLt{kind}Create")(byref(handle), *arguments))
    weakref.finalize(owner, getattr(library(), f"cublasLt{kind}Destroy"), handle).atexit = False
    return handle


def assign(handle: c_void_p, kind: str, attribute: int, value: Any) -> None:
    setter = getattr(library(), f"cublasLt{kind}SetAttribute")
    check(setter(handle, attribute, byref(value), c_size_t(ctypes.sizeof(value))))


class Plan:
    """y = x W^T for one shape. cuBLAS is column-major, so it computes y^T = (W^T)^T x^T, and A is W."""

    def __init__(
        self, blas: c_void_p, rows: int, outputs: int, inputs: int, half: Any, out: Any, bias: bool,
        row_scales: bool, pitch: int,
    ) -> None:  # fmt: skip
        def layout(dtype: Any, height: int, width: int, pitch: int) -> c_void_p:
            return create(
                self, "MatrixLayout", TYPES[dtype.name], c_uint64(height), c_uint64(width), c_int64(pitch)
            )

        self.blas, self.matmul = blas, create(self, "MatmulDesc", COMPUTE_32F, TYPES["float32"])
        assign(self.matmul, "MatmulDesc", DESC_TRANSA, c_int(TRANSPOSE))
        if bias:
            assign(self.matmul, "MatmulDesc", DESC_EPILOGUE, c_int(WITH_BIAS))
        for operand in DESC_SCALE_MODES if row_scales else ():
            assign(self.matmul, "MatmulDesc", operand, c_int(SCALE_OUTER_VECTOR))
        if half.itemsize == 1:  # sums then err by up to 0.1 %, a fortieth of what rounding to fp8 does
            assign(self.matmul, "MatmulDesc", DESC_FAST_ACCUM, ctypes.c_int8(1))
        self.w, self.x, self.y = (
            layout(half, inputs, outputs, inputs),
            layout(half, inputs, rows, inputs),
            layout(out, outputs, rows, pitch),
        )
        self.shape, self.algorithm = f"[{rows}, {inputs}] by [{inputs}, {outputs}] in {half.name}", None

    def find_algorithm(self) -> Any:
        preference = create(self, "MatmulPreference")
        assign(preference, "MatmulPreference", PREF_WORKSPACE, c_uint64(WORKSPACE))
        assign(preference, "MatmulPreference", PREF_REDUCTION, c_int(SUM_IN_COMPUTE_TYPE))
        for operand in PREF_ALIGNMENTS:
            assign(preference, "MatmulPreference", operand, c_int(16))
        algorithm, found = (c_uint64 * 12)(), c_int()
        layouts = self.w, self.x, self.y, self.y
        search = library().cublasLtMatmulAlgoGetHeuristic
        check(search(self.blas, self.matmul, *layouts, preference, 1, algorithm, byref(found)))
        if not found.value:
            raise BackendError(f"cuBLASLt has no algorithm to multiply {self.shape}; try the cupy backend")
        return algorithm

    def __call__(
        self, x: int, w: int, bias: int, residual: int, y: int, workspace: int, stream: int,
        scales: tuple[int, ...] | None = None,
    ) -> None:  # fmt: skip
        """The arguments are addresses. `scales` are those of x and of w."""
        for operand, scale in zip((DESC_B_SCALE, DESC_A_SCALE), scales or ()):
            assign(self.matmul, "MatmulDesc", operand, c_void_p(scale))
        self.algorithm = self.algorithm or self.find_algorithm()  # the search wants the scales to be set
        if bias:
            assign(self.matmul, "MatmulDesc", DESC_BIAS, c_void_p(bias))
        operands = ONE, w, self.w, x, self.x, ONE if residual else ZERO, residual or y, self.y, y, self.y
        check(
            library().cublasLtMatmul(
                self.blas, self.matmul, *operands, self.algorithm, workspace, WORKSPACE, stream
            )
        )
