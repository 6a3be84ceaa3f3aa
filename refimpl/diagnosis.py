"""Checks each op of a backend against the numpy reference, on the same random inputs.

The shapes are small and ragged, and chosen to reach each of the cuda backend's kernels.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .backend import Ops
from .reference.arrays import Array
from .reference.ops import quantize
from .reference.sampling import Masks, Rows, Rules, Timestamps
from .reference.weights import KV, Activation, LayerNorm, Linear, Norm, RMSNorm


class Draw:
    """Inputs for `ops`. With the same `dtype`, two backends get exactly the same values."""

    def __init__(self, ops: Ops, dtype: Any) -> None:
        self.ops, self.dtype, self.rng = ops, dtype, np.random.default_rng(0)

    def normal(self, *shape: int, mean: float = 0, spread: float = 1) -> Array:
        values = self.rng.normal(mean, spread, shape).astype(self.dtype).astype(self.ops.dtype)
        return self.ops.asarray(values)

    def ints(self, values: Any) -> Array:
        return self.ops.asarray(np.ascontiguousarray(values, np.int32))

    def matrix(self, outputs: int, inputs: int, bias: bool = True, int8: bool = False) -> Linear:
        w = Linear(self.normal(outputs, inputs, spread=inputs**-0.5), self.normal(outputs) if bias else None)
        if not int8:
            return w
        values, scale = map(self.ops.asarray, quantize(np, self.ops.to_numpy(w.weight)))
        return w._replace(weight=values, scale=scale)

    def norm(self, kind: str, width: int) -> Norm:
        gain = self.normal(width, mean=1, spread=0.3)
        return LayerNorm(gain, self.normal(width)) if kind == "layer" else RMSNorm(gain)

    def cache(self, slots: int, capacity: int, heads: int, size: int, slot: Any) -> KV:
        cache = self.ops.new_cache(1, slots, capacity, heads, size)[0]
        cache[...] = self.normal(*cache.shape)
        return KV(cache[0], cache[1], self.ints(slot))


def embed(ops: Ops, draw: Draw, int8: bool = False) -> list[Array]:
    ids, table = draw.ints([[3, 49, 0], [7, 7, 20]]), draw.matrix(50, 1064, int8=int8)
    return [ops.embed(ids, table), ops.embed(ids, table, draw.normal(2, 3, 1064, spread=0.05))]


def norm(ops: Ops, draw: Draw, kind: str, width: int) -> list[Array]:
    return [ops.norm(draw.normal(2, 5, width, mean=3, spread=2), draw.norm(kind, width))]


def linear(
    ops: Ops,
    draw: Draw,
    rows: int,
    inputs: int,
    act: Activation | None = None,
    norm: str = "",
    int8: bool = False,
) -> list[Array]:
    x, w = draw.normal(rows, 1, inputs, mean=0.5), draw.matrix(112 if act else 75, inputs, int8=int8)
    if norm:
        return [ops.norm_linear(x, draw.norm(norm, inputs), w, act)]
    return [ops.linear(x, w, act, None if act else draw.normal(rows, 1, 75))]


def logits(ops: Ops, draw: Draw, rows: int) -> list[Array]:
    return [ops.logits(draw.normal(rows, 128), draw.norm("layer", 128), draw.matrix(203, 128, bias=False))]


def conv1d(ops: Ops, draw: Draw) -> list[Array]:
    x, w = draw.normal(2, 45, 80), draw.matrix(64, 240)
    return [ops.conv1d(x, w, stride, "gelu") for stride in (1, 2)]


def cross_attention(ops: Ops, draw: Draw, queries: int, keys: int, size: int, heads: int = 2) -> list[Array]:
    return [
        ops.attention(
            draw.normal(2, queries, heads, size, spread=2), draw.cache(3, keys, heads, size, [2, 2])
        )
    ]


def self_attention(
    ops: Ops, draw: Draw, queries: int, past: int | None, size: int, group: int = 1, rotate: bool = True
) -> list[Array]:
    qkv = draw.normal(2, queries, 2 * group + 4, size, spread=1.5)
    inv_freq = ops.asarray(1e4 ** -np.linspace(0, 1, size // 2, dtype=np.float32)) if rotate else None
    pos = draw.ints(np.arange(queries) + np.array([[past or 0], [(past or 0) // 3]]))
    cache = None if past is None else draw.cache(3, past + queries + 9, 2, size, [2, 0])
    y = ops.attend(qkv[:, :, :-4], qkv[:, :, -4:-2], qkv[:, :, -2:], pos, inv_freq, cache)
    return [y] if cache is None else [y, cache.k, cache.v]


def next_token(
    ops: Ops, draw: Draw, rules: Rules, temperature: float = 0, beam_candidates: int = 0
) -> list[Array]:
    batch, vocabulary, steps = 3, 1300, 7
    heat, score = (ops.asarray(np.array(values, np.float32)) for values in ([temperature] * 2 + [0], [0] * 3))
    last, pos, slot, source, made, done = (draw.ints([0] * batch) for _ in range(6))
    limit = draw.ints([steps, steps - 2, steps])
    seed = draw.ints([1, -2, 3])
    new = draw.ints([[0] * (steps + 1)] * 3)
    rows = Rows(last, pos, slot, source, made, limit, done, seed, heat, score, new)
    masks = Masks(*(ops.asarray(np.isin(range(vocabulary), getattr(rules, name))) for name in Masks._fields))
    results: list[Array] = []
    for _ in range(steps):
        scores = ops.asarray(draw.rng.normal(0, 3, (batch, vocabulary)).astype(np.float32).astype(ops.wide))
        results += ops.next_token(scores, rows, rules, masks, beam_candidates) or ()
    return [*results, last, pos, made, done, score, new * (ops.xp.arange(steps + 1) < made[:, None])]


def replay(ops: Ops, draw: Draw) -> list[Array]:
    """A recorded step must follow its inputs, and keep its temporaries from later allocations."""
    x, w, gains = draw.normal(40, 64), draw.matrix(64, 64), draw.norm("rms", 64)
    step = ops.capture_graph(lambda: ops.linear(ops.norm_linear(x, gains, w, "gelu")[:3], w))
    results = []
    for _ in range(2):
        x[...] = draw.normal(40, 64)
        results += [draw.normal(40, 64), step().copy()]
    return results


WHISPER_RULES = Rules((1000,), tuple(range(0, 900, 3)), (5, 1000), Timestamps(1000, 1100))
CASES: dict[str, Callable[[Ops, Draw], list[Array]]] = {
    "embed": embed,
    "embed, int8": partial(embed, int8=True),
    "layer norm": partial(norm, kind="layer", width=384),
    "rms norm": partial(norm, kind="rms", width=3072),
    "linear, 1 row, residual": partial(linear, rows=1, inputs=2336),
    "linear, 5 rows, layer norm, gelu": partial(linear, rows=5, inputs=1280, act="gelu", norm="layer"),
    "linear, 11 rows, rms norm, swiglu": partial(linear, rows=11, inputs=576, act="swiglu", norm="rms"),
    "linear, 30 rows, relu": partial(linear, rows=30, inputs=96, act="relu"),
    "linear, 2 rows, int8, rms norm, silu": partial(
        linear, rows=2, inputs=4096, act="silu", norm="rms", int8=True
    ),
    "linear, 45 rows, int8, layer norm": partial(linear, rows=45, inputs=320, norm="layer", int8=True),
    "linear, 70 rows, residual": partial(linear, rows=70, inputs=200),
    "linear, 150 rows, int8, swiglu": partial(
        linear, rows=150, inputs=128, act="swiglu", norm="rms", int8=True
    ),
    "logits, 3 rows": partial(logits, rows=3),
    "logits, 40 rows": partial(logits, rows=40),
    "convolution, gelu": conv1d,
    "attention, 150 queries, head 64": partial(cross_attention, queries=150, keys=200, size=64),
    "attention, 3 queries, 1500 keys": partial(cross_attention, queries=3, keys=1500, size=64, heads=1),
    "causal attention, head 80, no cache": partial(self_attention, queries=140, past=None, size=80),
    "prefill, head 64, no rotation": partial(self_attention, queries=9, past=0, size=64, rotate=False),
    "prefill, head 128, grouped": partial(self_attention, queries=70, past=100, size=128, group=2),
    "decode, head 64, no rotation": partial(self_attention, queries=1, past=128, size=64, rotate=False),
    "decode, head 80": partial(self_attention, queries=1, past=300, size=80),
    "decode, head 128, grouped": partial(self_attention, queries=1, past=2100, size=128, group=4),
    "next token, greedy": partial(next_token, rules=Rules(tuple(range(0, 1300, 7)), (1, 2), (3,))),
    "next token, timestamps, beams": partial(
        next_token, rules=WHISPER_RULES, temperature=0.8, beam_candidates=3
    ),
    "next token, top-k, top-p": partial(next_token, rules=Rules(top_k=20, top_p=0.6), temperature=1.5),
    "replay": replay,
}


class Finding(NamedTuple):
    name: str
    error: float  # the worst row's relative L2; infinite for NaN, or for any wrong token
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


def distance(got: Array, expected: Array) -> float:
    if got.shape != expected.shape or expected.dtype.kind in "iu":
        return 0.0 if np.array_equal(got, expected) else np.inf
    error = np.linalg.norm(got.astype(np.float64) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf).max())


def check(ops: Ops, name: str, case: Callable[[Ops, Draw], list[Array]]) -> Finding:
    with ops.active():
        got = [ops.to_numpy(x) for x in case(ops, Draw(ops, ops.dtype))]
    reference = Ops(ops.wide.name)
    expected = case(reference, Draw(reference, ops.dtype))
    # Two steps of the 16-bit type: a fused op rounds its inputs' products and its result.
    tolerance = {"float16": 2**-9, "bfloat16": 2**-6}.get(ops.dtype.name, 1e-5)
    return Finding(name, max(distance(*pair) for pair in zip(got, expected, strict=True)), tolerance)


def diagnose(ops: Ops) -> Iterator[Finding]:
    return (check(ops, name, case) for name, case in CASES.items())
