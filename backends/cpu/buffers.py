"""Memory for activations, used again once nothing refers to it.

An allocator gives large blocks back to the system when they are freed, so each layer would fault in anew
the pages that the layer before it had just let go.
"""

import math
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

from refimpl.reference.arrays import Array

LINE = 64  # bytes; a vector load that straddles two cache lines is slower
# Free buffers of 512 KiB to 32 MiB, with at most 64 MiB of each size.
FREE: dict[int, deque[Array]] = {1 << n: deque(maxlen=1 << 26 - n) for n in range(19, 26)}


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    count = math.prod(shape)
    size = 1 << (count * np.dtype(dtype).itemsize - 1).bit_length()
    if size not in FREE:
        return np.empty(shape, dtype)
    try:
        buffer = FREE[size].pop()
    except IndexError:
        buffer = np.empty(size + LINE, np.uint8)
    # Through a memoryview, every later view refers to `loan` and not to `buffer` itself.
    loan = np.frombuffer(buffer.data, dtype, count, -buffer.ctypes.data % LINE)
    weakref.finalize(loan, FREE[size].append, buffer).atexit = False
    return loan.reshape(shape)
