"""Puts tensors on a backend, as the records that ops take."""

import math
from collections.abc import Container, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from ..backend import Ops, as_dtype
from ..errors import CheckpointError
from ..reference.arrays import Array
from ..reference.quantization import quantize
from ..reference.weights import Activation, LayerNorm, Linear, RMSNorm

WIDEN_UP_TO = 2_000_000_000  # parameters; a larger model's 16-bit matrices stay as they are stored
MAX_SIZE = 2**24  # far above any real count of layers, heads, channels, tokens or positions


class Source(Protocol):
    origin: str

    @property
    def parameters(self) -> int: ...
    def __contains__(self, name: str) -> bool: ...
    def tie(self, head: str, table: str) -> bool: ...
    def read(self, name: str, shape: tuple[int, ...], kept: Container[str] = ()) -> Array: ...


def size(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    """A positive whole number from config.json."""
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 1 <= value <= MAX_SIZE:
        raise CheckpointError(
            f"config.json: {key} must be a whole number from 1 to {MAX_SIZE}, not {value!r}"
        )
    return value


def positive(config: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise CheckpointError(f"config.json: {key} must be a positive number, not {value!r}")
    return float(value)


def rope_frequencies(theta: float, head_size: int, dtype: DTypeLike) -> Array:  # [d/2] on the host
    """Each step is rounded as torch rounds it: a last-bit difference grows with the position."""
    exponents = np.arange(0, head_size, 2, dtype=dtype) / head_size
    return 1 / (theta ** exponents.astype(np.float64)).astype(dtype)


def activation(config: Mapping[str, Any], key: str) -> Activation:
    value = config.get(key, "gelu")
    if value not in ("gelu", "relu"):
        raise CheckpointError(f"config.json: {key} {value!r} is not supported; it must be gelu or relu")
    return value


class Loader:
    """Reads modules by their upstream path. With dtype fp8, an `encoder` is fp8 and all else is int8."""

    def __init__(self, ops: Ops, source: Source, encoder: bool = False) -> None:
        self.ops, self.source, self.fp8 = ops, source, encoder and ops.storage == "fp8"
        self.kept = {ops.storage or ops.dtype.name}  # the types in which a matrix is used as it is stored
        if not ops.storage and ops.dtype == ops.wide and source.parameters > WIDEN_UP_TO:
            self.kept |= {"float16", "bfloat16"}

    def read(self, name: str, *shape: int) -> Array:
        return self.ops.asarray(self.source.read(name, shape))

    def vector(self, name: str, length: int) -> Array:
        return self.ops.narrow(self.read(name, length))

    def matrix(self, weight: Array, bias: Array | None, name: str, exact: bool = False) -> Linear:
        ops = self.ops
        if ops.storage in ("int8", "fp8") and not exact:
            values = ops.xp.empty(weight.shape, "uint8" if self.fp8 else "int8")
            scale = ops.xp.empty(len(weight), "float32")
            for start in range(0, len(weight), 4096):  # bounds the float32 copy
                rows = slice(start, start + 4096)
                values[rows], scale[rows] = quantize(ops.xp, weight[rows], "fp8" if self.fp8 else "int8")
            return Linear(values, bias, scale, name)
        if ops.storage in ("float16", "bfloat16"):
            weight = weight.astype(as_dtype(ops.storage), copy=False)
        elif weight.dtype.name not in self.kept:
            weight = ops.narrow(weight)
        return Linear(weight, bias, None, name)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False, exact: bool = False) -> Linear:
        weight = self.ops.asarray(self.source.read(f"{name}.weight", (outputs, inputs), self.kept))
        return self.matrix(weight, self.vector(f"{name}.bias", outputs) if bias else None, name, exact)

    def stacked(self, inputs: int, *parts: tuple[str, int, bool]) -> Linear:
        """Modules (name, outputs, has a bias) that share an input, as one matrix."""
        xp = self.ops.xp
        weight = xp.concatenate([self.read(f"{name}.weight", rows, inputs) for name, rows, _ in parts])
        biases = (
            self.vector(f"{name}.bias", rows) if biased else xp.zeros(rows, self.ops.dtype)
            for name, rows, biased in parts
        )
        bias = xp.concatenate(list(biases)) if any(biased for _, _, biased in parts) else None
        return self.matrix(weight, bias, "")._replace(parts=tuple((name, rows) for name, rows, _ in parts))

    def conv(self, name: str, outputs: int, inputs: int) -> Linear:
        weight = self.read(f"{name}.weight", outputs, inputs, 3).swapaxes(1, 2).reshape(outputs, -1)
        return self.matrix(weight, self.vector(f"{name}.bias", outputs), name, exact=True)

    def positions(self, name: str, length: int, width: int) -> Linear:
        return self.matrix(self.read(f"{name}.weight", length, width), None, name, exact=True)

    def layer_norm(self, name: str, width: int) -> LayerNorm:
        return LayerNorm(self.vector(f"{name}.weight", width), self.vector(f"{name}.bias", width), 1e-5, name)

    def rms_norm(self, name: str, width: int, eps: float) -> RMSNorm:
        return RMSNorm(self.vector(f"{name}.weight", width), eps, name)
