"""`linear`, in the matmul form that suits the number of rows.

Many rows are bound by arithmetic, and go to BLAS in large tiles. Few rows are bound by reading the
weights, where BLAS loses most of its time repacking them, so they use forms that it does not repack.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from refimpl.reference.arrays import Array
from refimpl.reference.weights import Activation, Linear

from .buffers import empty
from .elementwise import PIECE, activate, fp8_rows, widen
from .threads import blas, pool, shares, spans

FEW = 40  # rows: eight windows of five beams
SMALL = 1_000_000  # multiplications; OpenBLAS's bound on a small product
TILE_ROWS = 750
TILE = 1 << 21  # weights that a thread widens at once for many rows
CACHED = 1 << 17  # and for few rows: this many stay in a core's cache


@cache
def has_small_kernels() -> bool:
    """OpenBLAS on AVX-512 multiplies small matrices without repacking them."""
    kinds = {library.get("architecture") for library in blas().info()}
    return bool(kinds & {"SkylakeX", "Cooperlake", "SapphireRapids"})


def gemv(x: Array, weight: Array, out: Array) -> None:  # [N,in], [out,in] -> [N,out]
    count, inputs = x.shape
    if count == 1:
        np.dot(weight, x[0], out=out[0])  # matmul would keep the GIL when the result is short
        return
    fits = [block for block in (32, 16, 8) if count * block <= min(1200, SMALL // inputs)]  # its two bounds
    small, block = bool(fits) and has_small_kernels(), max(fits, default=8)
    whole = len(weight) // block * block if small or count <= 8 else 0
    stack = weight[:whole].reshape(-1, block, inputs)
    if whole and small:  # BLAS vectorises along the inputs, or along the rows if those fill its registers
        columns = np.ascontiguousarray(x.T) if 10 < count <= 32 else x.T
        out[:, :whole] = (stack @ columns).reshape(whole, count).T
    elif whole:  # a matrix-vector product for each row, while the block is in the cache
        out[:, :whole] = (stack[:, None] @ x[:, :, None]).swapaxes(0, 1).reshape(count, whole)
    if whole < len(weight):
        out[:, whole:] = (weight[whole:] @ x.T).T


def gemm(x: Array, weight: Array, out: Array) -> None:
    np.matmul(x, weight.T, out=out)


def blocks(weight: Array, most: int, dtype: DTypeLike) -> Iterator[tuple[slice, Array]]:
    """Some rows at a time, with room to widen them in. It is the same memory every time."""
    step = max(most // weight.shape[1] // 8, 1) * 8
    buffer = empty((min(step, len(weight)), weight.shape[1]), dtype)
    for start in range(0, len(weight), step):
        yield slice(start, start + step), buffer[: len(weight) - start]


def gemv_of_pairs(x: Array, pairs: Array, out: Array) -> None:
    """A word holds two bfloat16 weights: a shift makes one a float32, and a mask the other.

    That is half the passes of widening them in order, and those are most of a large model's step.
    """
    even, odd, second = x[:, 0::2].copy(), x[:, 1::2].copy(), np.empty_like(out)
    for part, bits in blocks(pairs, CACHED, np.uint32):
        gemv(even, np.left_shift(pairs[part], 16, out=bits).view(np.float32), out[:, part])
        gemv(odd, np.bitwise_and(pairs[part], 0xFFFF0000, out=bits).view(np.float32), second[:, part])
    out += second


def multiply(x: Array, weight: Array, out: Array) -> None:
    product, most = (gemv, CACHED) if len(x) <= FEW else (gemm, TILE)
    if weight.dtype == x.dtype:
        product(x, weight, out)
    elif len(x) <= FEW and x.dtype == np.float32 and is_in_pairs(weight):
        gemv_of_pairs(x, weight.view(np.uint32), out)
    else:
        for part, buffer in blocks(weight, most, x.dtype):
            product(x, widen(weight[part], buffer), out[:, part])


def is_in_pairs(weight: Array) -> bool:
    return weight.dtype.type.__name__ == "bfloat16" and weight.shape[1] % 2 == 0 and weight.strides[1] == 2


def finish(y: Array, w: Linear, act: Activation | None, residual: Array | None, out: Array) -> None:
    if w.scale is not None:
        y *= w.scale
    if w.bias is not None:
        y += w.bias
    if act is not None:
        y = activate(y, act)
    if residual is not None:
        np.add(y, residual, out=out)
    else:
        out[...] = y  # which costs nothing when they are the same memory


def linear(x: Array, w: Linear, act: Activation | None, residual: Array | None) -> Array:
    lead, outputs = x.shape[:-1], len(w.weight)
    x = np.ascontiguousarray(x.reshape(-1, x.shape[-1]))
    x = fp8_rows(x) if w.weight.dtype == np.uint8 else x
    y = empty((len(x), outputs), x.dtype)
    out = empty((len(x), outputs // 2), x.dtype) if act == "swiglu" else y
    shape = (*lead, out.shape[1])
    if residual is not None:
        residual = (residual if residual.shape == shape else np.broadcast_to(residual, shape)).reshape(
            out.shape
        )

    def finish_rows(rows: slice) -> None:
        finish(y[rows], w, act, None if residual is None else residual[rows], out[rows])

    def whole_rows(rows: slice) -> None:
        multiply(x[rows], w.weight, y[rows])
        for part in spans(rows.stop - rows.start, PIECE // outputs):
            finish_rows(slice(rows.start + part.start, rows.start + part.stop))

    def columns(part: slice) -> None:
        part = slice(32 * part.start, 32 * part.stop)
        multiply(x, w.weight[part], y[:, part])

    if len(x) >= 256 * pool.size and w.weight.dtype == x.dtype:  # each tile repacks all the weights
        pool.each(whole_rows, spans(len(x), TILE_ROWS, pool.size))
    else:
        pool.each(columns, shares(-(-outputs // 32), w.weight.size * (8 + len(x)) // 8))
        pool.each(finish_rows, spans(len(x), PIECE // outputs))
    return out.reshape(shape)
