"""Cross-attention on the encoder's output itself, and the size of batch from which it is used."""

from refimpl.reference.arrays import Array
from refimpl.reference.weights import Encoded, Linear

from .fp8 import Fp8Ops
from .kernel_ops import ceil_div

FEW_QUERIES = 16  # of one row; for more, it is cheaper to make the keys and values
# Doing without keys and values saves half their bytes in each layer of a step, and costs two more kernels.
# Those are level at this size on an H100.
MAX_LAYER_BYTES = 125_000_000


def warps_for(heads: int, size: int) -> int:
    """Each warp takes a multiple of 32 channels. It is 0 for a shape that the kernels do not cover."""
    width, tiles = heads * size, ceil_div(heads, 8)
    if size % 16 or size > 128 or width % 64 or width > 1280:
        return 0
    warps = next(count for count in (8, 6, 4, 2) if width % (32 * count) == 0)
    return warps if 2 * tiles <= warps and tiles * width // warps <= 480 else 0  # the result is in registers


class EncoderAttentionOps(Fp8Ops):
    cross_kv_layer_bytes: int | None = MAX_LAYER_BYTES  # None always caches keys and values, and 0 never does

    def max_cross_kv_windows(self, length: int, heads: int, size: int) -> int | None:
        if self.cross_kv_layer_bytes is None or not warps_for(heads, size):
            return None
        return self.cross_kv_layer_bytes // (2 * length * heads * size * self.dtype.itemsize)

    def pack_encoded(self, x: Array) -> Array:
        return self.convert_fp8(x, "uint8") if self.storage == "fp8" and not self.bf16 else self.contiguous(x)

    def keys_per_split(self, rows: int, keys: int, tile: int) -> int:
        """A processor holds one block, so the blocks should come in whole waves. Each costs about 64 keys."""
        lengths = (ceil_div(keys, splits * tile) * tile for splits in range(1, 17))
        return min(
            lengths, key=lambda n: ceil_div(rows * ceil_div(keys, n), self.device.processors) * (n + 64)
        )

    def attend_to_encoder(self, q: Array, w: Linear, audio: Encoded) -> Array:
        (batch, queries, heads, size), (_, keys, width) = q.shape, audio.states.shape
        xp, rows, warps = self.xp, batch * queries, warps_for(heads, size)
        fp8, int8 = audio.states.dtype == "uint8", w.scale is not None
        if queries > FEW_QUERIES or not warps or width != heads * size:
            states = xp.take(audio.states, audio.slot, axis=0)
            states = self.convert_fp8(states, self.dtype) if fp8 else states
            return self.attention(q, self.project_kv(states, w, heads))

        absorbed = xp.empty((rows, heads, width), self.dtype)
        self.kernel("absorb_keys", D=width, SIZE=size, INT8=int8)(
            (width // 64, heads, ceil_div(rows, 64)), 128,
            q=self.contiguous(q), weight=w.weight, scale=w.scale, y=absorbed, rows=rows,
        )  # fmt: skip

        tile = 32 if self.device.arch == 90 else 16  # keys; others have less shared memory
        per_split = self.keys_per_split(rows, keys, tile)
        splits = ceil_div(keys, per_split)
        partials = xp.empty((rows, heads, splits, width), self.dtype)
        peaks, totals = (xp.empty((rows, heads, splits), self.wide) for _ in range(2))
        stages = 2 if self.device.arch >= 80 else 1  # a T4 has no room for two, and no asynchronous copies
        per_head = 4 * (warps * (tile + 4) + tile // 2 + 5)  # bytes of scores and probabilities
        launch = self.kernel(
            "encoder_attention", D=width, HEADS=heads, FP8=fp8, WARPS=warps, KEYS=tile, STAGES=stages,
            SHARED=stages * tile * (width * audio.states.itemsize + 16) + 8 * ceil_div(heads, 8) * per_head,
        )  # fmt: skip
        launch(
            (rows, splits, 1), 32 * warps, q=absorbed, states=audio.states,
            slot=self.contiguous(audio.slot, "int32"), partials=partials, peaks=peaks, totals=totals,
            queries=queries, keys=keys, keys_per_split=per_split, scale=size**-0.5,
        )  # fmt: skip

        # The keys' half of the bias adds the same to all of a query's scores, so it changes nothing.
        weight, bias, scale = (None if part is None else part[width:] for part in (w.weight, w.bias, w.scale))
        y = xp.empty((batch, queries, width), self.dtype)
        self.kernel("project_values", D=width, SIZE=size, INT8=int8, WARPS=warps)(
            (heads, ceil_div(rows, 8), 1), 32 * warps, partials=partials, peaks=peaks, totals=totals,
            weight=weight, bias=bias, scale=scale, y=y, rows=rows, splits=splits,
        )  # fmt: skip
        return y
