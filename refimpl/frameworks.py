"""What it takes to hand the reference to another framework: its namespace, its arrays, and JAX's pytrees."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar, get_type_hints

import numpy as np

from .errors import InputError
from .reference.arrays import Array
from .reference.weights import KV, Activation, Linear

W = TypeVar("W")
STATIC = (str, int, float, bool, Activation, get_type_hints(Linear)["parts"])  # the types of fields


def namespace(xp: Any, wide: str) -> Any:
    """The array API namespace of a framework's module, which must be able to compute in `wide`."""
    if xp is np or xp.__name__ == "cupy":
        return xp
    if not hasattr(xp, "asarray"):
        raise InputError(f"{xp.__name__} is not an array module; give one such as jax.numpy or mlx.core")
    xp = import_module("array_api_compat.torch") if xp.__name__ == "torch" else xp
    if to_numpy(xp.asarray(np.zeros(1, wide))).dtype != wide:
        raise InputError(f"{xp.__name__} does not keep {wide} arrays; JAX needs jax_enable_x64 for that")
    return xp


def from_numpy(xp: Any, x: Array) -> Array:
    if isinstance(x, np.ndarray) and x.dtype.name in ("float16", "bfloat16"):  # the standard has neither
        return xp.astype(xp.asarray(x.astype(np.float32)), getattr(xp, x.dtype.name, xp.float32))
    return xp.asarray(x)


def to_numpy(x: Array) -> Array:
    return np.asarray(import_module("array_api_compat").to_device(x, "cpu") if hasattr(x, "cpu") else x)


def move_weights(ops: Any, weights: W) -> W:
    """Weights that were read on `ops.mutable`, as arrays of `ops`. Tied ones stay tied."""
    moved: dict[int, Array] = {}

    def move(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return moved[id(x)] if id(x) in moved else moved.setdefault(id(x), ops.asarray(x))
        if hasattr(x, "_fields") and ops.xp.__name__ == "jax.numpy":
            register_pytree(x.__class__)
        make: Callable[..., Any] = getattr(x, "_make", tuple)
        return make(map(move, x)) if isinstance(x, tuple) else x

    return weights if ops.mutable is ops else move(weights)


@cache
def register_pytree(record: Any) -> None:
    """Tell JAX that a record's names and counts are static, so that weights can be an argument of `jit`."""
    trees = import_module("jax.tree_util")
    static = [name for name, kind in get_type_hints(record).items() if kind in STATIC]
    register = partial(trees.register_dataclass, meta_fields=static)
    register(record, data_fields=[name for name in record._fields if name not in static])
    with suppress(ValueError):  # it is registered with the first record
        trees.register_dataclass(KV)
