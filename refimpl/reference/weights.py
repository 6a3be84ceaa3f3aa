"""The records that ops take. `name` is always the upstream torch module's path.

Axes, here and everywhere: B batch, T new positions, S cache capacity, D width, H query heads,
K key heads, d head size, V vocabulary, M mel bins.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from .arrays import Array

Activation: TypeAlias = Literal["gelu", "relu", "silu", "swiglu"]


class Linear(NamedTuple):
    """A matrix. Embedding tables are kept as one too, and so are convolutions: [out, taps * in]."""

    weight: Array  # [out, in], perhaps in a narrower type than the activations
    bias: Array | None = None  # [out]
    scale: Array | None = None  # [out], with int8 or fp8 weights only
    name: str = ""
    parts: tuple[tuple[str, int], ...] = ()  # name and rows of each module, where several are stacked


class LayerNorm(NamedTuple):
    gain: Array  # [D], torch's `weight`
    bias: Array  # [D]
    eps: float = 1e-5
    name: str = ""


class RMSNorm(NamedTuple):
    gain: Array  # [D], torch's `weight`
    eps: float = 1e-5
    name: str = ""


Norm: TypeAlias = LayerNorm | RMSNorm


@dataclass
class KV:
    """One layer's keys and values: a KV cache, or those of a single pass."""

    k: Array  # [slots, S, K, d]
    v: Array  # [slots, S, K, d]
    slot: Array | None = None  # [B] the slot that each row uses, which rows may share; None: row b uses b


class Encoded(NamedTuple):
    """The encoder's output, which cross-attention can take in place of its keys and values."""

    states: Array  # [slots, S, D]
    slot: Array  # [B]
