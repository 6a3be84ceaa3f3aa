"""Random weights at the published sizes, for timing a model without downloading it."""

import math
import zlib
from collections.abc import Container

import numpy as np

from ..backend import Ops, as_dtype
from ..reference.arrays import Array


class RandomTensors:
    """Stands in for a checkpoint's files. Each tensor is cut from one repeating run of normal values."""

    origin = "random weights"

    def __init__(self, ops: Ops, parameters: int, half: str) -> None:
        self.xp, self.parameters = ops.xp, parameters
        values = 0.02 * np.random.default_rng(0).standard_normal(1_000_003, np.float32)
        self.values = ops.asarray(values.astype(as_dtype(half)))

    def __contains__(self, name: str) -> bool:
        return False

    def tie(self, head: str, table: str) -> bool:
        return True

    def read(self, name: str, shape: tuple[int, ...], kept: Container[str] = ()) -> Array:
        run = self.xp.roll(self.values, zlib.crc32(name.encode()) % len(self.values))
        count = math.prod(shape)
        values = self.xp.tile(run, -(-count // len(run)))[:count].copy().reshape(shape)
        is_gain = len(shape) == 1 and name.endswith("weight")
        return (values.astype("float32") + 1).astype(values.dtype) if is_gain else values
