"""Mistakes in activations, matrices and norms."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.special import expit

from ...reference.arrays import Array
from ...reference.weights import LayerNorm, Linear, Norm, RMSNorm
from ..steps import Tracer, activate, add, gate_and_up, lookup, normalise, product, swiglu
from .base import Mistake

FP16_MAX = 65504.0


def activation(cause: str, detail: str, act: str, f: Callable[[Array], Array], **more: Any) -> Mistake:
    return Mistake(cause, detail, activate, lambda ops, x, _: ops.narrow(f(x)), lambda _, a: a == act, **more)


def tanh_gelu(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def exact_gelu(ops: Tracer, x: Array, _: str) -> Array:
    return activate(ops, x, "gelu")


def activations() -> Iterator[Mistake]:
    yield activation("tanh GELU", "the model uses the erf form", "gelu", tanh_gelu, odds=4, subtle=True)
    yield activation(
        "sigmoid GELU", "the model uses the erf form", "gelu", lambda x: x * expit(1.702 * x), odds=0.2
    )
    yield activation("ReLU for GELU", "the model uses GELU", "gelu", lambda x: np.maximum(x, 0), odds=0.2)
    detail = "the activation is SiLU, even where its module is called gelu"
    yield Mistake("GELU for SiLU", detail, activate, exact_gelu, lambda _, act: act == "silu")
    swapped = "swapped gate and up"
    yield Mistake(swapped, "SiLU belongs on gate_proj", swiglu, lambda ops, gate, up: swiglu(ops, up, gate))
    yield Mistake(swapped, "each has the other's weights", gate_and_up, swap_weights)


def swap_weights(ops: Tracer, x: Array, gate: Linear, up: Linear) -> tuple[Array, Array]:
    return gate_and_up(ops, x, up._replace(name=gate.name), gate._replace(name=up.name))


def is_conv(w: Linear) -> bool:
    return ".conv" in w.name


def reordered(
    detail: str, f: Callable[[Array], Array], applies: Callable[[Linear], bool], odds: float
) -> Mistake:
    def wrong(ops: Tracer, x: Array, w: Linear) -> Array:
        if is_conv(w):  # to torch's [out, in, taps] and back
            stored = w.weight.reshape(len(w.weight), 3, -1).swapaxes(1, 2)
            weight = f(stored).reshape(stored.shape).swapaxes(1, 2)
        else:
            weight = f(w.weight)
        return product(ops, x, w._replace(weight=weight.reshape(w.weight.shape)))

    return Mistake("transposed weight", detail, product, wrong, lambda _, w: applies(w), odds)


def is_oblong(w: Linear) -> bool:
    return not is_conv(w) and w.weight.shape[0] != w.weight.shape[1]


def are_positions(ids: Array, _: Linear) -> bool:
    return bool((ids == np.arange(ids.shape[1])).all())


def next_positions(ops: Tracer, ids: Array, w: Linear) -> Array:
    return lookup(ops, np.minimum(ids + 1, len(w.weight) - 1), w)


def sinusoids(length: int, width: int) -> Array:
    angles = np.outer(np.arange(length), np.geomspace(1, 1e-4, width // 2))
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


def are_sinusoids(_: Array, w: Linear) -> bool:
    return np.allclose(w.weight[:2].astype(float), sinusoids(2, w.weight.shape[1]), atol=0.01)


def computed_positions(ops: Tracer, ids: Array, w: Linear) -> Array:
    return lookup(ops, ids, w._replace(weight=sinusoids(*w.weight.shape)))


def matrices() -> Iterator[Mistake]:
    yield Mistake(
        "missing bias",
        "the checkpoint has one",
        product,
        lambda ops, x, w: product(ops, x, w._replace(bias=None)),
        lambda _, w: w.bias is not None and w.bias.any(),
    )
    stored = "it is stored as [out, in]"
    yield reordered(stored, lambda m: m.T, lambda w: not is_conv(w), 0.8)
    yield reordered(stored, lambda m: m.reshape(m.shape[::-1]).T, is_oblong, 0.8)
    stored = "it is stored as [out, in, taps]"
    yield reordered(stored, lambda m: m.swapaxes(1, 2), is_conv, 0.5)
    yield reordered(stored, lambda m: m.reshape(len(m), 3, -1).swapaxes(1, 2), is_conv, 0.5)
    yield reordered(stored, lambda m: m.swapaxes(0, 1), is_conv, 0.5)
    yield reordered("the taps are reversed", lambda m: m[:, :, ::-1], is_conv, 0.5)._replace(
        cause="flipped kernel"
    )
    yield Mistake("missing residual", "the sum has its second term only", add, lambda ops, _, x: x, odds=0.2)
    detail = "learned positions count from 0"
    yield Mistake("position offset", detail, lookup, next_positions, are_positions, 0.3)
    # Each library rounds the angles in its own way, which leaves part of the error.
    detail = "the port computes its positions, but the checkpoint stores them rounded; load the stored table"
    yield Mistake("computed sinusoids", detail, lookup, computed_positions, are_sinusoids, 50, leaves=0.3)


def shift_epsilon(ops: Tracer, x: Array, w: Norm, by: float) -> Array:
    return normalise(ops, x, w._replace(eps=w.eps + by))


def epsilon(eps: float, odds: float) -> Mistake:
    def wrong(ops: Tracer, x: Array, w: Norm) -> Array:
        return normalise(ops, x, w._replace(eps=eps))

    return Mistake(
        "wrong epsilon", f"the port's is {eps:g}", normalise, wrong, lambda _, w: w.eps != eps, odds, eps > 0
    )


def centred(x: Array, w: Norm) -> Array:
    return x - x.mean(axis=-1, keepdims=True) if isinstance(w, LayerNorm) else x


def squares(x: Array, w: Norm, total: Callable[..., Array]) -> Array:  # [..., D] -> [..., 1]
    return total(centred(x, w) ** 2, axis=-1, keepdims=True)


def overflow(detail: str, total: Callable[..., Array]) -> Mistake:
    def wrong(ops: Tracer, x: Array, w: Norm) -> Array:  # an infinite variance leaves only the bias
        return np.where(squares(x, w, total) > FP16_MAX, normalise(ops, 0 * x, w), normalise(ops, x, w))

    detail += ", which passes 65504; keep a norm's statistics in float32"
    return Mistake(
        "fp16 overflow", detail, normalise, wrong, lambda x, w: squares(x, w, total).max() > FP16_MAX, 3
    )


def norm(
    cause: str, detail: str, kind: type, f: Callable[[Tracer, Array, Any], Array], odds: float
) -> Mistake:
    return Mistake(cause, detail, normalise, f, lambda _, w: isinstance(w, kind), odds)


def with_mean(ops: Tracer, x: Array, w: RMSNorm) -> Array:
    return normalise(ops, x, LayerNorm(w.gain, 0 * w.gain, w.eps))


def without_mean(ops: Tracer, x: Array, w: LayerNorm) -> Array:
    return normalise(ops, x, RMSNorm(w.gain, w.eps)) + w.bias


def without_bias(ops: Tracer, x: Array, w: LayerNorm) -> Array:
    return normalise(ops, x, w._replace(bias=0 * w.bias))


def unbiased(ops: Tracer, x: Array, w: LayerNorm) -> Array:
    return normalise(ops, x, w._replace(gain=w.gain * (1 - 1 / x.shape[-1]) ** 0.5))


def norms() -> Iterator[Mistake]:
    yield from (epsilon(1e-6, 1), epsilon(1e-5, 1), epsilon(0, 0.3))
    yield Mistake(
        "wrong epsilon", "the port's is off by {:+.2g}", normalise, shift_epsilon, odds=0.5, first=1e-3
    )
    yield norm("LayerNorm for RMSNorm", "the mean is not to be subtracted", RMSNorm, with_mean, 1)
    yield norm("RMSNorm for LayerNorm", "the mean is to be subtracted", LayerNorm, without_mean, 0.2)
    yield norm("missing bias", "the checkpoint has one", LayerNorm, without_bias, 0.5)
    yield norm("unbiased variance", "divide by D, not D - 1", LayerNorm, unbiased, 0.2)
    yield overflow("the norm takes a square", np.max)
    yield overflow("the norm sums the squares", np.sum)
