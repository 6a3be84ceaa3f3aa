"""`Rows` as views of one int32 array, so that the state of a batch moves in a single copy."""

from collections.abc import Sequence

import numpy as np

from ..reference.arrays import Array
from ..reference.sampling import Rows
from .requests import Hypothesis, Job

FIELDS = len(Rows._fields) - 1
Member = tuple[Job, Hypothesis]


def unpack(state: Array) -> Rows:  # [FIELDS + S, B]
    rows = Rows._make([*(state[field] for field in range(FIELDS)), state[FIELDS:].T])
    return rows._replace(
        temperature=rows.temperature.view("float32"), sum_logprob=rows.sum_logprob.view("float32")
    )


def pack(members: Sequence[Member], size: int, capacity: int) -> Array:
    """Padding rows repeat the last real one, so they write the same values to the same places."""
    state = np.zeros((FIELDS + capacity + 1, size), np.int32)
    rows = unpack(state)
    for i, (job, hypothesis) in enumerate(members):
        request, count = job.request, len(hypothesis.tokens)
        rows.last[i] = (hypothesis.tokens or request.prompt)[-1]
        rows.pos[i] = len(request.prompt) + count - 1
        rows.slot[i], rows.cross_slot[i] = job.slots[hypothesis.row], job.cross_slot
        rows.num_generated[i], rows.max_new_tokens[i] = count, request.max_new_tokens
        rows.seed[i], rows.temperature[i] = hypothesis.seed, request.temperature
        rows.sum_logprob[i], rows.output_ids[i, :count] = hypothesis.score, hypothesis.tokens
    state[:, len(members) :] = state[:, len(members) - 1, None]
    return state
