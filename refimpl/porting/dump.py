"""A port's dump: its file, and the spellings of its names."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from ..arrayfiles import open_arrays, reading
from ..backend import as_dtype
from ..errors import InputError
from ..reference.arrays import Array
from .stages import BasePlan

FORMAT, VERSION = "refimpl-trace", "1"
ALIASES = {"input_ids": "tokens", "decoder_input_ids": "tokens", "input_features": "mel"}
ALIASES |= {"proj_out": "logits", "lm_head": "logits"}
Renames = Mapping[str, str | None]


def renamed(name: str, table: Renames) -> str:
    """Replaces whole words between dots, the longest match first. Empty if a word is to be left out."""
    words = "|".join(map(re.escape, sorted(table, key=len, reverse=True))) or "(?!)"
    pieces = re.split(rf"(?<![^.])({words})(?![^.])", name)
    if None in (ours := [table[word] for word in pieces[1::2]]):
        return ""
    pieces[1::2] = ours
    return "".join(pieces)


def key(plan: BasePlan, name: str, shape: tuple[int, ...] = ()) -> str:
    """What all spellings of a name share. Empty for a module whose output we have no tensor for."""
    name = ".".join(word for word in name.split(".") if word not in ("model", "transformer"))
    return renamed(plan.translate(name, shape), {**ALIASES, **plan.aliases})


class Dump:
    """Tensors by name, read one at a time and never unpickled."""

    def __init__(self, port: str | os.PathLike[str] | Mapping[str, ArrayLike]) -> None:
        self.readers: Mapping[str, Callable[[], ArrayLike]]
        if isinstance(port, Mapping):
            self.origin, self.readers = "the dump", {str(n): partial(port.__getitem__, n) for n in port}
        elif isinstance(port, str | os.PathLike):
            self.origin, (self.readers, metadata) = str(port), open_arrays(port)
            if metadata.get("format") == FORMAT and (version := metadata.get("version")) != VERSION:
                raise InputError(f"{port}: trace format version {version} is not {VERSION}; upgrade refimpl")
        else:
            raise InputError(f"a dump is a path or a mapping from names to arrays, not {type(port).__name__}")

    def index(self, plan: BasePlan, rename: Renames) -> None:
        """Work out our name for each tensor. An entry of `rename` that is a whole name changes no other."""
        self.plan, self.types, self.spellings = plan, dict[str, str](), dict[str, list[str]]()
        words = {theirs: ours for theirs, ours in rename.items() if theirs not in self.readers}
        for name in self.readers:
            shape: tuple[int, ...] = ()
            with suppress(InputError):  # that matters only if it comes to be compared
                shape, self.types[name] = (x := self.read(name)).shape, x.dtype.name
            if found := key(plan, (rename[name] if name in rename else renamed(name, words)) or "", shape):
                self.spellings.setdefault(found, []).append(name)

    def find(self, name: str) -> list[str]:
        """The dump's own names for one of ours."""
        return self.spellings.get(key(self.plan, name), [])

    def read(self, name: str) -> Array:
        with reading(self.origin, f"{name} is damaged, or cannot be read as an array"):
            x = np.asarray(self.readers[name]())
        if x.dtype.str[1:] == "V2":  # bfloat16, which loses its name in an .npz
            return x.view(as_dtype("bfloat16"))
        if x.dtype.kind not in "fiu":
            raise InputError(f"{self.origin}: {name} holds {x.dtype}, not real numbers")
        return x
