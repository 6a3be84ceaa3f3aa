"""How far a right answer may be from the float64 one.

A sound implementation gives the exact answer to slightly wrong inputs, slightly rounded. So the
tolerance is measured for each case: nudge the inputs, and see how far the float64 answer moves.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeGuard

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from ..backend import as_dtype
from ..reference.arrays import Array

Result: TypeAlias = Array | dict[str, Array]

ROUNDINGS = 4  # in the dtype: a value is rounded a few times on its way through one op
SUMMED_ROUNDINGS = 16  # in the type of sums: the error of n additions grows as about sqrt(n) / 2
NUDGE = 1e-7  # small enough to be a derivative, and large enough to show in float64


def widened(args: Iterable[Any]) -> list[Any]:
    return [x.astype(np.float64) if is_float(x) else x for x in args]


def is_float(x: object) -> TypeGuard[Array]:
    return isinstance(x, np.ndarray) and x.dtype.kind not in "biu"


def named(result: Result) -> dict[str, Array]:
    return result if isinstance(result, dict) else {"output": result}


def tolerance(exact: Callable[..., Result], args: Iterable[object], dtype: str) -> float:
    """The largest error allowed in any element of `exact(*args)`, when it is computed in `dtype`."""
    args, rng = list(args), np.random.default_rng(0)
    wide = widened(args)

    def flat(args: list[Any]) -> Array:
        return np.concatenate([x.ravel() for x in named(exact(*args)).values()])

    answer = flat(wide)

    def movement(nudged: list[bool]) -> float:
        moved = [x * (1 + NUDGE * rng.uniform(-1, 1, x.shape)) if it else x for x, it in zip(wide, nudged)]
        return np.abs(flat(moved) - answer).max() / NUDGE

    def allowance(nudged: list[bool], kind: str) -> float:
        # The nudges of one try may cancel, above all when there are few.
        size = max(movement(nudged) for _ in range(8 if answer.size < 1000 else 2)) + np.abs(answer).max()
        info = ml_dtypes.finfo(as_dtype(kind))
        return (size + float(info.smallest_normal)) * float(info.eps) / 2

    stored = allowance([is_float(x) and x.dtype == as_dtype(dtype) for x in args], dtype)
    summed = allowance([is_float(x) for x in args], "float64" if dtype == "float64" else "float32")
    return float(ROUNDINGS * stored + SUMMED_ROUNDINGS * summed)


def assert_close(got: ArrayLike, wanted: Array, allowed: float, of: str = "") -> None:
    got = np.asarray(got).astype(np.float64)
    if got.shape != wanted.shape:
        raise AssertionError(f"the shape is {list(got.shape)}, not {list(wanted.shape)}")
    error = np.abs(got - wanted)
    if not (error <= allowed).all():  # which a NaN fails too
        at = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
        values = f"{got[at]:.9g} against {wanted[at]:.9g}"
        raise AssertionError(f"element {list(at)}{of} is {values}; rounding explains {allowed:.2g}")
