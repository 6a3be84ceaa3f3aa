"""Hypothesis strategies: one for each op, named after it. Each takes a dtype's name and draws a `Case`.

Sizes favour what fast kernels cover (multiples of 32; heads of 64, 80 and 128), and include odd ones.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import numpy as np
from hypothesis import strategies as st

from ..backend import as_dtype
from ..engine.rows import FIELDS, unpack
from ..reference.arrays import Array
from ..reference.ops import quantize
from ..reference.sampling import Rules, Timestamps

T = TypeVar("T")
WIDTHS = (64, 128, 32, 160, 256, 18, 50)
HEAD_SIZES = (64, 128, 80, 6)
LENGTHS = (1, 5, 1, 2, 17, 70)
CAPACITIES = (75, 128, 9, 200, 1)


class Case(dict[str, Any]):
    """A function's arguments, by name and in order."""

    def but(self, **changes: Any) -> "Case":
        return Case(self | changes)

    def __repr__(self) -> str:
        shown = (f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else x for x in self.values())
        return f"Case({', '.join(f'{name}={x}' for name, x in zip(self, shown))})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


class Maker:
    """Hypothesis picks the shapes, the options and a seed. numpy fills the arrays, which is far faster."""

    def __init__(self, draw: st.DrawFn, dtype: str) -> None:
        self.draw, self.dtype = draw, dtype
        self.wide = "float64" if dtype == "float64" else "float32"
        self.rng = np.random.default_rng(draw(st.integers(0, 2**32)))

    def one_of(self, *values: T) -> T:
        """Turned by the seed, or a run of a few examples would see little but the first values."""
        return values[
            (self.draw(st.integers(0, len(values) - 1)) + self.rng.integers(len(values))) % len(values)
        ]

    def normal(self, *shape: int, scale: float = 1, mean: float = 0, dtype: str | None = None) -> Array:
        return self.rng.normal(mean, scale, shape).astype(as_dtype(dtype or self.dtype))

    def maybe(self, value: T) -> T | None:
        return self.one_of(value, None)

    def rows(self, scale: float = 1, mean: float = 0) -> Array:  # [B,T,D]
        return self.normal(
            self.one_of(1, 2, 3), self.one_of(*LENGTHS), self.one_of(*WIDTHS), scale=scale, mean=mean
        )

    def positions(self, batch: int, length: int, end: int) -> Array:  # [B,T]
        return (self.rng.integers(0, end - length + 1, (batch, 1)) + np.arange(length)).astype(np.int32)

    def freqs(self, size: int) -> Array:
        return (self.one_of(1e4, 1e8) ** (-np.arange(0, size, 2) / size)).astype(self.wide)

    def stored(self, outputs: int, inputs: int) -> tuple[Array, Array | None]:
        """A matrix, with scales if it is int8. It may be narrower than the activations."""
        narrower = ("bfloat16", "float16") if self.dtype == self.wide else ()
        kind = self.one_of(self.dtype, self.dtype, "int8", *narrower)
        weight = self.normal(outputs, inputs, scale=inputs**-0.5, dtype=None if kind == "int8" else kind)
        return quantize(np, weight) if kind == "int8" else (weight, None)

    def projection(self, outputs: int) -> Case:
        x = self.rows(mean=0.5)
        weight, scale = self.stored(outputs, x.shape[-1])
        return Case(x=x, weight=weight, bias=self.maybe(self.normal(outputs)), scale=scale)

    def norm(self, width: int) -> Case:
        return Case(gain=self.normal(width, scale=0.3, mean=1), shift=self.maybe(self.normal(width)))

    def heads(self, batch: int, slots: int, causal: bool) -> Case:
        length, size = self.one_of(*LENGTHS), self.one_of(*HEAD_SIZES)
        key_heads, group = self.one_of((2, 1), (2, 2), (1, 1), (2, 4), (3, 1))
        shape = (slots, max(self.one_of(*CAPACITIES), length * causal), key_heads, size)
        q = self.normal(batch, length, key_heads * group, size, scale=self.one_of(1, 3))
        return Case(q=q, k=self.normal(*shape), v=self.normal(*shape))


def strategy(build: Callable[[Maker], Case]) -> Callable[[str], st.SearchStrategy[Case]]:
    @wraps(build, assigned=("__name__", "__doc__"))
    def cases(dtype: str = "float32") -> st.SearchStrategy[Case]:
        return st.composite(lambda draw: build(Maker(draw, dtype)))()

    return cases


@strategy
def gelu(make: Maker) -> Case:
    x = make.rows(scale=make.one_of(2, 0.1, 30))
    x[0, 0] = np.linspace(-5, 5, x.shape[-1])
    return Case(x=x)


silu = swiglu = gelu


@strategy
def softmax(make: Maker) -> Case:
    """Halves within 8 of zero: adding 100 to them is exact even in bfloat16."""
    halves = make.rng.integers(-16, 17, (make.one_of(*LENGTHS), make.one_of(*HEAD_SIZES)))
    return Case(x=(halves / 2).astype(as_dtype(make.dtype)))


@strategy
def linear(make: Maker) -> Case:
    x = make.rows()
    inputs = x.shape[-1]
    outputs = make.one_of(inputs, inputs, *WIDTHS)  # only a square matrix can be transposed unnoticed
    return Case(x=x, weight=make.normal(outputs, inputs, scale=inputs**-0.5), bias=make.normal(outputs))


@strategy
def conv1d(make: Maker) -> Case:
    x, outputs = make.rows(), make.one_of(32, 64, 7)
    weight = make.normal(outputs, x.shape[-1], 3, scale=x.shape[-1] ** -0.5)
    return Case(x=x, weight=weight, bias=make.normal(outputs), stride=make.one_of(1, 2))


@strategy
def rms_norm(make: Maker) -> Case:
    scale = make.one_of(1, 0.003, 300)  # at 0.003, epsilon is as large as the variance
    x = make.rows(scale, scale * make.one_of(0.5, 3))
    return Case(x=x, gain=make.norm(x.shape[-1])["gain"], eps=make.one_of(1e-5, 1e-6))


@strategy
def layer_norm(make: Maker) -> Case:
    x, gain, eps = make.draw(rms_norm(make.dtype)).values()
    return Case(x=x, gain=gain, bias=make.normal(len(gain)), eps=eps)


@strategy
def rope(make: Maker) -> Case:
    x = make.normal(make.one_of(1, 2), make.one_of(*LENGTHS), make.one_of(2, 1, 3), make.one_of(*HEAD_SIZES))
    pos = make.positions(len(x), x.shape[1], make.one_of(100, 4096, 32768))
    return Case(x=x, freqs=make.freqs(x.shape[-1]), pos=pos)


@strategy
def attention(make: Maker) -> Case:
    batch, causal = make.one_of(1, 2), make.one_of(True, True, False)
    case = make.heads(batch, batch, causal)
    return case.but(pos=make.positions(batch, case["q"].shape[1], case["k"].shape[1]) if causal else None)


@strategy
def spectrum(make: Maker) -> Case:
    shape = make.one_of(1, 2), make.one_of(*LENGTHS), 400
    return Case(frames=make.normal(*shape, scale=make.one_of(0.3, 1e-4), dtype=make.wide))


@strategy
def sample(make: Maker) -> Case:
    """1,024 rows with the same logits, for as many independent draws."""
    logits = np.tile(make.normal(make.one_of(8, 5, 40), scale=1.5, dtype=make.wide), (1024, 1))
    options = Case(
        temperature=make.one_of(1.0, 0.5, 2.0), top_k=make.maybe(3), top_p=make.one_of(None, 0.5, 0.8)
    )
    return Case(logits=logits, **options, seed=int(make.rng.integers(2**30)))


@strategy
def embed(make: Maker) -> Case:
    residual = make.rows(scale=0.1)
    table, scale = make.stored(45, residual.shape[-1])
    ids = make.rng.integers(0, len(table), residual.shape[:2], np.int32)
    return Case(ids=ids, table=table, scale=scale, residual=make.maybe(residual))


@strategy
def fused_linear(make: Maker) -> Case:
    act, outputs = make.one_of(None, "gelu", "swiglu", "silu", "relu", None), make.one_of(*WIDTHS)
    case = make.projection(2 * outputs if act == "swiglu" else outputs)
    return case.but(act=act, residual=make.maybe(make.normal(*case["x"].shape[:2], outputs)))


@strategy
def norm_linear(make: Maker) -> Case:
    case = make.projection(make.one_of(*WIDTHS))
    return case.but(act=make.one_of(None, "gelu", "swiglu", "silu"), **make.norm(case["x"].shape[-1]))


@strategy
def logits(make: Maker) -> Case:
    case = make.projection(make.one_of(401, 256, 37))  # real vocabularies are often odd
    return case.but(x=case["x"][0], **make.norm(case["x"].shape[-1]))


@strategy
def cross_attention(make: Maker) -> Case:
    """Rows share slots, as the beams of one window do."""
    batch = make.one_of(3, 1, 5)
    return make.heads(batch, 3, False).but(slot=make.rng.integers(0, 3, batch, np.int32))


attention_scores = cross_attention


@strategy
def attend(make: Maker) -> Case:
    batch = make.one_of(2, 1, 3)
    q, k, v = make.heads(batch, 4, True).values()
    qkv = np.concatenate([q, make.normal(*q.shape[:2], 2 * k.shape[2], q.shape[3])], axis=2)
    pos = make.positions(batch, q.shape[1], k.shape[1])
    slot = make.rng.permutation(4)[:batch].astype(np.int32)
    return Case(qkv=qkv, k=k, v=v, pos=pos, freqs=make.maybe(make.freqs(q.shape[3])), slot=slot)


@strategy
def next_token(make: Maker) -> Case:
    """Rows at different stages: fresh, after text, after a time, finished; greedy and sampling."""
    batch, size, rng = make.one_of(6, 1, 11), make.one_of(300, 1301), make.rng
    at = Timestamps(eot=size - 100, timestamp_begin=size - 90, timestamp_end=size - make.one_of(0, 9))
    logits = make.normal(batch, size, scale=3, dtype=make.wide)
    logits = logits.round() if make.one_of(False, False, True) else logits  # many ties
    logits[:, at.timestamp_begin :] += rng.uniform(-6, 2, (batch, 1))
    logits[:, at.eot] += 12 * (rng.random(batch) < 0.2)
    state = np.zeros((FIELDS + 9, batch), np.int32)
    rows = unpack(state)
    rows.num_generated[:] = rng.integers(0, 8, batch)
    rows.max_new_tokens[:], rows.pos[:] = (
        rows.num_generated + rng.integers(1, 4, batch),
        rows.num_generated + 2,
    )
    rows.done[:], rows.seed[:] = rng.random(batch) < 0.15, rng.integers(-(2**31), 2**31, batch)
    rows.temperature[:], rows.sum_logprob[:] = rng.choice([0, 0, 0.4, 1.5], batch), -rng.random(batch)
    times = at.timestamp_begin + np.sort(rng.integers(0, 60, rows.output_ids.shape), axis=1)
    rows.output_ids[:] = np.where(rng.random(times.shape) < 0.5, times, rng.integers(0, at.eot, times.shape))
    rows.output_ids[rng.random(times.shape) < 0.1] = size - 1  # the last timestamp, or an added token
    banned, begin_suppress = (
        tuple(rng.integers(0, at.timestamp_begin, count).tolist()) for count in (40, 20)
    )
    top_k, top_p = make.one_of(None, None, 1, 20), make.one_of(None, None, 0.31, 0.93)
    rules = Rules((at.eot,), banned, begin_suppress, make.one_of(at, at, None), top_k, top_p)
    return Case(logits=logits, state=state, rules=rules, beam_candidates=make.one_of(0, 0, 6))
