"""Checks of users' tokens, arrays and sampling options."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from .errors import InputError


def token_ids(tokens: Any, vocabulary: int, what: str = "tokens") -> np.ndarray[Any, Any]:
    """One sequence of ids, as int32. It may be empty."""
    try:
        ids = np.asarray(sorted(tokens) if isinstance(tokens, set | frozenset) else tokens)
    except ValueError as error:
        raise InputError(f"{what} must be one sequence of whole numbers") from error
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(
            f"{what} must be one sequence of whole numbers, not {ids.dtype} of shape {ids.shape}"
        )
    if (bad := np.flatnonzero((ids < 0) | (ids >= vocabulary)) if ids.size else ids).size:
        raise InputError(f"{what}: id {ids[bad[0]]} at index {bad[0]} is out of range 0 to {vocabulary - 1}")
    return ids.astype(np.int32)


def is_batch(tokens: Any) -> bool:
    """A list of sequences, or an array of two axes."""
    if isinstance(tokens, list | tuple):
        return len(tokens) > 0 and hasattr(tokens[0], "__len__") and not isinstance(tokens[0], str)
    return getattr(tokens, "ndim", 1) == 2


def whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        bounds = f"at least {least}" + f" and at most {most}" * (most < math.inf)
        raise InputError(f"{name} must be a whole number of {bounds}, not {value!r}")
    return int(value)


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or not least <= float(value) <= most:
        bounds = f" from {least:g} to {most:g}" if most < math.inf else f" of at least {least:g}"
        raise InputError(f"{name} must be a finite number{bounds * (least > -math.inf)}, not {value!r}")
    return float(value)


def finite(name: str, values: Any) -> np.ndarray[Any, Any]:
    array = np.asarray(values)
    if array.dtype.kind != "f" or not np.isfinite(array).all():
        raise InputError(f"{name} must hold finite floating-point numbers")
    return array
