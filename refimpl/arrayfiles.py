"""What embeddings and traces share: safetensors written piece by piece, and .npz files read safely."""

import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from .errors import InputError
from .reference.arrays import Array

Layout = Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]  # each tensor's type and shape, in file order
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
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile, zlib and numpy's header parser raise a dozen types between them
        cause = getattr(error, "strerror", None) or f"damaged, or not an .npz file of plain arrays ({error})"
        raise InputError(f"{path}: {cause}") from error


def open_npz(path: str | os.PathLike[str]) -> dict[str, Callable[[], Array]]:
    """A function to read each array. Nothing is unpickled, and every failure is an `InputError`."""

    def read(member: zipfile.ZipInfo) -> Array:
        with reading(path), archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    with reading(path):
        archive = zipfile.ZipFile(path)
    members = archive.infolist()
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise InputError(f"{path}: damaged, or compressed in a way that numpy does not use")
    if (size := sum(member.file_size for member in members)) > EXPANSION * os.path.getsize(path) + ALLOWANCE:
        problem = f"it would unpack to {size / 1e6:,.0f} MB, over {EXPANSION} times its size"
        raise InputError(f"{path}: {problem}; save it without compression")
    return {member.filename.removesuffix(".npy"): partial(read, member) for member in members}
