"""A plain generation loop for one prompt: prefill, then one token a step through the KV cache."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from . import sampling
from .arrays import Array
from .layers import LanguageModel, final, kv_shape, positions
from .ops import ArrayOps
from .sampling import Rows, Rules
from .weights import KV


def generate(
    ops: ArrayOps,
    w: LanguageModel,
    states: Callable[..., Iterator[Array]],
    prompt: Sequence[int],
    audio: Sequence[KV] | Array | None,
    max_new_tokens: int,
    rules: Rules = Rules(),  # noqa: B008
    temperature: float = 0.0,
    seed: int = 0,
) -> list[int]:
    """The new tokens, with the stop token if one came. `audio` is what the model's `states` takes."""
    xp = ops.xp
    empty = ops.narrow(xp.zeros((1, len(prompt) + max_new_tokens, *kv_shape(w))))
    caches = [KV(empty, empty) for _ in w.blocks]
    masks = sampling.make_masks(xp, rules, w.head.weight.shape[0])
    zero = xp.zeros((1,), dtype=xp.int32)
    rows = Rows._make([zero] * len(Rows._fields))._replace(
        pos=zero + (len(prompt) - 1),
        max_new_tokens=zero + max_new_tokens,
        seed=zero + sampling.row_seeds(seed, 1)[0],
        temperature=xp.full((1,), temperature, dtype=xp.float32),
        sum_logprob=xp.zeros((1,), dtype=xp.float32),
        output_ids=xp.zeros((1, max_new_tokens), dtype=xp.int32),
    )
    tokens, pos = xp.asarray(np.array([prompt], np.int32)), positions(ops, 1, len(prompt))
    while max_new_tokens and not int(rows.done[0]):
        x = final(states(ops, w, tokens, pos, caches, audio))
        logprobs = sampling.apply_rules(xp, ops.logits(x[:, -1, :], w.norm, w.head), rows, rules, masks)
        rows = sampling.append(xp, rows, sampling.sample(xp, logprobs, rows, rules), logprobs, masks)
        tokens, pos = rows.last[:, None], rows.pos[:, None]
        audio = audio if isinstance(audio, Sequence) else None  # Voxtral's audio is part of its prompt
    return [int(rows.output_ids[0, i]) for i in range(int(rows.num_generated[0]))]
