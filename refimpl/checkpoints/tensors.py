"""Reads safetensors one tensor at a time, and keeps track of those that nothing read."""

import json
import math
import re
from collections.abc import Container
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..backend import as_dtype
from ..errors import CheckpointError
from .files import SINGLE, shard_names
from .hub import is_snapshot

FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
WRAPPERS = re.compile(r"\b(base_model|model|transformer|language_model(?=\.lm_head))\.")
IGNORED = re.compile(r".*\.rotary(_emb)?\.inv_freq")  # old files hold this buffer, which the config implies


def canonical(name: str) -> str:
    """A tensor's name without the wrappers that differ by the class, and the version, that saved it."""
    return WRAPPERS.sub("", name)


class Entry(NamedTuple):
    name: str
    path: Path
    kind: str
    shape: tuple[int, ...]
    offset: int

    def read(self, dtype: np.dtype[Any], mapping: NDArray[Any] | None = None) -> NDArray[Any]:
        """A copy, or a view if the whole file's `mapping` is given."""
        size = math.prod(self.shape) * dtype.itemsize
        if mapping is None or self.offset % dtype.itemsize:  # BLAS cannot use unaligned numbers
            raw = np.fromfile(self.path, np.uint8, size, offset=self.offset)
        else:
            raw = mapping[self.offset : self.offset + size]
        return raw.view(dtype).reshape(self.shape)


def read_header(path: Path) -> dict[str, Entry]:
    try:
        with safe_open(path, "numpy"):  # checks the header against the file's length
            pass
    except FileNotFoundError as error:
        raise CheckpointError(f"{path}: this weights file is missing") from error
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path}: truncated or not a safetensors file ({error})") from error
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {
        name: Entry(name, path, item["dtype"], tuple(item["shape"]), 8 + size + item["data_offsets"][0])
        for name, item in header.items()
    }


class Tensors:
    """A folder's tensors. Only the hub's cache stays mapped: saving over a mapped file changes the model."""

    def __init__(self, folder: Path, uploaded: bool = False) -> None:
        """`uploaded` tensors go straight to a GPU, so each can come from a mapping that ends with it."""
        self.origin, self.uploaded, self.unread = str(folder), uploaded, set[Entry]()
        self.mapping = cache(lambda path: np.asarray(np.memmap(path, mode="c")))
        self.entries = self.open([folder / name for name in shard_names(folder) or [SINGLE]])
        self.parameters = sum(math.prod(entry.shape) for entry in self.entries.values())

    def open(self, paths: list[Path]) -> dict[str, Entry]:
        entries = [entry for path in paths for entry in read_header(path).values()]
        self.unread.update(entries)
        return {canonical(entry.name): entry for entry in entries}

    def __contains__(self, name: str) -> bool:
        return canonical(name) in self.entries

    def read(self, name: str, shape: tuple[int, ...], kept: Container[str] = ()) -> NDArray[Any]:
        """`kept` names the types that the caller keeps uncopied. Mapping others would count them twice."""
        return self.take(self.entries, name, shape, kept)

    def take(
        self, entries: dict[str, Entry], name: str, shape: tuple[int, ...], kept: Container[str] = ()
    ) -> NDArray[Any]:
        if (entry := entries.get(canonical(name))) is None:
            raise CheckpointError(f"{self.origin}: tensor {name} is missing")
        where = f"{entry.path}: tensor {entry.name}"
        if entry.shape != shape:
            raise CheckpointError(
                f"{where} has shape {list(entry.shape)}, but the config implies {list(shape)}"
            )
        if entry.kind not in FLOATS:
            raise CheckpointError(f"{where} is {entry.kind}; quantised checkpoints are not supported")
        self.unread.discard(entry)
        dtype = as_dtype(FLOATS[entry.kind])
        if self.uploaded:
            return entry.read(dtype, np.asarray(np.memmap(entry.path, mode="r")))
        mapped = FLOATS[entry.kind] in kept and is_snapshot(entry.path.parent)
        return entry.read(dtype, self.mapping(entry.path) if mapped else None)

    def tie(self, head: str, table: str) -> bool:
        """Whether two modules that the config ties are one matrix.

        As in transformers, either stands in for the other, and two that differ both stay.
        """
        keys = [canonical(f"{module}.weight") for module in (head, table)]
        stored = [self.entries[key] for key in keys if key in self.entries]
        if len(stored) == 2:
            first, second = (self.take(self.entries, key, self.entries[key].shape) for key in keys)
            return np.array_equal(first, second)
        self.entries |= {key: entry for key in keys for entry in stored}
        return True

    def refuse_unread(self) -> None:
        if names := sorted(entry.name for entry in self.unread if not IGNORED.fullmatch(entry.name)):
            more = f" and {len(names) - 3} more" * (len(names) > 3)
            raise CheckpointError(
                f"{self.origin}: the model that config.json describes has no place for the stored "
                f"{', '.join(names[:3])}{more}; correct the config, or remove what is not needed"
            )
