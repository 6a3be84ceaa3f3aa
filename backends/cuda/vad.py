"""The voice detector's convolutions, norms and recurrence. The rest of it is the reference on CuPy."""

from refimpl.backend import Ops
from refimpl.reference.arrays import Array
from refimpl.reference.weights import LayerNorm, Linear

from .kernel_ops import KernelOps


class RecurrenceOps(KernelOps):
    def for_vad(self) -> Ops:
        return RecurrenceOps(self.device, "float32", "float32")

    def valid_conv1d(self, x: Array, w: Linear, stride: int = 1) -> Array:
        """Each position's taps are a run of the flattened input, so im2col is one copy of a view."""
        x, (batch, length, channels), width = self.contiguous(x), x.shape, w.weight.shape[1]
        shape = batch, (length - width // channels) // stride + 1, width
        strides = tuple(x.itemsize * n for n in (length * channels, stride * channels, 1))
        return self.linear(self.contiguous(self.xp.lib.stride_tricks.as_strided(x, shape, strides)), w)

    def instance_norm(self, x: Array, w: LayerNorm) -> Array:
        if x.shape[2] > 1024:
            return self.reference.instance_norm(x, w)
        x, gain, shift = (self.contiguous(part, self.wide) for part in (x, w.gain, w.bias))
        y = self.xp.empty(x.shape, self.wide)
        self.kernel("instance_norm", D=x.shape[2])(
            (len(x), 1, 1), 1024, x=x, gain=gain, shift=shift, y=y, length=x.shape[1], eps=w.eps
        )
        return self.narrow(y)

    def bilstm(self, x: Array, recurrent: Array) -> Array:
        (batch, length, _), cells = x.shape, recurrent.shape[2]
        if cells % 16 or cells > 128:
            return self.reference.bilstm(x, recurrent)
        y = self.xp.empty((batch, length, 2 * cells), self.wide)
        x, recurrent = self.contiguous(x, self.wide), self.contiguous(recurrent, self.wide)
        self.kernel("bilstm", CELLS=cells)(
            (batch, 2, 1), 2 * cells, x=x, recurrent=recurrent, y=y, length=length
        )
        return self.narrow(y)
