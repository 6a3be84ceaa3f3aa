"""`Tracer`: the reference ops, unfused and unpacked into steps that carry upstream's module paths."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..backend import Ops, as_dtype
from ..reference import mel
from ..reference.arrays import Array
from ..reference.ops import softmax
from ..reference.quantization import from_e4m3, quantize
from ..reference.weights import KV, Activation, Linear, Norm, RMSNorm

Step = Callable[..., Any]  # (tracer, *inputs) -> output

PIECE = 1 << 21  # elements of a widened matrix, or of attention scores, that exist at once
QUANTISED = ("int8", "fp8")


def float_type(precision: str) -> str:
    """Between its matrices, a quantised port may compute in any type down to bfloat16."""
    return "bfloat16" if precision in QUANTISED else precision


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


class Tracer(Ops):
    """Every named value passes through `see`, and every computation through `call`.

    At a 16-bit `precision` it rounds wherever a correct port may: weights, results, and attention's scores
    and probabilities. Sums stay in float32, and so does the mel. Nothing overflows. At a quantised
    `precision` it also quantises each row of a matrix and of its input, as the reference does its weights.
    """

    def __init__(self, precision: str, activation_names: Mapping[str, str] | None = None) -> None:
        super().__init__(precision)
        self.activation_names = activation_names or {}
        self.short = as_dtype(kind) if (kind := float_type(precision)) in ("float16", "bfloat16") else None
        self.exact = Ops(self.wide.name)  # the same ops, with no rounding
        self.scope = ""  # the parent of the last matrix, which names the weightless steps after it

    def see(self, name: str, x: Array) -> Array:
        return x

    def call(self, site: str, op: Step, *inputs: Any) -> Any:
        """`site` is the place at which a mistake could be made."""
        return op(self, *inputs)

    def step(self, name: str, op: Step, *inputs: Any, site: str | None = None) -> Array:
        return self.see(name, self.call(site or name, op, *inputs))

    def tap(self, name: str, x: Array) -> Array:
        return self.see(name, x)

    def narrow(self, x: Array) -> Array:
        x = self.widen(x)
        if self.short is None:
            return x
        rounded = self.widen(x.astype(self.short))
        np.copyto(rounded, x, where=np.isinf(rounded))
        return rounded

    def operand(self, x: Array) -> Array:
        """A matrix, or its input, as the multiplication sees it."""
        if self.storage not in QUANTISED:
            return x
        values, scale = quantize(np, x.reshape(-1, x.shape[-1]), self.storage)
        values = from_e4m3(np, values) if self.storage == "fp8" else self.widen(values)
        return (values * scale[:, None]).reshape(x.shape)

    def embed(self, ids: Array, table: Linear, residual: Array | None = None) -> Array:
        x = self.step(table.name, lookup, ids, table)
        return x if residual is None else self.call(f"{table.name}.sum", add, residual, x)

    def linear(
        self, x: Array, w: Linear, act: Activation | None = None, residual: Array | None = None
    ) -> Array:
        parts = unstack(w)
        self.scope = scope = parent(parts[0].name)
        if act == "swiglu":
            return self.call(f"{scope}.gated", swiglu, *self.call(scope, gate_and_up, x, *parts))
        y = np.concatenate([self.step(part.name, product, x, part) for part in parts], axis=-1)
        if act is not None:
            module = self.activation_names.get(leaf(w.name))
            y = self.step(f"{scope}.{module}" if module else f"{w.name}.{act}", activate, y, act)
        if residual is None:
            return y
        if scope.endswith("attn"):
            return self.step(f"{scope}.residual", add, residual, self.see(scope, y))
        y = self.see(scope, y) if leaf(scope) == "mlp" else y
        return self.call(f"{scope}.residual", add, residual, y)

    def layer_norm(self, x: Array, w: Norm) -> Array:
        return self.step(w.name, normalise, x, w)

    rms_norm = layer_norm

    def attend(
        self, q: Array, k: Array, v: Array, pos: Array | None, inv_freq: Array | None, cache: KV | None
    ) -> Array:
        assert cache is None, "a trace is one pass over all the tokens"
        if inv_freq is not None:
            site = f"{self.scope}.rope"
            q, k = self.see(f"{self.scope}.q", q), self.see(f"{self.scope}.k", k)
            q = self.step(f"{self.scope}.q_rot", rotate, q, inv_freq, pos, "q", site=site)
            k = self.step(f"{self.scope}.k_rot", rotate, k, inv_freq, pos, "k", site=site)
        return self.attention(q, KV(k, v), pos)

    def attention(self, q: Array, kv: KV, pos: Array | None = None) -> Array:
        return self.step(f"{self.scope}.context", attend, q, kv, pos)


def unstack(w: Linear) -> list[Linear]:
    """The upstream modules in one packed matrix."""
    parts, start = [], 0
    for name, count in w.parts:
        rows = slice(start, start := start + count)
        parts.append(Linear(w.weight[rows], None if w.bias is None else w.bias[rows], None, name))
    return parts or [w]


# The steps.


def padded(samples: Array, frames: int) -> Array:  # [B,N] -> [B, a whole number of windows]
    return np.pad(samples, ((0, 0), (0, -samples.shape[1] % (frames * mel.HOP))))


def front_end(ops: Tracer, samples: Array, bins: int, frames: int) -> Array:
    return mel.log_mel(ops, padded(samples, frames), bins)


def lookup(ops: Tracer, ids: Array, table: Linear) -> Array:
    return ops.narrow(ops.operand(ops.exact.embed(ids, table)))


def add(ops: Tracer, stream: Array, x: Array) -> Array:
    return ops.narrow(stream + x)


def product(ops: Tracer, x: Array, w: Linear) -> Array:
    y, count = np.empty((*x.shape[:-1], len(w.weight)), ops.wide), max(PIECE // x.shape[-1], 1)
    x = ops.operand(x)
    for start in range(0, len(w.weight), count):
        rows = slice(start, start + count)
        bias = None if w.bias is None else ops.narrow(w.bias[rows])
        y[..., rows] = ops.exact.linear(x, Linear(ops.operand(ops.narrow(w.weight[rows])), bias))
    return ops.narrow(y)


def activate(ops: Tracer, x: Array, act: Activation) -> Array:
    return ops.narrow(getattr(ops.exact, act)(x))


def gate_and_up(ops: Tracer, x: Array, gate: Linear, up: Linear) -> tuple[Array, Array]:
    return ops.step(gate.name, product, x, gate), ops.step(up.name, product, x, up)


def swiglu(ops: Tracer, gate: Array, up: Array) -> Array:
    gate = ops.step(f"{ops.scope}.act_fn", activate, gate, "silu")
    return ops.see(f"{ops.scope}.gated", ops.narrow(gate * up))


def normalise(ops: Tracer, x: Array, w: Norm) -> Array:
    if isinstance(w, RMSNorm):  # upstream rounds before the gain as well
        x = ops.narrow(ops.exact.rms_norm(x, w._replace(gain=np.ones_like(w.gain)))) * ops.narrow(w.gain)
    else:
        x = ops.exact.layer_norm(x, w._replace(gain=ops.narrow(w.gain), bias=ops.narrow(w.bias)))
    return ops.narrow(ops.operand(x) if ops.storage == "fp8" else x)  # fp8 ports often store it quantised


def rotate(ops: Tracer, x: Array, inv_freq: Array, pos: Array, which: str) -> Array:
    return ops.narrow(ops.exact.rope(x, inv_freq, pos))


def attend(ops: Tracer, q: Array, kv: KV, pos: Array | None) -> Array:  # [B,T,H,d] -> [B,T,H*d]
    """One head and some queries at a time, so that the scores of a long sequence never all exist."""
    y, heads, count = np.empty(q.shape, ops.wide), q.shape[2], max(PIECE // 16 // kv.k.shape[1], 16)
    k, v = (ops.repeat_kv(x, None, heads) for x in (kv.k, kv.v))
    for head in range(heads):
        keys = np.ascontiguousarray(k[:, head])[:, :, None]
        for start in range(0, q.shape[1], count):
            rows = slice(start, start + count)
            visible = None if pos is None else pos[:, rows]
            scores = ops.attention_scores(q[:, rows, head, None], KV(keys, keys), visible)[:, 0]
            y[:, rows, head] = ops.narrow(softmax(np, ops.narrow(scores))) @ v[:, head]
    return ops.narrow(y.reshape(*q.shape[:2], -1))
