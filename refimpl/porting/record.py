"""Writes a trace as it is made, so that memory holds one stage's tensors however large the model is."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import IO, Any

import numpy as np

from ..arrayfiles import safetensors_header
from ..errors import InputError
from ..reference.arrays import Array
from .dump import FORMAT, VERSION, key
from .layouts import is_mel
from .stages import BasePlan, Inputs
from .steps import Tracer

HEADER_ROOM = 4096  # bytes for one stage's entries. The header comes first in the file, but is written last.


class Recorder(Tracer):
    def __init__(self, plan: BasePlan, precision: str, only: Sequence[str], file: IO[bytes]) -> None:
        super().__init__(precision, plan.activation_names)
        self.plan, self.only, self.file = plan, {pattern: key(plan, pattern) for pattern in only}, file
        self.matched: set[str] = set()
        self.layout: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}
        self.offsets: dict[str, int] = {}

    def see(self, name: str, x: Array) -> Array:
        short = key(self.plan, name)
        matches = {p for p, alias in self.only.items() if fnmatchcase(name, p) or fnmatchcase(short, alias)}
        if matches and x.size:
            self.matched |= matches
            value = self.plan.as_upstream(name, x)
            self.write(name, value if self.short is None or is_mel(name) else value.astype(self.short))
        return x

    def write(self, name: str, x: Array) -> None:
        self.layout[name], self.offsets[name] = (x.dtype, x.shape), self.file.tell()
        self.file.write(np.ascontiguousarray(x).view(np.uint8).data)

    def record(self, inputs: Inputs) -> dict[str, Array]:
        """The tensors as views of the file, which the system pages in and out."""
        stages, values = self.plan.stages(inputs), dict(inputs)
        start = self.file.seek(HEADER_ROOM * len(stages))
        for i, stage in enumerate(stages):
            if all(name in values for name in stage.needs):
                values[stage.name] = stage(self, values)
                values = {n: values[n] for later in stages[i + 1 :] for n in later.needs if n in values}
        if unmatched := [pattern for pattern in self.only if pattern not in self.matched]:
            example = stages[1].name
            raise InputError(f"no tensor matches {unmatched[0]!r}; names look like {example}, and * is wild")
        for name, x in inputs.items():
            self.write(name, x[0] if len(x) == 1 else x)
        self.file.seek(0)
        self.file.write(safetensors_header(self.layout, {"format": FORMAT, "version": VERSION}, start))
        self.file.flush()
        data = np.memmap(self.file, np.uint8, "c")
        return {
            n: np.ndarray(shape, dtype, data, self.offsets[n]) for n, (dtype, shape) in self.layout.items()
        }
