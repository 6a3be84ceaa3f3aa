"""Each of a port's tensors against what its own earlier tensors should have given.

Every stage runs twice: in float64, for the truth, and in the port's precision, whose distance from the
truth is the rounding noise. Both runs carry on from the port's tensor wherever the dump has one, so errors do
not pile up.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..backend import as_dtype
from ..reference.arrays import Array
from .dump import Dump, key
from .layouts import is_mel, readings, regroups, views
from .mistakes import Mistake
from .report import Row
from .stages import Stage
from .steps import QUANTISED, Step, Tracer, activate, float_type

# Tolerance over noise. In float32 the order of a sum matters, and a plain loop is noisier than BLAS.
MARGIN = {"float32": 16, "float16": 4, "bfloat16": 4} | dict.fromkeys(QUANTISED, 4)
SHORT = ("bfloat16", "float16")  # the coarser first
ERF_ERROR = 1.5e-7  # of the polynomial that torch and many others use; GELU's negative side magnifies it


def distance(x: Array, truth: Array) -> float:
    """Relative L2 error; infinite if either is not finite."""
    with np.errstate(all="ignore"):
        truth = truth.astype(np.float64, copy=False)
        error = float(np.linalg.norm(x - truth)) / max(float(np.linalg.norm(truth)), 1e-300)
    return error if math.isfinite(error) else math.inf


def rounding(precision: str) -> float:
    """The relative L2 error of rounding once. No tensor's noise is taken to be less."""
    return float(ml_dtypes.finfo(as_dtype(float_type(precision))).eps) / math.sqrt(24)


def fits_in(x: Array, precision: str) -> bool:
    with np.errstate(all="ignore"):
        rounded = x.astype(np.float32).astype(as_dtype(float_type(precision)))
        return np.array_equal(rounded.astype(x.dtype), x, equal_nan=True)


def sketch(x: Array) -> Array:
    """Enough of a tensor's values to tell it from others."""
    return x.flat[np.linspace(0, x.size - 1, 499).astype(int)].astype(np.float64)


class Port:
    """A dump, and what has been learned of it so far."""

    def __init__(self, dump: Dump, precision: str, accepted: Mistake | None = None) -> None:
        self.dump, self.precision = dump, precision
        self.accepted = accepted  # a departure that is allowed, and so made in every run
        self.trusted: dict[str, Reading] = {}  # by our name: the tensors that runs carry on from
        self.sketches: list[tuple[str, tuple[int, ...], Array]] = []  # of our tensors, in each layout

    def take(self, reading: "Reading") -> Array:
        x = self.dump.read(reading.spelled)
        x = x.astype(np.float64 if x.itemsize == 8 else np.float32, copy=False)
        return readings(reading.name, x, reading.shape)[reading.layout]

    def likeliest_name(self, spelled: str) -> str | None:
        """Our tensor of that shape whose values are nearest, if they are near or no other has the shape."""
        if spelled not in self.dump.types or not (x := self.dump.read(spelled)).size:
            return None
        theirs = sketch(x)
        found = [
            (distance(theirs, ours), name) for name, shape, ours in self.sketches if regroups(x.shape, shape)
        ]
        error, name = min(found, key=lambda item: item[0], default=(0, None))
        return name if error < 0.5 or len(found) == 1 else None


class Reading(NamedTuple):
    name: str  # ours
    spelled: str  # the dump's
    shape: tuple[int, ...]  # ours
    layout: int  # which of `readings`; -1 if the shape is wrong
    op: Step | None  # the step that made it, if one did


class Follower(Tracer):
    """Carries on from the port's tensors."""

    def __init__(self, precision: str, port: Port) -> None:
        super().__init__(precision, port.dump.plan.activation_names)
        self.port = port

    def call(self, site: str, op: Step, *inputs: Any) -> Any:
        accepted = self.port.accepted
        return (accepted.wrong if accepted and accepted.step is op else op)(self, *inputs)

    def see(self, name: str, x: Array) -> Array:
        return self.widen(self.port.take(self.port.trusted[name])) if name in self.port.trusted else x


class Truth(Follower):
    def __init__(self, port: Port) -> None:
        super().__init__("float64", port)
        self.values: dict[str, Array] = {}
        self.found: list[tuple[Reading, Row]] = []
        self.steps: dict[str, Step] = {}

    def call(self, site: str, op: Step, *inputs: Any) -> Any:
        self.steps[site] = op
        return super().call(site, op, *inputs)

    def see(self, name: str, x: Array) -> Array:
        if not x.size:
            return x
        last = [x[:, -1]] if key(self.port.dump.plan, name) == "logits" and x.shape[1] > 1 else []
        self.port.sketches += [(name, view.shape, sketch(view)) for view in views(name, x) + last]
        for spelled in self.port.dump.find(name):
            self.values[name] = x
            self.found.append(self.examine(name, spelled, x))
        return super().see(name, x)

    def examine(self, name: str, spelled: str, truth: Array) -> tuple[Reading, Row]:
        stored = self.port.dump.read(spelled)
        options = readings(name, stored.astype(np.float64), truth.shape)
        row = Row(spelled, stored.shape, self.port.dump.plan.as_upstream(name, truth).shape)
        if not options:
            return Reading(name, spelled, truth.shape, -1, None), row
        error, layout = min((distance(x, truth), i) for i, x in enumerate(options))
        reading, x = Reading(name, spelled, truth.shape, layout, self.steps.get(name)), options[layout]
        # The mel's inner stages span more than 16 bits can hold, so the run does not carry on from them.
        if math.isfinite(error) and not name.startswith("mel."):
            self.port.trusted[name] = reading
        return reading, row._replace(
            error=error, worst=float(np.abs(x - truth).max()), peak=float(np.abs(x).max())
        )


class Noise(Follower):
    def __init__(self, port: Port, truth: Mapping[str, Array]) -> None:
        super().__init__(port.precision, port)
        self.truth = truth
        self.errors: dict[str, float] = {}

    def call(self, site: str, op: Step, *inputs: Any) -> Any:
        y = super().call(site, op, *inputs)
        if op is activate and inputs[1] == "gelu" and self.short is None:
            return y + np.where(np.abs(inputs[0]) < 5, inputs[0] / 2 * ERF_ERROR, 0)
        return y

    def see(self, name: str, x: Array) -> Array:
        if name in self.truth:
            self.errors[name] = distance(x, self.truth[name])
        return super().see(name, x)


class Finding(NamedTuple):
    row: Row
    reading: Reading
    stage: int


class Measurement:
    """`exact` and `rough` keep each stage's output in the two runs, for running a stage again."""

    def __init__(self, port: Port, stages: Sequence[Stage], inputs: Mapping[str, Array]) -> None:
        self.port, self.stages, self.exact, self.rough = port, stages, dict(inputs), dict(inputs)
        if "audio" in inputs and (stored := port.dump.types[port.dump.find("audio")[0]]) in SHORT:
            self.rough["audio"] = unrounded(inputs["audio"], stored)

    def findings(self, wanted: set[str]) -> Iterator[Finding]:
        """In the order of the run, which ends once all the `wanted` names have been met."""
        for index, stage in enumerate(self.stages):
            if not wanted:
                return
            if all(name in self.exact for name in stage.needs):
                truth = Truth(self.port)
                self.exact[stage.name] = stage(truth, self.exact)
                noise = Noise(self.port, truth.values)
                self.rough[stage.name] = stage(noise, self.rough)
                for reading, row in truth.found:
                    wanted = wanted - {row.name}
                    yield Finding(self.judged(row, reading.name, noise.errors[reading.name]), reading, index)

    def judged(self, row: Row, name: str, noise: float) -> Row:
        precision = self.port.precision
        if is_mel(name) and not fits_in(self.port.dump.read(row.name), precision):
            precision = "float32"  # as is usual: the mel is made in float32, and rounded later
        noise = max(noise, rounding(precision)) if math.isfinite(noise) else rounding(precision)
        return row._replace(noise=noise, tolerance=MARGIN[precision] * noise)


def unrounded(samples: Array, stored: str) -> Array:
    """Samples that were saved in 16 bits may not be the ones that the port had. These might have been."""
    step = np.spacing(np.abs(samples).astype(as_dtype(stored))).astype(np.float32)
    jitter = np.random.default_rng(0).random(samples.size, np.float32) - 0.5
    return samples + step * jitter.reshape(samples.shape)
