"""Writes a trace as it is made, so that memory holds one stage's tensors however large the model is."""

import json
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import IO, Any

import numpy as np

from ..backend import as_dtype
from ..errors import InputError
from ..reference.arrays import Array
from .dump import FORMAT, KINDS, VERSION, as_upstream, is_mel, key
from .stages import Stage
from .steps import Tracer

HEADER_ROOM = 4096  # bytes for one stage's entries


class Recorder(Tracer):
    """safetensors puts its header first, and its library wants every tensor at once. So room is left for the
    header, which is written last and padded with spaces, as the format allows."""

    def __init__(self, precision: str, only: Sequence[str], file: IO[bytes], room: int) -> None:
        super().__init__(precision)
        self.only, self.file, self.start = only, file, file.seek(8 + room)
        self.matched: set[str] = set()
        self.header: dict[str, Any] = {}

    def see(self, name: str, x: Array) -> Array:
        matches = {p for p in self.only if fnmatchcase(name, p) or fnmatchcase(key(name), key(p))}
        if matches and x.size:
            self.matched |= matches
            value = as_upstream(name, x)
            self.write(name, value if self.short is None or is_mel(name) else value.astype(self.short))
        return x

    def write(self, name: str, x: Array) -> None:
        begin = self.file.tell() - self.start
        self.file.write(np.ascontiguousarray(x).view(np.uint8).data)
        kind = next(kind for kind, dtype in KINDS.items() if dtype == x.dtype.name)
        self.header[name] = {"dtype": kind, "shape": x.shape, "data_offsets": (begin, begin + x.nbytes)}

    def finish(self, metadata: Mapping[str, str]) -> None:
        text = json.dumps({"__metadata__": metadata, **self.header}, separators=(",", ":")).encode()
        assert len(text) <= self.start - 8
        self.file.seek(0)
        self.file.write((self.start - 8).to_bytes(8, "little") + text.ljust(self.start - 8))
        self.file.flush()

    def mapped(self) -> dict[str, Array]:
        """The tensors as views of the file, which the system pages in and out."""
        data = np.asarray(np.memmap(self.file, np.uint8, "c", self.start))
        return {
            name: data[slice(*item["data_offsets"])]
            .view(as_dtype(KINDS[item["dtype"]]))
            .reshape(item["shape"])
            for name, item in self.header.items()
        }


def record(
    stages: Sequence[Stage], inputs: Mapping[str, Array], precision: str, only: Sequence[str], file: IO[bytes]
) -> dict[str, Array]:
    ops, values = Recorder(precision, only, file, HEADER_ROOM * len(stages)), dict(inputs)
    for i, stage in enumerate(stages):
        if all(name in values for name in stage.needs):
            values[stage.name] = stage(ops, values)
            values = {
                name: values[name] for later in stages[i + 1 :] for name in later.needs if name in values
            }
    if unmatched := [pattern for pattern in only if pattern not in ops.matched]:
        raise InputError(
            f"no tensor matches {unmatched[0]!r}; names look like {stages[1].name}, and * is wild"
        )
    for name, x in inputs.items():
        ops.write(name, x[0] if len(x) == 1 else x)
    ops.finish({"format": FORMAT, "version": VERSION})
    return ops.mapped()
