"""The orders in which a port may hold the axes of a tensor."""

import itertools
import math
import operator
import re

import numpy as np

from ..reference.arrays import Array
from ..reference.mel import WINDOW_FRAMES

Shape = tuple[int, ...]


def is_mel(name: str) -> bool:
    return name.partition(".")[0] == "mel"


def layouts(name: str, shape: Shape) -> tuple[Shape, list[Shape]]:
    """A shape of our tensor, and the usual orders of those axes. The first is transformers'."""
    plain = tuple(range(len(shape)))
    if is_mel(name):  # [B,F,n] -> [chunks,3000,n]
        frames = shape[1] if shape[1] % WINDOW_FRAMES else WINDOW_FRAMES
        return (shape[0] * shape[1] // frames, frames, shape[2]), [(0, 2, 1), plain, (2, 0, 1)]
    if re.search(r"\.conv\d", name):
        return shape, [(0, 2, 1), plain]
    return shape, [(0, 2, 1, 3), plain] if len(shape) == 4 else [plain]  # heads before or after positions


def views(name: str, x: Array) -> list[Array]:
    shape, orders = layouts(name, x.shape)
    return [x.reshape(shape).transpose(order) for order in orders]


def regroups(a: Shape, b: Shape) -> bool:
    """Whether one shape is the other with neighbouring axes merged, or axes of length 1 added."""
    cuts_a, cuts_b = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (a, b))
    return math.prod(a) == math.prod(b) and (cuts_a <= cuts_b or cuts_b <= cuts_a)


def readings(name: str, port: Array, shape: Shape) -> list[Array]:
    """Each way to read a port's tensor as ours of this shape: none if mis-shaped, two if square."""
    if shape[0] > 1 and regroups(port.shape, shape[1:]):  # one row for a whole batch, as positions are
        return [np.broadcast_to(x, shape) for x in readings(name, port, (1, *shape[1:]))]
    view, orders = layouts(name, shape)
    if name.endswith("_proj") and port.ndim == 4 and shape[-1] % max(port.shape[-1], 1) == 0 < port.size:
        view, orders = layouts(name, (*shape[:2], shape[2] // port.shape[-1], port.shape[-1]))  # a KV cache
    held = [(tuple(view[axis] for axis in order), np.argsort(order)) for order in orders]
    return [port.reshape(s).transpose(back).reshape(shape) for s, back in held if regroups(port.shape, s)]
