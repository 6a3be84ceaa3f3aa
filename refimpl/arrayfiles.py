"""What embeddings and traces share: safetensors written piece by piece, and array files read safely."""

import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from safetensors import safe_open

from .errors import InputError
from .reference.arrays import Array

Layout = Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]  # each tensor's type and shape, in file order
Readers = dict[str, Callable[[], Array]]  # a function to read each array, by name
EXPANSION, ALLOWANCE = 50, 128 << 20  # an .npz may unpack to so many times its size, plus so many bytes


def safetensors_header(layout: Layout, metadata: Mapping[str, str], size: int = 0) -> bytes:
    """All that comes before the tensors' bytes, padded to `size` if room was left for it.

    The library writes only tensors that are all in memory. Mapped ones become resident as it reads them.
    """
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    for name, (dtype, shape) in layout.items():
        kind = ("BF" if dtype.name == "bfloat16" else dtype.kind.upper()) + str(8 * dtype.itemsize)
        span = [offset, offset := offset + math.prod(shape) * dtype.itemsize]
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(size - 8 if size else len(text) + -len(text) % 8)
    assert not size or len(text) == size - 8
    return len(text).to_bytes(8, "little") + text


@contextmanager
def reading(name: object, problem: str) -> Iterator[None]:
    """Turns any failure into one line that names the file. Libraries' parsers raise dozens of types."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{problem} ({error})"
        raise InputError(f"{name}: {cause}") from error


def open_arrays(path: str | os.PathLike[str]) -> tuple[Readers, dict[str, str]]:
    """The arrays of a safetensors or .npz file, which are never unpickled, and its header's metadata."""

    def read_tensor(name: str) -> Array:
        with safe_open(path, "numpy") as tensors:  # if it stayed open, all that was read would stay resident
            return tensors.get_tensor(name)

    def read_member(member: zipfile.ZipInfo) -> Array:
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    with reading(path, "damaged, truncated, or not a safetensors or .npz file"), open(path, "rb") as file:
        if file.read(4) not in (b"PK\3\4", b"PK\5\6"):
            with safe_open(path, "numpy") as tensors:
                names, metadata = tensors.keys(), tensors.metadata() or {}
            return {name: partial(read_tensor, name) for name in names}, metadata
        archive = zipfile.ZipFile(path)
    members = archive.infolist()
    if any(member.filename.endswith("data.pkl") for member in members):
        raise InputError(f"{path}: torch.save's pickles are never loaded; save safetensors or .npz")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise InputError(f"{path}: damaged, or compressed in a way that numpy does not use")
    if (size := sum(member.file_size for member in members)) > EXPANSION * os.path.getsize(path) + ALLOWANCE:
        problem = f"it would unpack to {size / 1e6:,.0f} MB, over {EXPANSION} times its size"
        raise InputError(f"{path}: {problem}; save it without compression")
    return {member.filename.removesuffix(".npy"): partial(read_member, member) for member in members}, {}
