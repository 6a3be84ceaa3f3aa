"""From a dump to a report."""

import math
from collections.abc import Iterable

import numpy as np

from ..backend import as_dtype
from ..errors import InputError
from ..reference.weights import Linear
from .diagnose import Cause, Search
from .dump import Dump, key
from .layouts import is_mel
from .measure import MARGIN, SHORT, Finding, Measurement, fits_in, rounding
from .mistakes import CAST, MISTAKES, casts
from .report import Report, Row
from .stages import Inputs, Stage, with_ancestors
from .steps import QUANTISED, activate, float_type, normalise

SUBTLE = [mistake for mistake in MISTAKES if mistake.subtle]


def coarsest(dump: Dump, names: Iterable[str], stated: str | None) -> str:
    """float64 counts as float32, in which such a port often keeps its mel, its norms or its angles."""
    mels = {name for ours, spellings in dump.spellings.items() if is_mel(ours) for name in spellings}
    stored = {dump.types.get(name) for name in set(names) - mels or names}
    return next((k for k in (*QUANTISED, *SHORT) if k == stated or (k in SHORT and k in stored)), "float32")


def judge(dump: Dump, inputs: Inputs, stated: str | None, exhaustive: bool) -> Report:
    def num_logits(head: Linear) -> int | None:
        sizes = [dump.read(spelled).size for spelled in dump.find(head.name) if "tokens" in inputs]
        return sizes[0] // (len(inputs["tokens"]) * len(head.weight)) if sizes else None

    stages, notes = dump.plan.stages(inputs, num_logits), []
    check_inputs(dump, stages, inputs)
    names = {name for ours, spellings in dump.spellings.items() if ours not in inputs for name in spellings}
    run = Measurement(dump, stages, inputs, coarsest(dump, names, stated), None)
    findings, cause = examine(run, names, exhaustive)
    compared = {finding.row.name for finding in findings}
    unknown = sorted(names - compared)
    proposed = {name: ours for name in unknown if (ours := run.likeliest_name(name))}
    # A tensor that was not compared must not loosen the tolerances.
    if (precision := coarsest(dump, compared, stated)) != run.precision and compared:
        run = Measurement(dump, stages, inputs, precision, None)
        findings, cause = examine(run, compared, exhaustive)
    if stated not in (None, precision):
        why = "the finest that is told apart" if precision == "float32" else "in which tensors are stored"
        notes.append(f"The tolerances are those of {precision}, {why}.")
    if cause and cause.mistake and cause.name == CAST:
        notes.append(f"The port's RoPE is less exact than ours, which is allowed: {cause.mistake.detail}.")
        run = Measurement(dump, stages, inputs, precision, cause.mistake)
        findings, cause = examine(run, compared, exhaustive)
    rows = [finding.row for finding in findings]
    if not rows and not proposed:
        held = ", ".join(unknown[:3]) + ", ..." * (len(unknown) > 3) or "only the inputs"
        wanted = f"it needs `tokens`, and names that look like {stages[-1].needs[0]}"
        raise InputError(f"{dump.origin}: nothing to compare; it holds {held}; {wanted}")
    if wide := [row.name for row in rows if row.ok and row.tolerance > 0.25]:
        notes.append(f"A mistake could hide in the wide tolerance of {wide[0]}; dump tensors before it too.")
    first = next((row for row in rows if not row.ok), None)
    if first and cause and not cause.name and precision not in QUANTISED and 1e-3 < first.error < 0.5:
        notes.append(f"If the port is quantised, pass --precision {' or '.join(QUANTISED)}.")
    name, detail = (cause.name, cause.detail) if cause else (None, None)
    where, covered = first.name if first else None, coverage(stages, inputs, findings)
    return Report(where, name, detail, precision, rows, unknown, notes, covered, proposed)


def check_inputs(dump: Dump, stages: list[Stage], inputs: Inputs) -> None:
    """A tensor that cannot be checked for want of an input must not pass for correct."""
    for stage in stages:
        lacking = with_ancestors(stages, [stage.name], inputs) & {"audio", "tokens"} - set(inputs)
        module = key(dump.plan, stage.name).partition(".")[0]
        for ours, spellings in dump.spellings.items() if lacking else ():
            if ours.partition(".")[0] == module:
                raise InputError(f"{dump.origin}: it has no `{min(lacking)}`, needed to check {spellings[0]}")


def coverage(stages: list[Stage], inputs: Inputs, findings: list[Finding]) -> dict[str, str]:
    """A stage is checked if its output was compared, or a later output that depends on it."""
    ends = [stages[f.stage].name for f in findings if f.name in stages[f.stage].names]
    checked, begun = with_ancestors(stages, ends, inputs), {stages[f.stage].name for f in findings}
    used = with_ancestors(stages, [stages[-1].name], inputs) - set(inputs)

    def state(part: str) -> str:
        names = {stage.name for stage in stages if stage.part == part}
        if not with_ancestors(stages, names, inputs) & used:
            return "not run"  # the dump starts from its mel, or its tokens have no place for audio
        if names <= checked:
            return "checked"
        return "partly checked" if names & (checked | begun) else "not checked"

    return {part: state(part) for part in dict.fromkeys(stage.part for stage in stages)}


def examine(run: Measurement, names: set[str], exhaustive: bool) -> tuple[list[Finding], Cause | None]:
    """Every tensor's finding, and the cause of the first that diverges."""
    findings, cause, checked = [], None, -1
    for finding in run.findings(names):
        if cause is None:
            finding, cause = weigh(run, finding, min(checked + 1, finding.stage), exhaustive)
        findings.append(finding)
        checked = finding.stage
    return findings, cause


def weigh(run: Measurement, finding: Finding, start: int, exhaustive: bool) -> tuple[Finding, Cause | None]:
    """Looks closer at a tensor near its tolerance, from the stage `start` on. Explains one that diverges."""
    row, name = finding.row, finding.name
    if row.tolerance < row.error < 8 * row.tolerance and not is_mel(name):
        row = Search(run, finding, [], start).redrawn(MARGIN[run.precision])
        finding = finding._replace(row=row)
    if 2 * row.noise < row.error <= row.tolerance and may_hide(run, finding):
        search = Search(run, finding, SUBTLE, start)
        if (cause := search.cause()).name and not (row := search.redrawn(2)).ok:
            return finding._replace(row=row), cause
    return finding, None if finding.row.ok else explain(run, finding, exhaustive)


def may_hide(run: Measurement, finding: Finding) -> bool:
    """Whether a subtle mistake can be told from noise. Further on, a few positions fit one by chance."""
    if finding.op in (normalise, activate):
        return True
    ends_stage = finding.name in run.stages[finding.stage].names
    return ends_stage and run.precision == "float32" and finding.read().shape[1] >= 4


def explain(run: Measurement, finding: Finding, exhaustive: bool) -> Cause:
    row, precision = finding.row, run.precision
    if not finding.well_shaped:
        return misshapen(row, is_mel(finding.name))
    stored = run.dump.read(row.name)
    for kind in SHORT if precision == "float32" else ():
        if row.error < 30 * rounding(kind) and fits_in(stored, kind):
            return Cause("16-bit rounding", f"Every value fits in {kind}, so pass --precision {kind}.")
    allowed = () if precision == "float32" else casts(as_dtype(float_type(precision)))
    search = Search(run, finding, [*MISTAKES, *allowed])
    if precision == "float16" and search.baseline.overflow and not row.peak < 64000:  # infinite, or clamped
        return Cause("fp16 overflow", f"fp16 overflow: {search.baseline.overflow}.")
    if math.isfinite(row.error):
        return search.cause(exhaustive)
    bad = ~np.isfinite(stored.astype(np.float32))
    count = f"{bad.sum()} of {bad.size} values are not finite, the first at {np.argwhere(bad)[0].tolist()}"
    if precision == "float16":
        return Cause("fp16 overflow", f"Probably fp16 overflow of a square or a score in a step: {count}.")
    return Cause("NaN or infinity", f"{count}. Dump logits before any token is suppressed.")


def misshapen(row: Row, in_mel: bool) -> Cause:
    detail = f"Its shape is {list(row.shape)}, where {list(row.expected)} is expected."
    frames = row.expected[-1]
    if in_mel and {frames - 2, frames - 3} & set(row.shape):
        return Cause("uncentred frames", f"{detail} Uncentred frames are that many fewer.")
    return Cause("wrong shape", detail + " Pad the audio to 30 s, and drop the last frame." * in_mel)
