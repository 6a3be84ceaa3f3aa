"""A request, and the host's record of its progress: one hypothesis, several samples, or a beam search."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne

import numpy as np

from ..reference.arrays import Array
from ..reference.sampling import Rules, row_seeds


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int  # at least 1; the last one is never fed, so it may lie just past the context
    audio: Array | None = None  # on the backend: Whisper's [1500,D], or Voxtral's rows after the prefix
    temperature: float = 0.0
    seed: int = 0
    rules: Rules = field(default_factory=Rules)
    beams: int | None = None  # search with this many; the temperature is then not used
    samples: int = 1  # or draw this many and keep the best
    patience: float = 1.0  # a search ends when beams * patience hypotheses have stopped
    length_penalty: float | None = None  # rank by score / ((5 + length) / 6) ** this, not score / length
    probe: int | None = None  # a position of the prompt, at which to report raw probabilities
    probe_tokens: range = range(0)  # of these tokens
    keep_logits: bool = False
    prefix: Array | None = None  # [layers, 2, n, K, d]: the KV cache of the first n tokens of the prompt
    num_cached: int = 0  # that n
    keep_cache: bool = False

    @property
    def num_rows(self) -> int:
        return self.beams or self.samples

    @property
    def max_length(self) -> int:
        """The most positions that it can fill in the KV cache."""
        return len(self.prompt) + self.max_new_tokens - 1


@dataclass(eq=False)
class Hypothesis:
    row: int  # which of its job's slots it uses
    seed: int = 0
    tokens: list[int] = field(default_factory=list)  # without the stop token
    score: float = 0.0  # summed log-probability, with the stop token's
    stopped: bool = False


class Job:
    """A request that is running. When `live` is empty it is finished, and `best` is its result."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.slots: list[int] = []  # in the KV cache, one for each row
        self.cross_slot = 0
        self.live = [Hypothesis(*pair) for pair in enumerate(row_seeds(request.seed, request.num_rows))]
        self.ended: list[Hypothesis] = []
        self.error: Exception | None = None
        self.probed: Array = np.zeros(0)  # the probabilities of `probe_tokens`
        self.logits: list[Array] = []  # with `keep_logits`: each step's raw [V]
        self.cache: Array | None = None  # with `keep_cache`, once it has left the batch: the next `prefix`

    @property
    def length(self) -> int:
        """The positions that it has filled in the KV cache. The newest token has none until it is fed."""
        best = self.live[0] if self.live else self.best
        return len(self.request.prompt) + len(best.tokens) + best.stopped - 1

    @property
    def best(self) -> Hypothesis:
        alpha = self.request.length_penalty

        def merit(hypothesis: Hypothesis) -> float:
            length = len(hypothesis.tokens)
            return hypothesis.score / (max(length, 1) if alpha is None else ((5 + length) / 6) ** alpha)

        return max(self.ended or self.live, key=merit)

    def retire(self) -> None:
        """Set aside the hypotheses that have stopped or reached the limit."""
        over = [h for h in self.live if h.stopped or len(h.tokens) >= self.request.max_new_tokens]
        self.ended += over
        self.live = [h for h in self.live if h not in over]

    def beam_step(
        self, ids: Sequence[Sequence[int]], scores: Sequence[Sequence[float]]
    ) -> list[tuple[int, int, int, int]]:
        """Extend the beams, given each one's candidates and what they would score. Returns KV copies."""
        beams, stop = self.request.num_rows, self.request.rules.stop
        enough = max(round(beams * self.request.patience), 1)
        parents = self.live if self.live[0].tokens else self.live[:1]  # they all start out the same
        totals = [score for row in scores[: len(parents)] for score in row[: beams + 1]]
        self.live = []
        for i in sorted(range(len(totals)), key=totals.__getitem__, reverse=True):
            beam, rank = divmod(i, beams + 1)
            parent, token = parents[beam], ids[beam][rank]
            if len(self.live) == beams or totals[i] == -np.inf:
                break
            if token not in stop:
                self.live.append(Hypothesis(parent.row, 0, [*parent.tokens, token], totals[i]))
            elif len(self.ended) < enough:
                self.ended.append(Hypothesis(parent.row, 0, parent.tokens, totals[i], stopped=True))
        if (
            not self.live
            or len(self.ended) >= enough
            or len(self.live[0].tokens) >= self.request.max_new_tokens
        ):
            self.ended += self.live[: max(beams - len(self.ended), 0)]
            self.live = []
        # A parent's first child keeps its slot. The others move into the slots of beams that died out.
        first_children = {h.row: h for h in reversed(self.live)}
        vacant, copies = [row for row in range(beams) if row not in first_children], []
        cached, offset = {parent.row: parent.tokens for parent in parents}, len(self.request.prompt)
        for hypothesis in self.live:
            if first_children[hypothesis.row] is not hypothesis:
                source, hypothesis.row = hypothesis.row, vacant.pop()
                new, old = cached[source], cached.get(hypothesis.row)
                start = 0 if old is None else offset + common_prefix(new, old)
                copies.append((self.slots[source], self.slots[hypothesis.row], start, offset + len(new)))
        return copies


def common_prefix(first: list[int], second: list[int]) -> int:
    """Its length, for two lists that are equally long."""
    return next(compress(count(), map(ne, first, second)), len(first))
