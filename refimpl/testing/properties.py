"""What must hold of each op. A property takes the function under test and one case from strategies.py."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import signal, special

from ..backend import Ops
from ..engine.rows import unpack
from ..reference import ops, sampling
from ..reference.arrays import Array
from .plain import Plain
from .strategies import Case
from .tolerance import assert_close, is_float, tolerance

EXACT = Plain(Ops("float64"))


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
        return sum(tolerance(getattr(EXACT, self.op), case.values(), self.dtype.name) for case in cases)

    def assert_same(self, one: Case, other: Case) -> None:
        assert_close(self(other), self.result(one), self.allowed(one, other))


Property = Callable[[Subject, Case], None]


def exactly(case: Case) -> list[Any]:
    return [x.astype(np.float64) if is_float(x) else x for x in case.values()]


def agrees_with_float64(f: Subject, case: Case) -> None:
    assert_close(f(case), getattr(EXACT, f.op)(*exactly(case)), f.allowed(case))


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
        np.linalg.norm(f.result(case), axis=-1), np.linalg.norm(exactly(case)[0], axis=-1), 4 * allowed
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


def matches_scipy_convolution(f: Subject, case: Case) -> None:
    x, weight, bias, stride = exactly(case)
    padded = np.pad(x, [(0, 0), (1, 1), (0, 0)])
    wanted = [signal.correlate(padded, kernel.T[None], "valid", "direct") for kernel in weight]
    assert_close(f(case), np.concatenate(wanted, axis=-1)[:, ::stride] + bias, f.allowed(case))


def matches_numpy_fft(f: Subject, case: Case) -> None:
    (frames,) = exactly(case)
    allowed = tolerance(EXACT.spectrum, case.values(), case["frames"].dtype.name)
    assert_close(f(case), np.abs(np.fft.rfft(frames)) ** 2, allowed)


def draws_at_the_right_frequencies(f: Subject, case: Case) -> None:
    """A right sampler fails for about one token in 10^8. A token that is filtered out may never appear."""
    logits, temperature, top_k, top_p, _ = exactly(case)
    kept = logits[:1] / temperature
    kept = kept if top_k is None else sampling.keep_top_k(np, kept, top_k)
    kept = kept if top_p is None else sampling.keep_top_p(np, kept, top_p)
    chance, draws = ops.softmax(np, kept)[0], len(logits)
    counts = (np.asarray(f(case))[:, None] == np.arange(len(chance))).sum(axis=0)
    if counts.sum() != draws:
        raise AssertionError(f"{draws} rows gave {counts.sum()} token ids of the vocabulary")
    odds = np.minimum(special.bdtr(counts, draws, chance), special.bdtr(draws - counts, draws, 1 - chance))
    if odds[token := odds.argmin()] < 5e-9:
        raise AssertionError(
            f"token {token} was drawn {counts[token]} times in {draws}, not about {chance[token] * draws:.0f}"
        )


def chooses_as_the_reference(f: Subject, case: Case) -> None:
    (state, *beam_candidates), (wanted_state, *wanted_runners) = f(case), EXACT.next_token(*exactly(case))
    got, wanted = unpack(state)._asdict(), unpack(wanted_state)._asdict()
    allowed = tolerance(lambda x: ops.log_softmax(np, x), [case["logits"]], "float32")
    assert_close(got.pop("sum_logprob"), wanted.pop("sum_logprob"), allowed)
    for rows in (got, wanted):  # what lies past a row's tokens is never read
        rows["output_ids"] = np.where(
            np.arange(rows["output_ids"].shape[1]) < rows["num_generated"][:, None], rows["output_ids"], 0
        )
    for field in wanted:
        np.testing.assert_array_equal(got[field], wanted[field], f"in the rows' {field}")
    if wanted_runners:
        (ids, logprobs), (wanted_ids, wanted_logprobs) = beam_candidates, wanted_runners
        possible = wanted_logprobs > -np.inf
        np.testing.assert_array_equal(
            np.where(logprobs > -np.inf, ids, -1), np.where(possible, wanted_ids, -1)
        )
        assert_close(logprobs[possible], wanted_logprobs[possible], allowed)


# The definition comes last: an invariant that fails says more about the cause.
PROPERTIES: dict[str, list[Property]] = {
    "gelu": [agrees_with_float64],
    "silu": [agrees_with_float64],
    "swiglu": [agrees_with_float64],
    "softmax": [ignores_a_shift, agrees_with_float64],
    "linear": [agrees_with_float64],
    "conv1d": [matches_scipy_convolution, agrees_with_float64],
    "layer_norm": [ignores_the_scale, agrees_with_float64],
    "rms_norm": [ignores_the_scale, agrees_with_float64],
    "rope": [keeps_length, leaves_position_zero_alone, depends_on_relative_position, agrees_with_float64],
    "attention": [is_causal, grouped_equals_repeated_keys, agrees_with_float64],
    "spectrum": [matches_numpy_fft],
    "sample": [draws_at_the_right_frequencies],
    "embed": [agrees_with_float64],
    "fused_linear": [agrees_with_float64],
    "norm_linear": [agrees_with_float64],
    "logits": [agrees_with_float64],
    "cross_attention": [agrees_with_float64],
    "attention_scores": [agrees_with_float64],
    "attend": [agrees_with_float64],
    "next_token": [chooses_as_the_reference],
}
