"""The voice detector's convolutions and recurrence."""

import numpy as np

from refimpl.reference.arrays import Array
from refimpl.reference.weights import Linear

from .threads import pool, spans

COLUMNS = 1 << 16  # numbers that a thread unfolds at once; they stay in its cache


def valid_conv1d(x: Array, w: Linear, stride: int) -> Array:  # [B,T,in] -> [B,(T-taps)/stride+1,out]
    """Each position's taps are a run of the flattened input, so im2col is a view, copied block by block."""
    (batch, _, channels), (outputs, width) = x.shape, w.weight.shape
    runs = np.lib.stride_tricks.sliding_window_view(x.reshape(batch, -1), width, axis=1)
    runs = runs[:, :: stride * channels]
    y, weight = np.empty((batch, runs.shape[1], outputs), x.dtype), w.weight.T.astype(x.dtype, order="C")

    def convolve(block: tuple[int, slice]) -> None:
        np.matmul(runs[block].copy(), weight, out=y[block])
        if w.bias is not None:
            y[block] += w.bias

    pool.each(convolve, [(b, part) for b in range(batch) for part in spans(y.shape[1], COLUMNS // width)])
    return y


def bilstm(x: Array, recurrent: Array) -> Array:  # [B,T,2*4C], [2,4C,C] -> [B,T,2C]
    """A step is nine numpy calls on contiguous arrays, for all sequences and both directions.

    One tanh serves all four gates, since 2 sigmoid(z) = 1 + tanh(z / 2). So the sigmoids' inputs are halved
    beforehand, and the sigmoids and h are twice their true values inside the loop.
    """
    (batch, length, _), size = x.shape, recurrent.shape[2]
    x, recurrent = x.reshape(batch, length, 2, 4, size), recurrent.reshape(2, 4, size, size)
    inputs, weight = np.empty((length, 4, 2, batch, size), x.dtype), np.empty((4, 2, size, size), x.dtype)
    for place, (gate, scale) in enumerate([(1, 0.5), (0, 0.5), (2, 0.5), (3, 1)]):  # to the order o i f g
        np.multiply(x[:, :, 0, gate].swapaxes(0, 1), scale, out=inputs[:, place, 0])
        np.multiply(x[:, ::-1, 1, gate].swapaxes(0, 1), scale, out=inputs[:, place, 1])
        np.multiply(recurrent[:, gate].swapaxes(1, 2), scale / 2, out=weight[place])
    work, states = (np.zeros((n, 2, batch, size), x.dtype) for n in (6, length + 1))
    z, sigmoids, i_f, g_c, (o, i, f, _, c, squashed) = work[:4], work[:3], work[1:3], work[3:5], work
    one, half = np.ones_like(sigmoids), np.full_like(c, 0.5)
    for x_t, h, new_h in zip(inputs, states, states[1:]):
        np.matmul(h, weight, z)
        z += x_t
        np.tanh(z, z)
        sigmoids += one
        i_f *= g_c
        np.add(i, f, c)
        c *= half
        np.multiply(o, np.tanh(c, squashed), new_h)
    y = np.empty((batch, length, 2, size), x.dtype)
    np.multiply(states[1:, 0].swapaxes(0, 1), 0.5, out=y[:, :, 0])
    np.multiply(states[:0:-1, 1].swapaxes(0, 1), 0.5, out=y[:, :, 1])
    return y.reshape(batch, length, -1)
