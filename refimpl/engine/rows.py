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
    members = [*members, *[members[-1]] * (size - len(members))]
    state = np.zeros((FIELDS + capacity + 1, size), np.int32)
    rows, requests = unpack(state), [job.request for job, _ in members]
    rows.last[:] = [(row.tokens or job.request.prompt)[-1] for job, row in members]
    rows.num_generated[:] = [len(row.tokens) for _, row in members]
    rows.pos[:] = rows.num_generated + [len(request.prompt) - 1 for request in requests]
    rows.slot[:] = [job.slots[row.row] for job, row in members]
    rows.cross_slot[:] = [job.cross_slot for job, _ in members]
    rows.max_new_tokens[:] = [request.max_new_tokens for request in requests]
    rows.temperature[:] = [request.temperature for request in requests]
    rows.seed[:], rows.sum_logprob[:] = [row.seed for _, row in members], [row.score for _, row in members]
    rows.done[:] = [bool(request.beams) for request in requests]  # beams only offer candidates
    for i, (job, row) in enumerate(members):
        if job.request.rules.timestamps or job.request.beams:  # nothing else looks back at the tokens
            rows.output_ids[i, : len(row.tokens)] = row.tokens
    return state


def searches(members: Sequence[Member], size: int) -> Array:
    """The beam searches that have all their beams, and at most 32, as `Ops.advance_beams` takes them."""
    found = [
        (i, beams, size - i if i + beams == len(members) else beams)
        for i, (job, row) in enumerate(members)
        if row is job.live[0] and (beams := len(job.live)) == job.request.beams and beams <= 32
    ]
    return np.array(found, np.int32)
