"""Activations, norms, the FFT and casts, in pieces that stay in the cache."""

import numpy as np
from numpy.typing import DTypeLike

from refimpl.backend import Ops
from refimpl.reference.arrays import Array
from refimpl.reference.quantization import from_e4m3
from refimpl.reference.weights import Activation, LayerNorm, Norm

from .buffers import empty
from .threads import pool, spans

REFERENCE = Ops()
PIECE = 1 << 18  # elements; on smaller pieces, threads lose more in waiting for the GIL than the cache gains
E4M3 = from_e4m3(REFERENCE.xp, np.arange(256))

# The normal CDF is (1 + tanh(x P(x^2))) / 2 for some P. The usual "tanh GELU" stops at two terms. This
# minimax fit, highest power first, keeps GELU within 7e-8 of the erf form for every x.
CDF = (
    1.80922283e-9,
    -1.33641219e-7,
    3.97303101e-6,
    -5.52774022e-5,
    -3.29563801e-5,
    0.0363339133,
    0.797884492,
)


def gelu(x: Array) -> Array:
    """For float32. It overwrites x."""
    with np.errstate(over="ignore"):  # P only grows, and tanh(inf) is 1
        square = x * x
        y = square * CDF[0]
        for coefficient in CDF[1:-1]:
            y += coefficient
            y *= square
        y += CDF[-1]
        y *= x
    np.tanh(y, out=y)
    y *= 0.5
    y += 0.5
    x *= y
    return x


def silu(x: Array) -> Array:
    y = np.negative(x)
    with np.errstate(over="ignore"):  # x / inf is 0
        np.exp(y, out=y)
    y += 1
    return np.divide(x, y, out=y)


def activate(x: Array, act: Activation) -> Array:
    """It may overwrite x."""
    if act == "gelu" and x.dtype == np.float32:
        return gelu(x)
    if act == "silu":
        return silu(x)
    if act == "swiglu":
        half = x.shape[-1] // 2
        y = silu(x[..., :half])
        y *= x[..., half:]
        return y
    return getattr(REFERENCE, act)(x)


def normalise(x: Array, w: Norm, out: Array) -> None:  # [N,D]
    width = x.shape[1]
    if isinstance(w, LayerNorm):
        x = np.subtract(x, np.add.reduce(x, axis=1, keepdims=True) / width, out=out)
    np.divide(x, np.sqrt(np.vecdot(x, x) / width + w.eps)[:, None], out=out)
    out *= w.gain
    if isinstance(w, LayerNorm):
        out += w.bias


def norm(x: Array, w: Norm) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    out = empty(rows.shape, x.dtype)
    if x.size <= PIECE:
        normalise(rows, w, out)
    else:
        pool.each(
            lambda part: normalise(rows[part], w, out[part]), spans(len(rows), PIECE // 2 // x.shape[-1])
        )
    return out.reshape(x.shape)


def spectrum(frames: Array) -> Array:  # [..., N] -> [..., N/2 + 1]
    size = frames.shape[-1]
    rows = frames.reshape(-1, size)
    out = empty((len(rows), size // 2 + 1), frames.dtype)

    def transform(part: slice) -> None:
        z = np.fft.rfft(rows[part], norm="ortho")  # without a norm, numpy takes its slower float64 route
        np.multiply(z.real * z.real + z.imag * z.imag, size, out=out[part])

    pool.each(transform, spans(len(rows), PIECE // 2 // size))
    return out.reshape(*frames.shape[:-1], out.shape[1])


def widen(x: Array, out: Array) -> Array:
    """An exact cast. Moving the bits of 16-bit floats is several times as fast as numpy's own."""
    if x.dtype == np.uint8:
        return np.take(E4M3.astype(out.dtype), x, out=out, mode="wrap")
    if out.dtype != np.float32 or x.itemsize != 2 or x.dtype.kind in "iu":
        out[...] = x
        return out
    bits = out.view(np.int32)
    bits[...] = x.view(np.int16)
    if x.dtype != np.float16:
        bits <<= 16  # bfloat16 is the top half of a float32
        return out
    bits <<= 13
    bits &= ~(7 << 28)  # the sign filled the exponent's three extra bits
    out *= 2.0**112  # the exponents' biases are 127 and 15
    if out.max() > 65504 or out.min() < -65504:  # it was infinite or NaN
        out[...] = x
    return out


def fp8_rows(x: Array) -> Array:  # [N,D]
    """Each row as the reference quantises it. Adding a large power of two, then taking it away, rounds."""
    out = empty(x.shape, x.dtype)

    def round_rows(part: slice) -> None:
        y = x[part].astype(np.float32)
        scale = np.maximum(np.abs(y).max(axis=1, keepdims=True), 1e-30) / 448
        y /= scale
        large = np.maximum((y.view(np.int32) & 0x7F800000).view(np.float32), 2**-6) * (1.5 * 2**20)
        y += large
        y -= large
        np.multiply(y, scale, out=out[part])

    pool.each(round_rows, spans(len(x), PIECE // 4 // x.shape[1]))
    return out


def widened(x: Array, dtype: DTypeLike) -> Array:
    if x.dtype == dtype or x.size <= PIECE or not x.flags.c_contiguous:
        return x.astype(dtype, copy=False)
    flat, out = x.ravel(), np.empty(x.size, dtype)
    pool.each(lambda part: widen(flat[part], out[part]), spans(x.size, PIECE // 2))
    return out.reshape(x.shape)
