"""Each of a port's tensors against what its own earlier tensors should have given.

Every stage runs twice: in float64, for the truth, and in the port's precision, whose distance from the
truth is the rounding noise. Both runs carry on from the port's tensor wherever the dump has one, so errors do
not pile up.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..backend import as_dtype
from ..reference.arrays import Array
from .dump import Dump, key
from .layouts import is_mel, readings, regroups, views
from .mistakes import Mistake
from .report import Row
from .stages import Inputs, Stage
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


class Finding(NamedTuple):
    """One tensor of the dump, compared with ours."""

    row: Row
    name: str  # ours
    stage: int
    op: Step | None  # the step that made it, if one did
    read: Callable[[], Array]  # gives the port's tensor in our layout, if its shape is right
    well_shaped: bool


class Follower(Tracer):
    """A run that carries on from the port's tensors, in place of its own."""

    def __init__(self, precision: str, run: "Measurement") -> None:
        super().__init__(precision, run.dump.plan.activation_names)
        self.run = run

    def call(self, site: str, op: Step, *inputs: Any) -> Any:
        accepted = self.run.accepted
        return (accepted.wrong if accepted and accepted.step is op else op)(self, *inputs)

    def see(self, name: str, x: Array) -> Array:
        return self.widen(self.run.followed[name]()) if name in self.run.followed else x


class Truth(Follower):
    """The float64 run of one stage. It compares each tensor that the dump has."""

    def __init__(self, run: "Measurement", stage: int) -> None:
        super().__init__("float64", run)
        self.stage, self.values, self.steps = stage, dict[str, Array](), dict[str, Step]()
        self.found: list[Finding] = []

    def call(self, site: str, op: Step, *inputs: Any) -> Any:
        self.steps[site] = op
        return super().call(site, op, *inputs)

    def see(self, name: str, x: Array) -> Array:
        if not x.size:
            return x
        last = [x[:, -1]] if key(self.run.dump.plan, name) == "logits" and x.shape[1] > 1 else []
        self.run.sketches += [(name, view.shape, sketch(view)) for view in views(name, x) + last]
        for spelled in self.run.dump.find(name):
            self.values[name] = x
            self.found.append(self.compared(name, spelled, x))
        return super().see(name, x)

    def compared(self, name: str, spelled: str, truth: Array) -> Finding:
        dump, shape, layout = self.run.dump, truth.shape, 0

        def read() -> Array:  # from the file each time, so that memory never holds the dump
            x = dump.read(spelled)
            return readings(name, x if x.itemsize == 8 else x.astype(np.float32, copy=False), shape)[layout]

        row = Row(spelled, (stored := dump.read(spelled)).shape, dump.plan.as_upstream(name, truth).shape)
        if options := readings(name, stored.astype(np.float64), shape):
            error, layout = min((distance(x, truth), i) for i, x in enumerate(options))
            x = options[layout]
            row = row._replace(error=error, worst=float(np.abs(x - truth).max()), peak=float(np.abs(x).max()))
        # The mel's inner stages span more than 16 bits can hold, so the run does not carry on from them.
        if math.isfinite(row.error) and not name.startswith("mel."):
            self.run.followed[name] = read
        return Finding(row, name, self.stage, self.steps.get(name), read, bool(options))


class Noise(Follower):
    """The run of one stage in the port's precision. It measures its own distance from the truth."""

    def __init__(self, run: "Measurement", truth: Mapping[str, Array]) -> None:
        super().__init__(run.precision, run)
        self.truth, self.errors = truth, dict[str, float]()

    def call(self, site: str, op: Step, *inputs: Any) -> Any:
        y = super().call(site, op, *inputs)
        if op is activate and inputs[1] == "gelu" and self.short is None:
            return y + np.where(np.abs(inputs[0]) < 5, inputs[0] / 2 * ERF_ERROR, 0)
        return y

    def see(self, name: str, x: Array) -> Array:
        if name in self.truth:
            self.errors[name] = distance(x, self.truth[name])
        return super().see(name, x)


class Measurement:
    """One pass over a dump. `accepted` is a mistake that is allowed, and so is made in every run."""

    def __init__(
        self, dump: Dump, stages: Sequence[Stage], inputs: Inputs, precision: str, accepted: Mistake | None
    ) -> None:
        self.dump, self.stages, self.precision, self.accepted = dump, stages, precision, accepted
        self.exact, self.rounded = dict(inputs), dict(inputs)  # each stage's output in the two runs
        self.followed: dict[str, Callable[[], Array]] = {}  # the port's tensors that runs carry on from
        self.sketches: list[tuple[str, tuple[int, ...], Array]] = []  # of our tensors, in each layout
        if "audio" in inputs and (stored := dump.types[dump.find("audio")[0]]) in SHORT:
            self.rounded["audio"] = unrounded(inputs["audio"], stored)

    def findings(self, wanted: set[str]) -> Iterator[Finding]:
        """In the order of the run, which ends once all the `wanted` names have been met."""
        for index, stage in enumerate(self.stages):
            if not wanted:
                return
            if all(name in self.exact for name in stage.needs):
                self.exact[stage.name] = stage(truth := Truth(self, index), self.exact)
                self.rounded[stage.name] = stage(noise := Noise(self, truth.values), self.rounded)
                for found in truth.found:
                    wanted = wanted - {found.row.name}
                    yield found._replace(row=self.judged(found.row, found.name, noise.errors[found.name]))

    def judged(self, row: Row, name: str, noise: float) -> Row:
        precision = self.precision
        if is_mel(name) and not fits_in(self.dump.read(row.name), precision):
            precision = "float32"  # as is usual: the mel is made in float32, and rounded later
        noise = max(noise, rounding(precision)) if math.isfinite(noise) else rounding(precision)
        return row._replace(noise=noise, tolerance=MARGIN[precision] * noise)

    def likeliest_name(self, spelled: str) -> str | None:
        """Our tensor of that shape whose values are nearest, if they are near or no other has the shape."""
        if spelled not in self.dump.types or not (x := self.dump.read(spelled)).size:
            return None
        theirs = sketch(x)
        found = [(distance(theirs, y), name) for name, shape, y in self.sketches if regroups(x.shape, shape)]
        error, name = min(found, key=lambda item: item[0], default=(0, None))
        return name if error < 0.5 or len(found) == 1 else None


def unrounded(samples: Array, stored: str) -> Array:
    """Samples that were saved in 16 bits may not be the ones that the port had. These might have been."""
    step = np.spacing(np.abs(samples).astype(as_dtype(stored))).astype(np.float32)
    jitter = np.random.default_rng(0).random(samples.size, np.float32) - 0.5
    return samples + step * jitter.reshape(samples.shape)
