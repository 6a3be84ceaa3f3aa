"""Stored embeddings, as .npz or .safetensors. docs/embeddings.md describes the format."""

import json
import math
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
from safetensors import SafetensorError, safe_open

from ..errors import InputError
from ..output import atomic
from .pooling import Host, Spans
from .stream import Stream

FORMAT, VERSION = "refimpl-embeddings", 1
ARRAYS = ("states", "layers", "start", "end", "frames")
KINDS = {"float32": "F32", "float64": "F64", "int64": "I64"}  # as safetensors spells them


@dataclass(frozen=True, eq=False)
class Embeddings:
    states: Host  # [layers, rows, D]
    layers: Host  # [layers]
    start: Host  # [rows] seconds
    end: Host  # [rows]
    frames: Host  # [rows] how many frames each row is the mean of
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
    rows: int  # in a layer

    def __setitem__(self, where: tuple[int, slice | Host], values: Host) -> None:
        place, rows = where
        for row, run in [(rows.start, values)] if isinstance(rows, slice) else zip(rows.tolist(), values):
            self.file.seek((place * self.rows + row) * values.shape[1] * values.itemsize)
            self.file.write(np.ascontiguousarray(run).data)


@contextmanager
def saving(
    path: str | os.PathLike[str], stream: Stream, spans: Spans, dtype: np.dtype[Any], about: dict[str, Any]
) -> Iterator[Spool]:
    pack = pack_npz if suffix_of(path) == ".npz" else pack_safetensors
    shape = (len(stream.layers), len(spans.start), stream.width)
    layers, frames = np.array(stream.layers, np.int64), spans.stop - spans.first
    arrays = {"layers": layers, "start": spans.start, "end": spans.end, "frames": frames}
    metadata = {"format": FORMAT, "version": VERSION, **about, "input": stream.name, **stream.settings}
    metadata |= {
        "duration": stream.duration,
        "rate": stream.rate,
        "pooling": spans.kind,
        "labels": spans.labels,
    }

    with atomic(path) as partial, tempfile.TemporaryFile(dir=partial.parent) as spool:
        yield Spool(spool, shape[1])
        spool.seek(0)
        pack(partial, spool, shape, dtype, arrays, json.dumps(metadata))


def pack_npz(
    path: Path, states: IO[bytes], shape: tuple[int, ...], dtype: Any, arrays: dict[str, Any], metadata: str
) -> None:
    with path.open("wb") as file:
        np.savez(file, metadata=metadata, **arrays)
    with zipfile.ZipFile(path, "a") as archive, archive.open("states.npy", "w", force_zip64=True) as member:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        shutil.copyfileobj(states, member)


def pack_safetensors(
    path: Path, states: IO[bytes], shape: tuple[int, ...], dtype: Any, arrays: dict[str, Any], metadata: str
) -> None:
    header: dict[str, Any] = {"__metadata__": {"metadata": metadata}}
    offset = 0
    for name, kind, axes in [*((k, v.dtype, v.shape) for k, v in arrays.items()), ("states", dtype, shape)]:
        span = [offset, offset := offset + math.prod(axes) * kind.itemsize]
        header[name] = {"dtype": KINDS[kind.name], "shape": axes, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, *(a.tobytes() for a in arrays.values())])
        shutil.copyfileobj(states, file)


def read_npz(path: str | os.PathLike[str]) -> tuple[str, dict[str, Host]]:
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return str(archive["metadata"]), dict(archive)


def read_safetensors(path: str | os.PathLike[str]) -> tuple[str, dict[str, Host]]:
    with safe_open(path, "numpy") as file:
        return file.metadata()["metadata"], {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def load_embeddings(path: str | os.PathLike[str]) -> Embeddings:
    """Open a file written by `refimpl embed` or `save_embeddings`."""
    read = read_npz if suffix_of(path) == ".npz" else read_safetensors
    try:
        text, arrays = read(path)
        metadata = json.loads(text)
        found = metadata["format"], metadata["version"]
        if found == (FORMAT, VERSION):
            fields = {name: arrays[name] for name in ARRAYS}
            return Embeddings(**fields, labels=metadata.pop("labels"), metadata=metadata)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except (KeyError, TypeError, ValueError, zipfile.BadZipFile, SafetensorError) as error:
        raise InputError(f"{path}: damaged, or not a file of refimpl's embeddings ({error})") from error
    raise InputError(
        f"{path}: this is {found[0]} version {found[1]}; only {FORMAT} version {VERSION} is known"
    )
