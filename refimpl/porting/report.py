"""What `compare` found, as an object, a table, JSON and a plot."""

import json
import math
import os
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..output import atomic, printable


class Row(NamedTuple):
    name: str  # as the dump spells it
    shape: tuple[int, ...]
    expected: tuple[int, ...]  # the shape in a trace
    error: float = math.inf  # relative L2; infinite for a wrong shape, NaN or infinity
    noise: float = 0.0  # the error that rounding alone gives
    tolerance: float = 0.0
    worst: float = math.nan  # the largest absolute error
    peak: float = math.nan  # the port's largest magnitude

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True, repr=False)
class Report:
    first: str | None  # the first tensor that diverges
    cause: str | None  # None if nothing diverges, or no known mistake fits
    detail: str | None  # the cause in a sentence or two
    precision: str
    rows: list[Row]
    unknown: list[str]  # names in the dump that were not compared
    notes: list[str]
    coverage: dict[str, str]  # each part of the model: checked, partly checked, not checked or not run
    proposed: dict[str, str]  # a rename table for the unknown names, from their shapes and values

    @property
    def unchecked(self) -> list[str]:
        return [part for part, state in self.coverage.items() if state not in ("checked", "not run")]

    @property
    def ok(self) -> bool:
        """An unknown tensor may belong to an unchecked part, so a dump that has both does not pass."""
        return self.first is None and not (self.unknown and self.unchecked)

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has no infinity: such numbers become None."""
        rows = [row._asdict() | {"ok": row.ok} for row in self.rows]
        text = json.dumps({"ok": self.ok, **vars(self), "rows": rows})
        return json.loads(text, parse_constant=lambda _: None)

    def summary(self) -> str:
        if self.first is not None:
            return f"First divergence: {printable(self.first)}\nCause: {self.detail}"
        if not self.ok:
            return f"No verdict: there are unknown names, and unchecked parts ({', '.join(self.unchecked)})."
        return f"No divergence in {len(self.rows)} tensor{'s' * (len(self.rows) > 1)}, at {self.precision}."

    def __repr__(self) -> str:
        return f"<Report ok={self.ok} first={self.first!r} cause={self.cause!r}>"

    def __str__(self) -> str:
        width = max(len(name) for name in ["tensor", *(row.name for row in self.rows)])
        columns = ("error", "noise", "tolerance", "peak")
        lines = ["tensor".ljust(width) + "".join(f"{column:>11}" for column in columns)]
        for row in self.rows:
            numbers = "".join(f"{getattr(row, column):11.1e}" for column in columns)
            lines.append(row.name.ljust(width) + numbers + "  DIVERGES" * (not row.ok))
        lines += ["", "Coverage: " + ", ".join(f"{part} {state}" for part, state in self.coverage.items())]
        if self.unknown:
            lines.append(f"Unknown names, not compared: {', '.join(self.unknown)}")
        if self.proposed:
            lines.append(f"A likely table, to check and save for --rename: {json.dumps(self.proposed)}")
        return "\n".join([*map(printable, lines + self.notes), self.summary()])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw error against depth, over the noise floor. The format follows the file's suffix."""
        if not self.rows:
            raise InputError(f"{path}: there is nothing to plot, because no tensor was compared")
        figure, kind = canvas(path)
        axes, depth = figure.subplots(), range(len(self.rows))
        noise, tolerance = [row.noise for row in self.rows], [row.tolerance for row in self.rows]
        finite = [row.error for row in self.rows if math.isfinite(row.error)]
        low, high = min(noise) / 10, max(finite + tolerance) * 10
        errors = [min(max(row.error, low), high) for row in self.rows]  # zero and infinity sit on the edges
        edges = [x + side for x in depth for side in (-0.5, 0.5)]
        axes.fill_between(edges, low, [y for y in noise for _ in "lr"], color="0.85", label="noise floor")
        axes.plot(edges, [y for y in tolerance for _ in "lr"], "--", color="0.4", lw=1, label="tolerance")
        axes.plot(depth, errors, ".-", lw=1, clip_on=False, label="error")
        if bad := [x for x in depth if not self.rows[x].ok]:
            axes.plot(bad, [errors[x] for x in bad], "o", color="tab:red", clip_on=False, label="diverges")
        ticks = depth[:: -(-len(depth) // 40)]
        axes.set_xticks(ticks, [self.rows[x].name.removeprefix("model.") for x in ticks], rotation=90, size=7)
        axes.set(yscale="log", ylim=(low, high), xlabel="depth", ylabel="relative L2 error")
        axes.set_title("\n".join(textwrap.fill(line, 120) for line in self.summary().splitlines()), size=10)
        figure.legend(loc="outside right upper")
        with atomic(path) as partial:
            figure.savefig(partial, format=kind, dpi=120)


def canvas(path: str | os.PathLike[str]) -> tuple[Any, str]:
    """An empty figure, and the format in which it can be saved to `path`."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise InputError("a plot needs matplotlib: pip install matplotlib") from error
    figure, kind = Figure((11, 6), layout="constrained"), Path(path).suffix[1:].lower() or "png"
    if kind not in figure.canvas.get_supported_filetypes():
        raise InputError(f"{path}: a plot cannot be saved as .{kind}; use .png, .svg or .pdf")
    return figure, kind
