"""Mistakes in the rotation and in attention."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ...reference.arrays import Array
from ...reference.weights import KV
from ..steps import Tracer, attend, rotate
from .base import Mistake

CAST = "16-bit RoPE"


def neighbours(ops: Tracer, x: Array, *rest: Any) -> Array:
    order = np.arange(x.shape[-1]).reshape(-1, 2).T.ravel()  # the even ones, then the odd
    return rotate(ops, x[..., order], *rest)[..., np.argsort(order)]


def rope(
    cause: str, detail: str, f: Callable[[Array, Array, str], tuple[Array, Array]], odds: float
) -> Mistake:
    """`f` takes the frequencies, the positions and "q" or "k", and gives the port's first two."""
    return Mistake(cause, detail, rotate, lambda ops, x, *r: rotate(ops, x, *f(*r), r[-1]), odds=odds)


def rebased(base: float, inv_freq: Array, pos: Array, _: str) -> tuple[Array, Array]:
    return np.sign(inv_freq) * (base ** -(np.arange(len(inv_freq)) / len(inv_freq))).astype(
        inv_freq.dtype
    ), pos


def shifted(by: int, sides: str, inv_freq: Array, pos: Array, side: str) -> tuple[Array, Array]:
    return inv_freq, pos + by * (side in sides)


def rotations() -> Iterator[Mistake]:
    yield Mistake("RoPE pairing", "pair i with i + d/2, not with its neighbour", rotate, neighbours, odds=3)
    yield rope("RoPE sign", "Llama and AuriStream turn in opposite directions", lambda f, p, _: (-f, p), 3)
    yield rope("RoPE offset", "every position is 0, so nothing turns", lambda f, p, _: (f, 0 * p), 0.5)
    for rank, base in enumerate(
        [1e4, 1e6, 5e5, 1e5, 1e3, 1e8, 1e7, 1e9, 5e4, 2e4, 5e3, 2e8, 5e7, 500, 100], 1
    ):
        yield rope("RoPE base", f"the port's is {base:g}", partial(rebased, base), 1 / rank)
    for sides, what in {"q": "queries'", "k": "keys'", "qk": "queries' and keys'"}.items():
        for by in [*range(1, 17), *range(-1, -17, -1)]:
            if sides != "k" or by > 0:  # keys ahead act as queries behind, except in q_rot and k_rot
                detail = f"the {what} positions are off by {by:+}"
                yield rope("RoPE offset", detail, partial(shifted, by, sides), 0.5 / by**2)


def cast_frequencies(ops: Tracer, x: Array, inv_freq: Array, pos: Array, which: str, short: Any) -> Array:
    return rotate(ops, x, inv_freq.astype(short).astype(inv_freq.dtype), pos, which)


def cast_angles(ops: Tracer, x: Array, inv_freq: Array, pos: Array, which: str, short: Any) -> Array:
    angles = ops.widen(pos.astype(short)[:, :, None, None] * inv_freq.astype(short))
    return rotate(ops, x, angles, np.ones_like(pos), which)


def casts(short: Any) -> list[Mistake]:
    """What torch's `.to(dtype)` does to Llama's rotation, and to AuriStream's. A port is allowed these."""
    kinds = {"frequencies": cast_frequencies, "frequencies, positions and angles": cast_angles}
    return [
        Mistake(CAST, f"its {what} are rounded to {short}", rotate, partial(f, short=short), odds=100)
        for what, f in kinds.items()
    ]


def scale(cause: str, detail: str, factor: Callable[[int], float], odds: float) -> Mistake:
    def wrong(ops: Tracer, q: Array, *rest: Any) -> Array:
        return attend(ops, q * factor(q.shape[-1]), *rest)

    return Mistake(f"{cause} attention scale", detail, attend, wrong, odds=odds)


def rescaled(ops: Tracer, q: Array, kv: KV, pos: Array | None, by: float) -> Array:
    return attend(ops, q * (1 + by), kv, pos)


def tiled(ops: Tracer, q: Array, kv: KV, pos: Array | None) -> Array:
    heads = np.arange(q.shape[2]) % kv.k.shape[2]
    return attend(ops, q, KV(kv.k[:, :, heads], kv.v[:, :, heads]), pos)


def padded_keys(ops: Tracer, q: Array, kv: KV, pos: None) -> Array:
    padding = ((0, 0), (0, -kv.k.shape[1] % 256), (0, 0), (0, 0))
    return attend(ops, q, KV(np.pad(kv.k, padding), np.pad(kv.v, padding)), pos)


def attentions() -> Iterator[Mistake]:
    # Ports that do this also round to 16 bits and approximate GELU, which leaves part of the error.
    detail = "keys and values are padded with zeros to a multiple of 256, and the padding is not masked"
    yield Mistake(
        "unmasked key padding", detail, attend, padded_keys, lambda q, kv, pos: pos is None, 2, leaves=0.3
    )
    yield scale("missing", "scores are to be divided by sqrt(d)", lambda d: d**0.5, 2)
    yield scale("doubled", "1/sqrt(d) is applied twice", lambda d: d**-0.5, 2)
    yield scale("doubled", "scores are twice what they should be", lambda _: 2, 0.6)
    detail = "the scores are off by {:+.1%}"
    yield Mistake("wrong attention scale", detail, attend, rescaled, odds=0.2, first=0.5)
    yield Mistake(
        "missing causal mask",
        "positions see the future",
        attend,
        lambda ops, q, kv, _: attend(ops, q, kv, None),
        lambda q, kv, pos: pos is not None,
        2,
    )
    detail = "query head h uses key head h // (H/K), not h % K"
    yield Mistake(
        "wrong key-head grouping", detail, attend, tiled, lambda q, kv, _: q.shape[2] > kv.k.shape[2] > 1, 2
    )
