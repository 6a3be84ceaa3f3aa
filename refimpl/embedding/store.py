"""Stored embeddings, as .npz or .safetensors. docs/embeddings.md describes the format."""

import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..arrayfiles import open_arrays, reading, safetensors_header
from ..errors import InputError
from ..output import atomic
from ..reference.arrays import Array
from .pooling import Spans
from .stream import Stream, Windows

FORMAT, VERSION = "refimpl-embeddings", 1
ARRAYS = ("states", "layers", "start", "end", "frames")


@dataclass(frozen=True, eq=False)
class Embeddings:
    states: Array  # [layers, rows, D]
    layers: Array  # [layers]
    start: Array  # [rows] seconds
    end: Array  # [rows]
    frames: Array  # [rows] how many frames each row is the mean of
    labels: list[str] | None  # [rows]
    metadata: dict[str, Any]


def suffix_of(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in (".npz", ".safetensors"):
        raise InputError(f"{path}: the name of an embeddings file must end in .npz or .safetensors")
    return suffix


@dataclass
class Spool:
    """Rows wait in a temporary file, since np.savez and safetensors want them all in memory."""

    file: IO[bytes]
    shape: tuple[int, int, int]  # [layers, rows, D]
    dtype: np.dtype[Any]

    def __setitem__(self, where: tuple[int, slice | Array], values: Array) -> None:
        place, rows = where
        for row, run in [(rows.start, values)] if isinstance(rows, slice) else zip(rows.tolist(), values):
            self.file.seek((place * self.shape[1] + row) * self.shape[2] * self.dtype.itemsize)
            self.file.write(np.ascontiguousarray(run).data)


@contextmanager
def saving(
    path: str | os.PathLike[str], dtype: np.dtype[Any], about: dict[str, Any],
    windows: Windows, stream: Stream, spans: Spans,
) -> Iterator[Spool]:  # fmt: skip
    pack = pack_npz if suffix_of(path) == ".npz" else pack_safetensors
    layers, frames = np.array(windows.layers, np.int64), spans.stop - spans.first
    arrays = {"layers": layers, "start": spans.start, "end": spans.end, "frames": frames}
    metadata = {"format": FORMAT, "version": VERSION, **about, "input": stream.name, **windows.settings}
    metadata.update(duration=stream.duration, rate=stream.rate, pooling=spans.kind, labels=spans.labels)
    with atomic(path) as partial, tempfile.TemporaryFile(dir=partial.parent) as spool:
        yield (states := Spool(spool, (len(layers), len(frames), windows.width), dtype))
        spool.seek(0)
        with partial.open("wb+") as file:
            pack(file, states, arrays, json.dumps(metadata))


def pack_npz(file: IO[bytes], states: Spool, arrays: dict[str, Any], metadata: str) -> None:
    np.savez(file, metadata=metadata, **arrays)
    with zipfile.ZipFile(file, "a") as archive, archive.open("states.npy", "w", force_zip64=True) as member:
        header = {"descr": states.dtype.str, "fortran_order": False, "shape": states.shape}
        np.lib.format.write_array_header_1_0(member, header)
        shutil.copyfileobj(states.file, member)


def pack_safetensors(file: IO[bytes], states: Spool, arrays: dict[str, Any], metadata: str) -> None:
    layout = {name: (x.dtype, x.shape) for name, x in (arrays | {"states": states}).items()}
    file.write(safetensors_header(layout, {"metadata": metadata}))
    file.writelines(x.tobytes() for x in arrays.values())
    shutil.copyfileobj(states.file, file)


def load_embeddings(path: str | os.PathLike[str]) -> Embeddings:
    """Open a file written by `refimpl embed` or `save_embeddings`."""
    is_npz, (readers, header) = suffix_of(path) == ".npz", open_arrays(path)
    with reading(path, "damaged, or not a file of refimpl's embeddings"):
        metadata = json.loads(str(readers["metadata"]()) if is_npz else header["metadata"])
        if (found := (metadata["format"], metadata["version"])) != (FORMAT, VERSION):
            raise InputError(f"{path}: this is {found[0]} version {found[1]}, not {FORMAT} version {VERSION}")
        arrays = {name: readers[name]() for name in ARRAYS}
        return Embeddings(**arrays, labels=metadata.pop("labels"), metadata=metadata)
