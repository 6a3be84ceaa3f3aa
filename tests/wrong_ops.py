"""For each op of `refimpl.testing`, ways to make the reference itself wrong."""

from dataclasses import replace

import numpy as np

from refimpl.backend import Ops
from refimpl.reference import ops, sampling
from refimpl.reference.weights import KV, LayerNorm


def wrap(owner, name, wrong):
    """`wrong` takes the right function, then its arguments."""
    right = getattr(owner, name)
    return lambda patch: patch.setattr(owner, name, lambda *args, **more: wrong(right, *args, **more))


def method(name, wrong):
    return wrap(Ops, name, wrong)


def reversed_taps(right, o, x, w, *rest):
    flipped = w.weight.reshape(len(w.weight), -1, x.shape[-1])[:, ::-1].reshape(w.weight.shape)
    return right(o, x, w._replace(weight=flipped), *rest)


def torch_gate_order(right, o, x, recurrent):
    order = np.arange(recurrent.shape[1]).reshape(4, -1)[[0, 3, 1, 2]].ravel()
    return right(o, x[..., np.concatenate([order, order + len(order)])], recurrent[:, order])


def cycled_heads(right, o, x, slot, heads):
    return np.tile(right(o, x, slot, x.shape[2]), (1, heads // x.shape[2], 1, 1))


def no_shift(right, o, x, w):
    return right(o, x, w._replace(bias=0 * w.bias) if isinstance(w, LayerNorm) else w)


def repeated_timestamps(right, xp, logits, output_ids, count, at):
    return right(xp, logits, np.where(at.holds(output_ids), at.timestamp_begin, output_ids), count, at)


MUTANTS = {
    "gelu": {
        "-x": method("gelu", lambda _, o, x: -x),
        "tanh": method("erf", lambda _, o, x: np.tanh(1.1283792 * (x + 0.08943 * x**3))),
    },
    "silu": {"gelu": method("silu", lambda _, o, x: o.gelu(x))},
    "swiglu": {"halves swapped": method("swiglu", lambda f, o, x: f(o, np.roll(x, x.shape[-1] // 2, -1)))},
    "conv1d": {"taps reversed": method("conv1d", reversed_taps)},
    "valid_conv1d": {"taps reversed": method("valid_conv1d", reversed_taps)},
    "bilstm": {"gate order": method("bilstm", torch_gate_order)},
    "spectrum": {"magnitude": method("spectrum", lambda f, *args: f(*args) ** 0.5)},
    "softmax": {"base 2": wrap(ops, "softmax", lambda f, xp, x: f(xp, x * 0.693))},
    "linear": {"no bias": method("linear", lambda f, o, x, w: f(o, x, w._replace(bias=None)))},
    "layer_norm": {"epsilon": method("layer_norm", lambda f, o, x, w: f(o, x, w._replace(eps=2 * w.eps)))},
    "rms_norm": {"centred": method("rms_norm", lambda f, o, x, w: f(o, x - x.mean(-1, keepdims=True), w))},
    "rope": {"sign": method("rope", lambda f, o, x, inv_freq, pos: f(o, x, -inv_freq, pos))},
    "attention": {
        "scale": method("attention_scores", lambda f, *args: 1.01 * f(*args)),
        "key heads cycle": method("repeat_kv", cycled_heads),
    },
    "embed": {"no scale": method("embed", lambda f, o, ids, w, r: f(o, ids, w._replace(scale=None), r))},
    "fused_linear": {
        "no residual": method("linear", lambda f, o, x, w, act, residual: f(o, x, w, act)),
        "leaky relu": method("relu", lambda _, o, x: np.maximum(x, 0.01 * x)),
    },
    "fp8_linear": {
        "x is not rounded": method(
            "linear", lambda f, o, x, w, *r: f(o, x, w._replace(weight=ops.from_e4m3(np, w.weight)), *r)
        )
    },
    "round_to_fp8": {"stops at 240": wrap(ops, "to_e4m3", lambda f, xp, x: f(xp, x.clip(-240, 240)))},
    "attend_to_encoder": {
        "values first": method("project_kv", lambda f, *args: KV((kv := f(*args)).v, kv.k)),
        "no bias": method("project_kv", lambda f, o, x, w, heads: f(o, x, w._replace(bias=None), heads)),
    },
    "norm_linear": {"no norm": method("norm", lambda _, o, x, w: x)},
    "logits": {"no shift": method("norm", no_shift)},
    "cross_attention": {"one slot": method("repeat_kv", lambda f, o, x, slot, n: f(o, x, 0 * slot, n))},
    "attention_scores": {
        "no scale": method("attention_scores", lambda f, o, q, kv: f(o, q * q.shape[3] ** 0.5, kv))
    },
    "attend": {
        "late write": method("update_kv_cache", lambda f, o, cache, k, v, pos: f(o, cache, k, v, pos + 1)),
        "slots swapped": method(
            "update_kv_cache", lambda f, o, kv, *r: f(o, replace(kv, slot=kv.slot[::-1]), *r)
        ),
    },
    "sample": {
        "top-k": wrap(sampling, "keep_top_k", lambda f, xp, logits, k: f(xp, logits, k + 1)),
        "top-p": wrap(sampling, "keep_top_p", lambda f, xp, logits, p: f(xp, logits, p / 2)),
        "noise": wrap(sampling, "gumbel", lambda f, *args: -f(*args)),
    },
    "next_token": {
        "nothing suppressed": wrap(sampling, "suppress_tokens", lambda _, xp, logits, *rest: logits),
        "times may fall": wrap(sampling, "order_timestamps", repeated_timestamps),
        "timestamps not preferred": wrap(sampling, "prefer_timestamps", lambda _, xp, logits, at: logits),
        "candidates reversed": wrap(
            sampling, "beam_candidates", lambda f, *a: tuple(x[:, ::-1] for x in f(*a))
        ),
    },
}
CASES = {f"{op}: {name}": (op, plant) for op, plants in MUTANTS.items() for name, plant in plants.items()}
