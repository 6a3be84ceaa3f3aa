"""Finds a backend by name among the entry points of the group `refimpl.backends`."""

import warnings
from importlib.metadata import entry_points
from types import ModuleType
from typing import TypeAlias

from .backend import DTYPES, Ops
from .errors import BackendError, InputError

Backend: TypeAlias = str | ModuleType | Ops


class NoGpuError(BackendError):
    """There is no card at all, so `auto` has nothing to explain."""


def backend_names() -> list[str]:
    return sorted(entry_points(group="refimpl.backends").names)


def open_backend(name: Backend = "auto", dtype: object = None, half: str = "float16") -> Ops:
    """`name` is `auto`, a registered name with perhaps `:N` to pick a card, an array module, or an `Ops`."""
    dtype = None if dtype is None else getattr(dtype, "__name__", str(dtype).rpartition(".")[2])
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"unknown dtype {dtype!r}; choose from {', '.join(DTYPES)}")
    if isinstance(name, Ops):
        if dtype not in (None, name.storage or name.dtype.name):
            raise InputError(f"give dtype {dtype} to {type(name).__name__}() itself, not beside it")
        return name
    if isinstance(name, ModuleType):
        if name.__name__ not in ("numpy", "cupy"):
            return Ops(dtype, xp=name)
        name = name.__name__
    if not isinstance(name, str):
        raise InputError(f"backend must be a name, an array module or an Ops instance, not {name!r}")
    if name == "auto":
        try:
            return open_backend("cuda", dtype, half)
        except NoGpuError:
            pass
        except BackendError as error:
            warnings.warn(f"a GPU is present, but the CPU is used: {error}", stacklevel=2)
        return open_backend("cpu", dtype, half)
    kind, colon, card = name.partition(":")
    found = entry_points(group="refimpl.backends", name=kind)
    if not found or (colon and not card.isdecimal()):
        raise InputError(f"unknown backend {name!r}; choose from auto, {', '.join(backend_names())}, cuda:N")
    return found[kind].load()(dtype, half, int(card) if colon else None)
