"""The `cuda` backend: fused kernels, and CUDA graphs of the work that repeats."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from refimpl.reference.arrays import Array
from refimpl.reference.mel import WINDOW_FRAMES
from refimpl.reference.sampling import Masks, Rows, Rules, Timestamps

from .attention import AttentionOps
from .device import Device
from .encoder_attention import EncoderAttentionOps
from .kernel_ops import NotCapturable, ceil_div
from .vad import RecurrenceOps

R = TypeVar("R")
SHORT_PASS = 3000  # positions; launching no more than these takes longer than running them
DTW_ROWS, DTW_COLUMNS = 512, 1500
MAX_GRAPHS = 16  # kept by one owner, with the shapes that it has seen once


class CudaOps(EncoderAttentionOps, AttentionOps, RecurrenceOps):
    name = "cuda"
    steps_per_sync, beam_steps_per_sync = 12, 6
    encoder_batch_size = 8
    prefill_chunk_size = 4096

    def __init__(self, device: Device, dtype: str | None, half: str) -> None:
        super().__init__(device, dtype, half)
        self.passes: dict[Any, Any] = {}
        self.full_batch_rows = device.processors // 32 * 32

    def next_token(
        self, logits: Array, rows: Rows, rules: Rules, masks: Masks, num_candidates: int = 0
    ) -> tuple[Array, Array] | None:
        batch, vocabulary = logits.shape
        if logits.dtype != self.wide or logits.strides[1] != 4:
            logits = self.contiguous(logits, self.wide)
        ids, logprobs = (self.xp.empty((batch, num_candidates), kind) for kind in ("int32", "float32"))
        arguments = rows._asdict() | masks._asdict() | (rules.timestamps or Timestamps(0, 0))._asdict()
        del arguments["slot"], arguments["cross_slot"], arguments["output_ids"]
        per_row, per_token = (stride // 4 for stride in rows.output_ids.strides)
        self.kernel("next_token", TIMESTAMPS=rules.timestamps is not None)(
            (batch, 1, 1), 1024, logits=logits, pitch=logits.strides[0] // 4, vocabulary=vocabulary,
            tokens=rows.output_ids, per_row=per_row, per_token=per_token, **arguments,
            top_k=rules.top_k or 0, top_p=1 if rules.top_p is None else rules.top_p,
            num_candidates=num_candidates, candidate_ids=ids, candidate_logprobs=logprobs,
        )  # fmt: skip
        return (ids, logprobs) if num_candidates else None

    def advance_beams(
        self, rows: Rows, searches: Array, candidates: tuple[Array, Array], stop: Array, cache: Array
    ) -> None:
        if not self.has_kernel_layout(cache[0, 0]):
            return
        copies, (ids, logprobs) = self.xp.zeros((len(rows.pos), 4), "int32"), candidates
        per_row, per_token = (stride // 4 for stride in rows.output_ids.strides)
        fields = ("last", "pos", "slot", "num_generated", "max_new_tokens", "sum_logprob")
        self.kernel("advance_beams")(
            (len(searches), 1, 1), 32, searches=searches, stop=stop, copies=copies, tokens=rows.output_ids,
            candidate_ids=ids, candidate_logprobs=logprobs, num_candidates=ids.shape[1],
            per_row=per_row, per_token=per_token, **{name: getattr(rows, name) for name in fields},
        )  # fmt: skip
        self.launch_copies(cache, copies)

    def token_frames(self, attention: Array, sizes: Array) -> Array:
        batch, rows, columns = attention.shape
        if rows > DTW_ROWS or columns > DTW_COLUMNS:
            return super().token_frames(attention, sizes)
        frames, entries = self.xp.empty((batch, rows), "int32"), self.xp.empty(attention.shape, "int32")
        self.kernel("token_frames", MAX_COLUMNS=DTW_COLUMNS)(
            (batch, 1, 1), DTW_ROWS, attention=self.contiguous(attention, self.wide), entries=entries,
            sizes=self.asarray(sizes.astype("int32")), frames=frames, rows=rows, columns=columns,
        )  # fmt: skip
        return frames

    def bucket(self, rows: int) -> int:
        return 1 << (rows - 1).bit_length() if rows <= 8 else ceil_div(rows, 8) * 8

    def capture_graph(self, step: Callable[[], R]) -> Callable[[], R]:
        try:
            return self.device.capture_graph(step)
        except NotCapturable:
            return step

    def graphed(
        self, function: Callable[..., R], w: Any, *inputs: Array | None, graphs: dict[Any, Any] | None = None
    ) -> R:
        """A short pass, or a full one of the encoder, is captured when its shape comes a second time."""
        first = inputs[0]
        full = first is not None and first.shape[:2] == (self.encoder_batch_size, WINDOW_FRAMES)
        if first is None or (first.shape[0] * first.shape[1] > SHORT_PASS and not full):
            return function(self, w, *inputs)
        graphs = self.passes if graphs is None else graphs
        key = (function, id(w), *(None if x is None else (x.shape, x.dtype) for x in inputs))
        if key not in graphs:
            if len(graphs) == MAX_GRAPHS:
                del graphs[next(iter(graphs))]
            graphs[key] = w, None, None  # holding w keeps its id from being used again
            return function(self, w, *inputs)
        _, copies, replay = graphs.pop(key)  # and put back as the newest
        if replay is None:
            copies = [None if x is None else x.copy() for x in inputs]
            replay = self.capture_graph(lambda: function(self, w, *copies))
        graphs[key] = w, copies, replay
        for copy, x in zip(copies, inputs):
            if x is not None:
                copy[...] = x
        result: Any = replay()
        return cast(R, None if result is None else result.copy())
