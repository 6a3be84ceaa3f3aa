"""`Rows` as views of one int32 array, so that the state of a batch moves in a single copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..reference.sampling import Rows
from ..reference.weights import Array
from .requests import Hypothesis, Job

FIELDS = len(Rows._fields) - 1
Member = tuple[Job, Hypothesis]


def unpack(state: Array) -> Rows:  # [FIELDS + S, B]
    rows = Rows._make([*(state[field] for field in range(FIELDS)), state[FIELDS:].T])
    return rows._replace(temperature=rows.temperature.view("float32"), score=rows.score.view("float32"))


def pack(members: Sequence[Member], size: int, capacity: int) -> np.ndarray[Any, Any]:
    """Spare rows repeat the first one: they write the same values to the same places."""
    state = np.zeros((FIELDS + capacity + 1, size), np.int32)
    rows = unpack(state)
    for i, (job, hypothesis) in enumerate(members):
        request, made = job.request, len(hypothesis.tokens)
        rows.last[i] = (hypothesis.tokens or request.prompt)[-1]
        rows.pos[i] = len(request.prompt) + made - 1
        rows.slot[i], rows.source[i] = hypothesis.slot, job.place
        rows.num_generated[i], rows.limit[i] = made, request.max_new_tokens
        rows.seed[i], rows.temperature[i] = hypothesis.seed, request.temperature
        rows.score[i], rows.new[i, :made] = hypothesis.score, hypothesis.tokens
    state[:, len(members) :] = state[:, :1]
    return state
