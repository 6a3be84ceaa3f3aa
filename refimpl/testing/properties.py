"""What must hold of each op. A property takes the function under test and one case from cases.py."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from ..reference.arrays import Array
from . import oracles
from .cases import BUILDERS, Case, dtype_of
from .tolerance import assert_close, is_float, named, tolerance, widened


def expected(op: str, case: Case) -> dict[str, Array]:
    return named(getattr(oracles, op)(*widened(case.values())))


def allowed_error(op: str, case: Case, dtype: str) -> float:
    if op == "round_to_fp8":
        return 0.0
    if op == "next_token":  # a nudge would break ties, and so choose other tokens
        return tolerance(lambda x: special.log_softmax(x, axis=-1), [case["logits"]], "float32")
    return tolerance(getattr(oracles, op), case.values(), dtype_of(op, dtype))


class Subject(NamedTuple):
    op: str
    function: Callable[..., Any]
    dtype: np.dtype[Any]

    def __call__(self, case: Case) -> Any:
        """It gets copies to overwrite. Few libraries take numpy's bfloat16, so that comes as float32."""
        kinds = {"bfloat16": "float32"} if self.dtype.name == "bfloat16" else {}
        args = (
            x.astype(kinds.get(x.dtype.name, x.dtype)) if isinstance(x, np.ndarray) else x
            for x in case.values()
        )
        return self.function(*args)

    def result(self, case: Case) -> Array:
        return np.asarray(self(case)).astype(np.float64)

    def allowed(self, *cases: Case) -> float:
        return sum(allowed_error(self.op, case, self.dtype.name) for case in cases)

    def assert_same(self, one: Case, other: Case) -> None:
        assert_close(self(other), self.result(one), self.allowed(one, other))


def agrees_with_float64(f: Subject, case: Case) -> None:
    """Integers must be exact."""
    got, allowed = named(f(case)), f.allowed(case)
    for name, wanted in expected(f.op, case).items():
        assert_close(got[name], wanted, allowed * is_float(wanted), f" of {name}" * (name != "output"))


def ignores_a_shift(f: Subject, case: Case) -> None:
    """A shift of 100 overflows an exponential that does not subtract the maximum first."""
    for shift in (2, 100, -100):
        f.assert_same(case, case.but(x=case["x"] + f.dtype.type(shift)))


def ignores_the_scale(f: Subject, case: Case) -> None:
    """Values in the thousands overflow a square that is taken in float16."""
    for largest in (4, 4000):
        scale = 2.0 ** min(int(np.log2(largest / float(np.abs(case["x"]).max()))), 12)
        f.assert_same(case, case.but(x=case["x"] * f.dtype.type(scale), eps=case["eps"] * scale**2))


def keeps_length(f: Subject, case: Case) -> None:
    """It holds at any angle, so the rounding of large angles is no excuse."""
    allowed = f.allowed(case.but(pos=0 * case["pos"]))
    assert_close(
        np.linalg.norm(f.result(case), axis=-1),
        np.linalg.norm(case["x"].astype(np.float64), axis=-1),
        4 * allowed,
    )


def leaves_position_zero_alone(f: Subject, case: Case) -> None:
    """Attention cannot see an offset that queries and keys share, but a cache made elsewhere can."""
    start = case.but(pos=0 * case["pos"])
    assert_close(f.result(start), case["x"].astype(np.float64), f.allowed(start))


def depends_on_relative_position(f: Subject, case: Case) -> None:
    """The products of rotated vectors stay the same when all positions move together."""
    later = case.but(pos=case["pos"] + 37)
    before, after = (np.einsum("bthd,bshd->bhts", y, y) for y in (f.result(case), f.result(later)))
    assert_close(after, before, f.allowed(case, later) * 2 * float(np.sqrt(before.max())))


def is_causal(f: Subject, case: Case) -> None:
    if (pos := case["pos"]) is None:
        return
    past = (pos.shape[1] + 1) // 2  # the queries to watch
    future = (np.arange(case["k"].shape[1]) > pos[:, past - 1, None])[:, :, None, None]
    changed = case.but(**{name: np.where(future, f.dtype.type(50), case[name]) for name in "kv"})
    assert_close(f.result(changed)[:, :past], f.result(case)[:, :past], 2 * f.allowed(case))


def grouped_equals_repeated_keys(f: Subject, case: Case) -> None:
    if (group := case["q"].shape[2] // case["k"].shape[2]) > 1:
        f.assert_same(case, case.but(**{name: case[name].repeat(group, axis=2) for name in "kv"}))


def draws_at_the_right_frequencies(f: Subject, case: Case) -> None:
    """A right sampler fails for about one token in 10^8. A token that is filtered out may never appear."""
    chance, draws = expected("sample", case)["output"][0], len(case["logits"])
    counts = (np.asarray(f(case))[:, None] == np.arange(len(chance))).sum(axis=0)
    if counts.sum() != draws:
        raise AssertionError(f"{draws} rows gave {counts.sum()} token ids of the vocabulary")
    odds = np.minimum(special.bdtr(counts, draws, chance), special.bdtr(draws - counts, draws, 1 - chance))
    if odds[token := odds.argmin()] < 5e-9:
        raise AssertionError(
            f"token {token} was drawn {counts[token]} times in {draws}, not about {chance[token] * draws:.0f}"
        )


# Laws come before the definition, because one that fails says more about the cause.
PROPERTIES: dict[str, list[Callable[[Subject, Case], None]]] = {
    **{op: [agrees_with_float64] for op in BUILDERS},
    "softmax": [ignores_a_shift, agrees_with_float64],
    "layer_norm": [ignores_the_scale, agrees_with_float64],
    "rms_norm": [ignores_the_scale, agrees_with_float64],
    "rope": [keeps_length, leaves_position_zero_alone, depends_on_relative_position, agrees_with_float64],
    "attention": [is_causal, grouped_equals_repeated_keys, agrees_with_float64],
    "sample": [draws_at_the_right_frequencies],
}
