"""Names a cause: runs the failing steps again from the port's own tensors, with one mistake at a time."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..reference.arrays import Array
from .layouts import is_mel
from .measure import MARGIN, Finding, Follower, Measurement, distance
from .mistakes import FP16_MAX, Mistake
from .report import Row
from .stages import Stage
from .steps import Step, attend, front_end, normalise, product

# A search stops after this many runs of the suspect steps, or so many multiply-adds if that is more.
PASSES, WORK = 16, 5e11


class Cause(NamedTuple):
    name: str | None
    detail: str
    mistake: Mistake | None = None


class Guess(NamedTuple):
    mistake: Mistake
    sites: tuple[str, ...]


class Reached(Exception):
    """Ends a run at the tensor in question."""


class Replay(Follower):
    """One run up to the failing tensor. `memo` holds results that stand until the guess is first made."""

    def __init__(self, precision: str, search: "Search", guess: Guess | None = None) -> None:
        super().__init__(precision, search.run)
        self.search, self.guess, self.memo = search, guess, dict[str, Array]()
        self.stage, self.work = 0, 0.0

    def result(self, values: Mapping[str, Array]) -> Array:
        """The failing tensor. The stages before `self.stage` have their outputs in `values`."""
        values = dict(values)
        try:
            for stage in self.search.path[self.stage :]:
                values[stage.name] = stage(self, values)
                self.stage += 1
        except Reached as reached:
            return reached.args[0]
        raise AssertionError(f"{self.search.target} was not reached")

    def step(self, name: str, op: Step, *inputs: Any, site: str | None = None) -> Array:
        if name != self.search.target and name in self.run.followed:
            return self.widen(self.run.followed[name]())
        if name in self.memo and not (self.guess and (site or name) in self.guess.sites):
            return self.memo[name]
        return super().step(name, op, *inputs, site=site)

    def call(self, site: str, op: Step, *inputs: Any) -> Any:
        self.work += work(op, *inputs)
        if self.guess and op is self.guess.mistake.step and site in self.guess.sites:
            self.memo = {}
            return self.guess.mistake.wrong(self, *inputs)
        return super().call(site, op, *inputs)

    def see(self, name: str, x: Array) -> Array:
        if name == self.search.target:
            raise Reached(x)
        return super().see(name, x)


class Redraw(Replay):
    """Rounds to a stretched grid, which gives errors as large as before but independent of them."""

    def __init__(self, search: "Search", stretch: float) -> None:
        super().__init__(search.run.precision, search)
        self.stretch = stretch

    def narrow(self, x: Array) -> Array:
        x = self.widen(x)
        stretched = super().narrow(x * self.stretch) / self.stretch
        return stretched if self.short is None else np.where(super().narrow(x) == x, x, stretched)


class Baseline(Replay):
    """The run with no mistake. It notes where each could be made, and the first value too large for fp16."""

    def __init__(self, search: "Search", mistakes: Sequence[Mistake]) -> None:
        super().__init__(search.precision, search)
        self.mistakes = mistakes
        self.sites: dict[int, dict[str, None]] = defaultdict(dict)  # by the mistake's index, in order
        self.places: dict[str, tuple[int, float]] = {}  # a site's stage, and the work before it
        self.seen: dict[str, Array] = {}  # in the last stage
        self.checked = 0  # the last stage in which a norm or a matrix was found right
        self.overflow = ""

    def step(self, name: str, op: Step, *inputs: Any, site: str | None = None) -> Array:
        result = super().step(name, op, *inputs, site=site)
        if name in self.run.followed and op in (normalise, product):
            self.checked = self.stage
        return result

    def call(self, site: str, op: Step, *inputs: Any) -> Any:
        self.places.setdefault(site, (self.stage, self.work))
        for index, mistake in enumerate(self.mistakes):
            if mistake.step is op and mistake.applies(*inputs):
                self.sites[index][site] = None
        result = super().call(site, op, *inputs)
        if isinstance(result, np.ndarray) and not self.overflow and (peak := np.abs(result).max()) > FP16_MAX:
            self.overflow = f"{site} reaches {peak:.3g}, past 65504"
        return result

    def see(self, name: str, x: Array) -> Array:
        y = super().see(name, x)
        if self.stage == len(self.search.path) - 1:
            self.seen[name] = y
        return y


def work(op: Step, *inputs: Any) -> float:
    """Roughly the multiply-adds of a step, or as many as would take as long."""
    x = inputs[0]
    if op is product:
        return (x.size // x.shape[-1] + 30) * inputs[1].weight.size
    if op is attend:
        return x.size // x.shape[-1] * inputs[1].k.shape[1] * (2 * x.shape[-1] + 100)
    return 1e9 * len(x) if op is front_end else (100 if op is normalise else 200) * x.size + 1e6


class Search:
    """Runs again the stages that lead to one tensor, from the stage `start` on."""

    def __init__(self, run: Measurement, found: Finding, mistakes: Sequence[Mistake], start: int = 0) -> None:
        self.run, self.row, self.target, self.wanted = run, found.row, found.name, found.read()
        self.precision = "float64" if found.row.error < 1e-4 else "float32"  # well clear of the difference
        self.path = self.suspects(run.stages[start : found.stage + 1])
        self.baseline = Baseline(self, mistakes)
        self.right = self.baseline.result(run.exact)
        self.error, self.spent = self.distance(self.right), 0.0

    def suspects(self, stages: Sequence[Stage]) -> list[Stage]:
        """The last stage, and those that reach it without passing through a tensor of the dump."""
        path, needed = [stages[-1]], set(stages[-1].needs)
        for stage in reversed(stages[:-1]):
            made = all(name in self.run.exact for name in stage.needs)
            if made and stage.name in needed and self.run.followed.keys().isdisjoint(stage.names):
                path.insert(0, stage)
                needed.update(stage.needs)
        return path

    def attempt(self, guess: Guess) -> Array:
        ops = Replay(self.precision, self, guess)
        ops.stage, ops.memo = self.baseline.places[guess.sites[0]][0], self.baseline.seen
        result = ops.result(self.run.exact)
        self.spent += ops.work
        return result

    def distance(self, x: Array) -> float:
        """Ports that do not centre their frames fill the last three of a mel in many ways."""
        kept = np.s_[:, :-3] if is_mel(self.target) else np.s_[:]
        return distance(self.wanted[kept], x[kept])

    def guesses(self) -> list[Guess]:
        """Each mistake at one site, or repeated as a port would repeat it; the cheap and the likely first."""
        ranked = []
        for index, found in self.baseline.sites.items():
            mistake, scopes = self.baseline.mistakes[index], defaultdict(list)
            for site in found:
                in_block = bool(re.search(r"\.\d+\.", site))
                kind, stack = re.sub(r"\.\d+\.", ".N.", site), re.split(r"\.\d+\.", site)[0]
                for scope in (site, self.baseline.places[site][0], kind, (stack,), ("blocks", in_block), ()):
                    scopes[scope].append(site)
            for sites in dict.fromkeys(map(tuple, scopes.values())):
                (first, before), (last, _) = (self.baseline.places[site] for site in (sites[0], sites[-1]))
                spread = 1 if first == last else 2 + 20 * (len(sites) / len(found)) ** 2
                odds = mistake.odds * spread * (20 if mistake.step is front_end else 1)
                odds /= 100 if first < self.baseline.checked else 1  # an earlier tensor would have shown it
                ranked.append(((self.baseline.work - before) / odds, len(sites), Guess(mistake, sites)))
        return [guess for *_, guess in sorted(ranked, key=lambda item: item[:2])]

    def fit(self, guess: Guess) -> tuple[Guess, Array]:
        """The secant method on a mistake's one number. It gives up at once if that leads nowhere."""
        mistake, by = guess.mistake, guess.mistake.first
        if by is None:
            return guess, self.attempt(guess)
        last, before = 0.0, self.right
        for _ in range(6):
            wrong = partial(mistake.wrong, by=by)
            guess = guess._replace(mistake=mistake._replace(wrong=wrong, detail=mistake.detail.format(by)))
            result = self.attempt(guess)
            change = result - before
            share = float(np.vdot(self.wanted - before, change) / max(np.vdot(change, change), 1e-30))
            if not abs(share - 1) > 1e-3 or self.distance(before + share * change) > 0.8 * self.error:
                break
            last, by, before = by, last + share * (by - last), result
        return guess, result

    def cause(self, exhaustive: bool = False) -> Cause:
        """Tries guesses until one is beyond doubt or the work allowed is spent, and judges the best."""
        left, best, detail, guesses = self.error / 2, None, "No known mistake fits.", self.guesses()
        while guesses and (exhaustive or self.spent <= max(PASSES * self.baseline.work, WORK)):
            guess, result = self.fit(guesses.pop(0))
            if (error := self.distance(result)) < left:
                left, best = error, (guess, result)
            if error <= max(min(2 * self.row.noise, self.error / 3), self.error / 1000):
                guesses.clear()
        if best:
            mistake = best[0].mistake
            text = f"{mistake.cause} at {self.where(best[0], left)}: {mistake.detail}."
            text += f" That reproduces the tensor to within {left:.1e}."
            enough = max(self.row.tolerance, self.error * mistake.leaves)
            if left <= enough or left <= self.tolerance_with(*best):
                return Cause(mistake.cause, text, mistake)
            if left < self.error / 10:  # a weaker likeness is often chance
                detail += f" The nearest is {text}"
        if guesses:
            detail += f" {len(guesses)} guesses were not tried: dump more tensors, or pass --exhaustive."
        return Cause(None, detail)

    def redrawn(self, margin: float) -> Row:
        """The row with the most noise of up to five runs, ending once the error is within `margin` of it.

        The error of a few positions has few degrees of freedom, so one run's can be small by luck.
        """
        noise = self.row.noise
        for stretch in (1.13, 1.37, 1.61, 1.83):
            if self.row.error > margin * noise:
                noise = max(noise, distance(Redraw(self, stretch).result(self.run.rounded), self.right))
        noise = noise if math.isfinite(noise) else self.row.noise
        return self.row._replace(noise=noise, tolerance=margin * noise)

    def where(self, guess: Guess, left: float) -> str:
        """The dump's tensors may hide all but the last of a guess's sites."""
        *others, last = guess.sites
        if others and self.distance(self.attempt(guess._replace(sites=(last,)))) > 1.01 * left:
            return f"{last} and up to {len(others)} more before it"
        return last

    def tolerance_with(self, guess: Guess, result: Array) -> float:
        """A mistake changes the noise too: without its scale, attention magnifies rounding far more."""
        rounded = Replay(self.run.precision, self, guess).result(self.run.rounded)
        return MARGIN[self.run.precision] * min(distance(rounded, result), 1)
