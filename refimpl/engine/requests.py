"""A request, and the host's record of its progress: one hypothesis, several samples, or a beam search."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..reference.weights import Array


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int  # at least 1; the last one is never fed, so it may lie just past the context
    audio: Array | None = None  # on the backend: Whisper's [1500,D], or Voxtral's rows for prompt[cached:]
    temperature: float = 0.0
    seed: int = 0
    beams: int | None = None  # search with this many; the temperature is then not used
    samples: int = 1  # or draw this many and keep the best
    patience: float = 1.0  # a search ends when beams * patience hypotheses have stopped
    length_penalty: float | None = None  # rank by score / ((5 + length) / 6) ** this, not score / length
    probe: tuple[int, int] | None = None  # (position, token): report that token's raw probability there
    cached: int = 0  # prompt positions that the previous job left in a decoder of one place

    @property
    def width(self) -> int:
        return self.beams or self.samples


@dataclass(eq=False)
class Hypothesis:
    slot: int
    seed: int = 0
    tokens: list[int] = field(default_factory=list)  # without the stop token
    score: float = 0.0  # summed log-probability, with the stop token's
    stopped: bool = False


class Job:
    """A request inside a decoder. When `live` is empty it is finished, and `best` is its result."""

    def __init__(self, request: Request, place: int, first_slot: int) -> None:
        self.request, self.place = request, place
        seeds = np.random.SeedSequence(request.seed).generate_state(request.width).view(np.int32)
        self.slots = range(first_slot, first_slot + request.width)
        self.live = [Hypothesis(slot, int(seed)) for slot, seed in zip(self.slots, seeds)]
        self.ended: list[Hypothesis] = []
        self.probed: float | None = None
        self.logits: list[np.ndarray[Any, Any]] = []  # each step's raw [V], if the decoder keeps them

    @property
    def best(self) -> Hypothesis:
        alpha = self.request.length_penalty

        def merit(hypothesis: Hypothesis) -> float:
            length = len(hypothesis.tokens)
            return hypothesis.score / (max(length, 1) if alpha is None else ((5 + length) / 6) ** alpha)

        return max(self.ended or self.live, key=merit)

    def retire(self) -> None:
        """Set aside the samples that have stopped or reached the limit."""
        over = [h for h in self.live if h.stopped or len(h.tokens) >= self.request.max_new_tokens]
        self.ended += over
        self.live = [h for h in self.live if h not in over]

    def search(
        self, ids: Sequence[Sequence[int]], logprobs: Sequence[Sequence[float]], stop: Sequence[int]
    ) -> list[tuple[int, int]]:
        """One beam step from each live beam's likeliest tokens. Returns the slots to copy: (from, to)."""
        beams = self.request.width
        enough = max(round(beams * self.request.patience), 1)
        parents = self.live if self.live[0].tokens else self.live[:1]  # they all start out the same
        offers = [
            (float(np.float32(parent.score) + np.float32(logprob)), parent, token)
            for parent, tokens, values in zip(parents, ids, logprobs)
            for token, logprob in zip(tokens[: beams + 1], values)
            if logprob > -np.inf
        ]
        self.live = []
        for score, parent, token in sorted(offers, key=lambda offer: -offer[0]):
            if token not in stop:
                self.live.append(Hypothesis(parent.slot, 0, [*parent.tokens, token], score))
            elif len(self.ended) < enough:
                self.ended.append(Hypothesis(parent.slot, 0, parent.tokens, score, stopped=True))
            if len(self.live) == beams:
                break
        if (
            not self.live
            or len(self.ended) >= enough
            or len(self.live[0].tokens) >= self.request.max_new_tokens
        ):
            self.ended += self.live[: max(beams - len(self.ended), 0)]
            self.live = []
        # A parent's first child keeps its slot. The others move into the slots of beams that died out.
        heirs = {h.slot: h for h in reversed(self.live)}
        vacant, copies = [slot for slot in self.slots if slot not in heirs], []
        for hypothesis in self.live:
            if heirs[hypothesis.slot] is not hypothesis:
                copies.append((hypothesis.slot, vacant.pop()))
                hypothesis.slot = copies[-1][1]
        return copies
