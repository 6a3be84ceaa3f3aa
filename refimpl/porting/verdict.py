"""From a dump and a model's weights to a report."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ..backend import as_dtype
from ..errors import InputError
from ..reference.arrays import Array
from ..reference.weights import Linear
from .diagnose import Cause, Search
from .dump import Dump, is_mel, key
from .measure import MARGIN, Finding, Measurement, Port, Reading, fits_in, rounding
from .mistakes import CAST, MISTAKES, casts
from .report import Report, Row
from .stages import Stage, stages_of

SHORT = ("bfloat16", "float16")  # the coarser first
SUBTLE = [mistake for mistake in MISTAKES if mistake.subtle]


def stored_types(dump: Dump, names: set[str]) -> dict[str, str]:
    types = {}
    for name in names:
        with suppress(InputError):  # that matters only if it comes to be compared
            types[name] = dump.read(name).dtype.name
    return types


def coarsest(types: Mapping[str, str], stated: str | None) -> str:
    """float64 counts as float32, in which such a port often keeps its mel, its norms or its angles."""
    stored = {kind for name, kind in types.items() if not is_mel(key(name))} or set(types.values())
    return next((kind for kind in SHORT if kind == stated or kind in stored), "float32")


def judge(
    weights: Any, dump: Dump, inputs: Mapping[str, Array], stated: str | None, exhaustive: bool
) -> Report:
    def rows_of(head: Linear) -> int | None:
        sizes = [dump.read(spelled).size for spelled in dump.find(head.name)]
        return (
            sizes[0] // (len(inputs["tokens"]) * len(head.weight)) if sizes and "tokens" in inputs else None
        )

    stages = stages_of(weights, inputs, rows_of)
    names = set(dump.readers) - {spelled for name in inputs for spelled in dump.find(name)}
    check_inputs(dump, names, stages, inputs)
    known = {name for name in names if is_under(name, stages)}
    types, notes = stored_types(dump, known), []
    precision = coarsest(types, stated)
    rows, cause = examine(Port(dump, precision), stages, inputs, known, exhaustive)
    if not rows:
        held = ", ".join(sorted(names)[:3]) + ", ..." * (len(names) > 3) or "only the inputs"
        example = stages[-1].needs[0]
        raise InputError(f"{dump.origin}: nothing to compare; it holds {held}, and names look like {example}")
    # A tensor that was not compared must not loosen the tolerances.
    if precision != (precision := coarsest({row.name: types[row.name] for row in rows}, stated)):
        rows, cause = examine(Port(dump, precision), stages, inputs, known, exhaustive)
    if stated not in (None, precision):
        why = "the finest that is told apart" if precision == "float32" else "in which tensors are stored"
        notes.append(f"The tolerances are those of {precision}, {why}.")
    if cause and cause.mistake and cause.name == CAST:
        notes.append(
            f"The port's RoPE is less exact than it could be, which is allowed: {cause.mistake.detail}."
        )
        rows, cause = examine(Port(dump, precision, cause.mistake), stages, inputs, known, exhaustive)
    first = next((row.name for row in rows if not row.ok), None)
    name, detail = (cause.name, cause.detail) if cause else (None, None)
    return Report(first, name, detail, precision, rows, sorted(names - {row.name for row in rows}), notes)


def is_under(name: str, stages: list[Stage]) -> bool:
    """Whether a name belongs to the same top-level module as one of these stages."""
    tops = {key(stage.name).partition(".")[0] for stage in stages}
    beside_blocks = {"wte", "wpe", "embed_tokens"} if tops & {"h", "layers"} else set()
    return key(name).partition(".")[0] in tops | beside_blocks


def check_inputs(dump: Dump, names: set[str], stages: list[Stage], inputs: Mapping[str, Array]) -> None:
    """A tensor that cannot be checked for want of an input must not pass for correct."""
    lacks = {name: name for name in ("audio", "tokens") if name not in inputs}
    for stage in stages:
        lacking = next((lacks[name] for name in stage.needs if name in lacks), None)
        if lacking and stage.name not in inputs:
            lacks[stage.name] = lacking
            if stuck := sorted(name for name in names if is_under(name, [stage])):
                raise InputError(f"{dump.origin}: it has no `{lacking}`, which is needed to check {stuck[0]}")


def examine(
    port: Port, stages: list[Stage], inputs: Mapping[str, Array], names: set[str], exhaustive: bool
) -> tuple[list[Row], Cause | None]:
    run, rows, cause, checked = Measurement(port, stages, inputs), [], None, -1
    for finding in run.findings(names):
        if cause is None:
            finding, cause = weigh(run, finding, min(checked + 1, finding.stage), exhaustive)
        rows.append(finding.row)
        checked = finding.stage
    return rows, cause


def weigh(run: Measurement, finding: Finding, start: int, exhaustive: bool) -> tuple[Finding, Cause | None]:
    """Looks closer at a tensor near its tolerance, from the stage `start` on. Explains one that diverges."""
    row, name = finding.row, finding.reading.name
    if row.tolerance < row.error < 8 * row.tolerance and not is_mel(name):
        row = Search(run, finding, [], start).redrawn(MARGIN[run.port.precision])
        finding = finding._replace(row=row)
    if 2 * row.noise < row.error <= row.tolerance and may_hide(finding.reading, run.port.precision):
        search = Search(run, finding, SUBTLE, start)
        if (cause := search.cause()).name and not (row := search.redrawn(2)).ok:
            return finding._replace(row=row), cause
    return finding, None if finding.row.ok else explain(run, finding, exhaustive)


def may_hide(reading: Reading, precision: str) -> bool:
    """Whether a subtle mistake can be told from noise. Further on, a few positions fit one by chance."""
    if re.search(r"(norm\d?|ln_f|activation_fn|act|gelu)$", reading.name):
        return True
    ends_stage = re.search(r"(\.\d+|coder|logits)$", key(reading.name))
    return bool(ends_stage) and precision == "float32" and reading.shape[1] >= 4


def explain(run: Measurement, finding: Finding, exhaustive: bool) -> Cause:
    row, precision = finding.row, run.port.precision
    if finding.reading.layout < 0:
        return misshapen(row, is_mel(finding.reading.name))
    stored = run.port.dump.read(row.name)
    for kind in SHORT if precision == "float32" else ():
        if row.error < 30 * rounding(kind) and fits_in(stored, kind):
            return Cause(
                "16-bit rounding", f"Every value fits in {kind}. For such a port, pass --precision {kind}."
            )
    search = Search(run, finding, MISTAKES + (casts(as_dtype(precision)) if precision in SHORT else []))
    if precision == "float16" and search.survey.overflow and not row.peak < 64000:  # infinite, or clamped
        return Cause("fp16 overflow", f"fp16 overflow: {search.survey.overflow}.")
    if math.isfinite(row.error):
        return search.cause(exhaustive)
    bad = ~np.isfinite(stored.astype(np.float32))
    count = (
        f"{bad.sum()} of {bad.size} values are NaN or infinite, the first at {np.argwhere(bad)[0].tolist()}"
    )
    if precision == "float16":
        return Cause(
            "fp16 overflow", f"Probably fp16 overflow inside a step, as of a square or a score: {count}."
        )
    return Cause("NaN or infinity", f"{count}. Dump logits before any token is suppressed.")


def misshapen(row: Row, in_mel: bool) -> Cause:
    detail = f"Its shape is {list(row.shape)}, where {list(row.expected)} is expected."
    frames = row.expected[-1]
    if in_mel and {frames - 2, frames - 3} & set(row.shape):
        return Cause("uncentred frames", f"{detail} Uncentred frames are that many fewer.")
    return Cause("wrong shape", detail + " Pad the audio to 30 s, and drop the last frame." * in_mel)
