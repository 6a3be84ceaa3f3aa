"""Mistakes that ports make. Each is a wrong version of one step in steps.py, which diagnose.py tries."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from ..reference import mel
from ..reference.arrays import Array
from ..reference.weights import KV, LayerNorm, Linear, Norm, RMSNorm
from . import steps
from .steps import Step, Tracer, activate, attend, normalise, product, rotate

FP16_MAX = 65504.0
CAST = "16-bit RoPE"


class Mistake(NamedTuple):
    cause: str
    detail: str
    step: Step
    wrong: Step  # takes the step's arguments
    odds: float = 1.0  # likelier mistakes are tried sooner
    applies: Callable[..., Any] = lambda *_: True  # takes the arguments too, without the tracer
    subtle: bool = False  # it may be smaller than the tolerance
    leaves: float = 0.01  # the share of the error that it may leave unexplained, and still be named
    first: float | None = None  # `wrong` takes a number `by`, which is fitted from this value; 0 is right


def given(step: Step, cause: str, detail: str, change: Callable[..., Any], *more: Any, **kw: Any) -> Mistake:
    """The right step, given wrong arguments. `change` makes them from the right ones."""
    return Mistake(cause, detail, step, lambda ops, *args, **by: step(ops, *change(*args, **by)), *more, **kw)


def activations() -> Iterator[Mistake]:
    def instead(act: str, cause: str, detail: str, f: Callable[[Array], Array], odds: float) -> Mistake:
        mistake = Mistake(cause, detail, activate, lambda ops, x, _: ops.narrow(f(x)), odds)
        return mistake._replace(applies=lambda _, used: used == act)

    def tanh_gelu(x: Array) -> Array:
        return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))

    def swap_weights(x: Array, gate: Linear, up: Linear) -> tuple[Array, Linear, Linear]:
        return x, up._replace(name=gate.name), gate._replace(name=up.name)

    yield instead("gelu", "tanh GELU", "the model uses the erf form", tanh_gelu, 4)._replace(subtle=True)
    yield instead("gelu", "sigmoid GELU", "the model uses the erf form", lambda x: x * expit(1.702 * x), 0.2)
    yield instead("gelu", "ReLU for GELU", "the model uses GELU", lambda x: np.maximum(x, 0), 0.2)
    detail = "the activation is SiLU, even where its module is called gelu"
    yield instead("silu", "GELU for SiLU", detail, lambda x: x * ndtr(x), 1)
    yield given(steps.swiglu, "swapped gate and up", "SiLU belongs on gate_proj", lambda gate, up: (up, gate))
    yield given(steps.gate_and_up, "swapped gate and up", "each has the other's weights", swap_weights)


def matrices() -> Iterator[Mistake]:
    def reordered(cause: str, detail: str, f: Callable[[Array], Array], odds: float, applies: Any) -> Mistake:
        """`f` takes the weight as torch stores it: [out, in], or a convolution's [out, in, taps]."""

        def change(x: Array, w: Linear) -> tuple[Array, Linear]:
            stored = w.weight.reshape(len(w.weight), 3, -1).swapaxes(1, 2) if is_conv(x, w) else w.weight
            weight = f(stored).reshape(stored.shape).swapaxes(1, -1)
            return x, w._replace(weight=weight.reshape(w.weight.shape))

        return given(product, cause, detail, change, odds, applies)

    def is_conv(_: Array, w: Linear) -> bool:
        return ".conv" in w.name

    def is_oblong(x: Array, w: Linear) -> bool:
        return not is_conv(x, w) and w.weight.shape[0] != w.weight.shape[1]

    def no_bias(x: Array, w: Linear) -> tuple[Array, Linear]:
        return x, w._replace(bias=None)

    yield given(product, "missing bias", "the checkpoint has one", no_bias, 1, lambda _, w: np.any(w.bias))
    transposed = partial(reordered, "transposed weight", "it is stored as [out, in]")
    yield transposed(lambda m: m.T, 0.8, lambda x, w: not is_conv(x, w))
    yield transposed(lambda m: m.reshape(m.shape[::-1]).T, 0.8, is_oblong)
    transposed = partial(reordered, "transposed weight", "it is stored as [out, in, taps]")
    yield transposed(lambda m: m.swapaxes(1, 2), 0.5, is_conv)
    yield transposed(lambda m: m.reshape(len(m), 3, -1).swapaxes(1, 2), 0.5, is_conv)
    yield transposed(lambda m: m.swapaxes(0, 1), 0.5, is_conv)
    yield reordered("flipped kernel", "the taps are reversed", lambda m: m[:, :, ::-1], 0.5, is_conv)
    yield Mistake("missing residual", "the sum has its second term only", steps.add, lambda ops, _, x: x, 0.2)


def sinusoids(length: int, width: int) -> Array:
    angles = np.outer(np.arange(length), np.geomspace(1, 1e-4, width // 2))
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


def positions() -> Iterator[Mistake]:
    yield given(
        steps.lookup,
        "position offset",
        "learned positions count from 0",
        lambda ids, w: (np.minimum(ids + 1, len(w.weight) - 1), w),
        odds=0.3,
        applies=lambda ids, _: (ids == np.arange(ids.shape[1])).all(),
    )
    yield given(
        steps.lookup,
        "computed sinusoids",
        "the port computes its positions, but the checkpoint stores them rounded; load the stored table",
        lambda ids, w: (ids, w._replace(weight=sinusoids(*w.weight.shape))),
        odds=50,
        applies=lambda _, w: abs(w.weight[:2] - sinusoids(2, w.weight.shape[1])).max() < 0.01,
        leaves=0.3,  # each library rounds the angles in its own way
    )


def norms() -> Iterator[Mistake]:
    def epsilon(eps: float, odds: float) -> Mistake:
        detail = f"the port's is {eps:g}"
        mistake = given(normalise, "wrong epsilon", detail, lambda x, w: (x, w._replace(eps=eps)))
        return mistake._replace(odds=odds, applies=lambda _, w: w.eps != eps, subtle=eps > 0)

    def shift_epsilon(x: Array, w: Norm, by: float) -> tuple[Array, Norm]:
        return x, w._replace(eps=w.eps + by)

    def only(kind: type, cause: str, detail: str, wrong: Step, odds: float) -> Mistake:
        return Mistake(cause, detail, normalise, wrong, odds, lambda _, w: isinstance(w, kind))

    def with_mean(ops: Tracer, x: Array, w: RMSNorm) -> Array:
        return normalise(ops, x, LayerNorm(w.gain, 0 * w.gain, w.eps))

    def without_mean(ops: Tracer, x: Array, w: LayerNorm) -> Array:
        return normalise(ops, x, RMSNorm(w.gain, w.eps)) + w.bias

    def without_bias(ops: Tracer, x: Array, w: LayerNorm) -> Array:
        return normalise(ops, x, w._replace(bias=0 * w.bias))

    def unbiased(ops: Tracer, x: Array, w: LayerNorm) -> Array:
        return normalise(ops, x, w._replace(gain=w.gain * (1 - 1 / x.shape[-1]) ** 0.5))

    yield from (epsilon(1e-6, 1), epsilon(1e-5, 1), epsilon(0, 0.3))
    yield given(normalise, "wrong epsilon", "the port's is off by {:+.2g}", shift_epsilon, 0.5, first=1e-3)
    yield only(RMSNorm, "LayerNorm for RMSNorm", "the mean is not to be subtracted", with_mean, 1)
    yield only(LayerNorm, "RMSNorm for LayerNorm", "the mean is to be subtracted", without_mean, 0.2)
    yield only(LayerNorm, "missing bias", "the checkpoint has one", without_bias, 0.5)
    yield only(LayerNorm, "unbiased variance", "divide by D, not D - 1", unbiased, 0.2)
    yield from (overflow("the norm takes a square", np.max), overflow("the norm sums the squares", np.sum))


def overflow(detail: str, total: Callable[..., Array]) -> Mistake:
    def overflows(x: Array, w: Norm) -> Array:  # [..., D] -> [..., 1]
        centred = x - x.mean(axis=-1, keepdims=True) if isinstance(w, LayerNorm) else x
        return total(centred**2, axis=-1, keepdims=True) > FP16_MAX

    def change(x: Array, w: Norm) -> tuple[Array, Norm]:  # an infinite variance leaves only the bias
        return np.where(overflows(x, w), 0, x), w

    detail += ", which passes 65504; keep a norm's statistics in float32"
    return given(normalise, "fp16 overflow", detail, change, 3, lambda x, w: overflows(x, w).any())


def rotations() -> Iterator[Mistake]:
    def neighbours(ops: Tracer, x: Array, *rest: Any) -> Array:
        order = np.arange(x.shape[-1]).reshape(-1, 2).T.ravel()  # the even ones, then the odd
        return rotate(ops, x[..., order], *rest)[..., np.argsort(order)]

    def rebased(base: float, x: Array, inv_freq: Array, *rest: Any) -> tuple[Any, ...]:
        powers = base ** -(np.arange(len(inv_freq)) / len(inv_freq))
        return x, np.sign(inv_freq) * powers.astype(inv_freq.dtype), *rest

    def shifted(by: int, sides: str, x: Array, inv_freq: Array, pos: Array, side: str) -> tuple[Any, ...]:
        return x, inv_freq, pos + by * (side in sides), side

    yield Mistake("RoPE pairing", "pair i with i + d/2, not with its neighbour", rotate, neighbours, 3)
    detail = "Llama and AuriStream turn in opposite directions"
    yield given(rotate, "RoPE sign", detail, lambda x, inv_freq, *rest: (x, -inv_freq, *rest), 3)
    detail = "every position is 0, so nothing turns"
    yield given(rotate, "RoPE offset", detail, lambda x, inv_freq, *rest: (x, 0 * inv_freq, *rest), 0.5)
    bases = [1e4, 1e6, 5e5, 1e5, 1e3, 1e8, 1e7, 1e9, 5e4, 2e4, 5e3, 2e8, 5e7, 500, 100]
    for rank, base in enumerate(bases, 1):
        yield given(rotate, "RoPE base", f"the port's is {base:g}", partial(rebased, base), 1 / rank)
    for sides, what in {"q": "queries'", "k": "keys'", "qk": "queries' and keys'"}.items():
        for by in [*range(1, 17), *range(-1, -17, -1)]:
            if sides != "k" or by > 0:  # keys ahead act as queries behind, except in q_rot and k_rot
                detail = f"the {what} positions are off by {by:+}"
                yield given(rotate, "RoPE offset", detail, partial(shifted, by, sides), 0.5 / by**2)


def casts(short: np.dtype[Any]) -> Iterator[Mistake]:
    """What torch's `.to(dtype)` does to Llama's rotation, and to AuriStream's. A port is allowed these."""

    def frequencies(x: Array, inv_freq: Array, *rest: Any) -> tuple[Any, ...]:
        return x, inv_freq.astype(short).astype(inv_freq.dtype), *rest

    def angles(x: Array, inv_freq: Array, pos: Array, side: str) -> tuple[Any, ...]:
        rounded = pos.astype(short)[:, :, None, None] * inv_freq.astype(short)
        return x, rounded.astype(x.dtype), np.ones_like(pos), side

    yield given(rotate, CAST, f"its frequencies are rounded to {short}", frequencies, 100)
    yield given(rotate, CAST, f"its frequencies, positions and angles are rounded to {short}", angles, 100)


def attentions() -> Iterator[Mistake]:
    def padded(q: Array, kv: KV, pos: None) -> tuple[Any, ...]:
        padding = ((0, 0), (0, -kv.k.shape[1] % 256), (0, 0), (0, 0))
        return q, KV(np.pad(kv.k, padding), np.pad(kv.v, padding)), pos

    def scale(how: str, detail: str, factor: Callable[..., float], odds: float) -> Mistake:
        def change(q: Array, *rest: Any, **by: float) -> tuple[Any, ...]:
            return q * factor(q.shape[-1], **by), *rest

        return given(attend, f"{how} attention scale", detail, change, odds)

    def tiled(q: Array, kv: KV, pos: Array | None) -> tuple[Any, ...]:
        heads = np.arange(q.shape[2]) % kv.k.shape[2]
        return q, KV(kv.k[:, :, heads], kv.v[:, :, heads]), pos

    # Ports that do this also round to 16 bits and approximate GELU, which leaves part of the error.
    detail = "keys and values are padded with zeros to a multiple of 256, and the padding is not masked"
    yield given(attend, "unmasked key padding", detail, padded, 2, lambda q, kv, pos: pos is None, leaves=0.3)
    yield scale("missing", "scores are to be divided by sqrt(d)", lambda d: d**0.5, 2)
    yield scale("doubled", "1/sqrt(d) is applied twice", lambda d: d**-0.5, 2)
    yield scale("doubled", "scores are twice what they should be", lambda _: 2, 0.6)
    yield scale("wrong", "the scores are off by {:+.1%}", lambda _, by: 1 + by, 0.2)._replace(first=0.5)
    mask = given(attend, "missing causal mask", "positions see the future", lambda q, kv, _: (q, kv, None))
    yield mask._replace(odds=2, applies=lambda q, kv, pos: pos is not None)
    detail = "query head h uses key head h // (H/K), not h % K"
    grouping = given(attend, "wrong key-head grouping", detail, tiled)
    yield grouping._replace(odds=2, applies=lambda q, kv, _: q.shape[2] > kv.k.shape[2] > 1)


def htk_filters(bins: int, equal_areas: bool) -> Array:
    corners = 700 * np.expm1(np.linspace(0, np.log1p(mel.RATE / 2 / 700), bins + 2))
    return mel.triangles(corners) * (2 / (corners[2:] - corners[:-2]) if equal_areas else 1)


def wrong_mel(how: set[str], ops: Tracer, audio: Array, bins: int, frames: int) -> Array:
    """`mel.log_mel`, with the faults that `how` names."""
    samples, half = steps.padded(audio, frames), mel.FRAME // 2
    pieces = samples.reshape(-1, frames * mel.HOP) if "chunks" in how else samples
    edges = (0, 2 * half) if "uncentred" in how else (half, half)
    pieces = np.pad(pieces, ((0, 0), edges), "constant" if how & {"uncentred", "zero edges"} else "reflect")
    window = np.hanning(mel.FRAME) if "symmetric" in how else mel.hann()
    filters = htk_filters(bins, "plain" not in how) if "htk" in how else mel.mel_filters(bins)
    tables = (ops.widen(table) for table in (window, mel.fourier(), filters * (1 + ("doubled" in how))))
    log = mel.filtered(ops, pieces, *tables).reshape(len(samples), -1, frames, bins)
    peak = log.max(axis=(2, 3) if "floor" in how else (1, 2, 3), keepdims=True)
    result = ((np.maximum(log, peak - 8) + 4) / 4).reshape(len(samples), -1, bins)
    if "zeros" in how:
        result[:, audio.shape[1] // mel.HOP :] = 0
    return ops.tap("mel", result)


def mels() -> Iterator[Mistake]:
    def fault(cause: str, detail: str, *how: str, odds: float = 4) -> Mistake:
        def applies(audio: Array, _: int, frames: int) -> bool:
            return audio.shape[1] > frames * mel.HOP or not {"floor", "chunks"} & set(how)

        return Mistake(cause, detail, steps.front_end, partial(wrong_mel, set(how)), odds, applies)

    yield fault("uncentred frames", "frame t is to be centred on sample 160 t", "uncentred")
    yield fault("uncentred frames", "the power is doubled too", "uncentred", "doubled", odds=1)
    yield fault("symmetric window", "the Hann window is periodic: it divides by 400, not 399", "symmetric")
    yield fault("HTK mel scale", "the filters are on Slaney's scale", "htk")
    yield fault("HTK mel scale", "the filters are on Slaney's scale, and of equal area", "htk", "plain")
    floor, edges = "the floor is 8 under the whole clip's maximum", "frames run across the chunks' edges"
    yield fault("per-chunk mel floor", floor, "floor")
    yield fault("per-chunk mel floor", f"{floor}, and {edges}", "floor", "chunks")
    yield fault("per-chunk spectrum", edges, "chunks", odds=1)
    yield fault("zero edge padding", "the ends of the audio are to be mirrored", "zero edges", odds=1)
    yield fault("doubled power", "the mirrored half of the spectrum is not to be added", "doubled", odds=1)
    detail = "as openai-whisper's transcribe does; transformers pads the audio"
    yield fault("mel padded with zeros", f"{detail}. Leave out `audio` to accept it", "zeros", odds=2)


MISTAKES = [*activations(), *matrices(), *positions(), *norms(), *rotations(), *attentions(), *mels()]
