"""The launch of the voice detector's recurrence. The rest of it is the reference on CuPy."""

from refimpl.backend import Ops
from refimpl.reference.arrays import Array

from .kernel_ops import KernelOps


class RecurrenceOps(KernelOps):
    def for_vad(self) -> Ops:
        return RecurrenceOps(self.device, "float32", "float32")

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
