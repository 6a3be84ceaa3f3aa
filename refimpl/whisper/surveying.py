"""The first pass over recordings, which measures every frame so that they can be cut at pauses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..audio import Recording
from ..audio.pauses import Curve
from ..audio.speech import BINS, CONTEXT, Span, Survey, measure
from ..backend import Ops
from ..reference import mel
from ..reference.mel import HOP, WINDOW_FRAMES
from ..transcription.features import blocks, centred

SEAM = 3  # hops that cover the length of one frame


class Block(NamedTuple):
    samples: Curve  # a whole number of hops
    order: Curve  # the frames to measure, with their context, as places in the mel of those samples
    measures: Curve  # [4,T] to fill


def surveys(ops: Ops, inputs: Sequence[tuple[Recording, Sequence[Span]]]) -> list[Survey]:
    """Frames outside the clips are not looked at. Short recordings share a pass: a GPU's cost is per call."""
    results = [np.zeros((4, max(len(recording) // HOP, 1)), np.float32) for recording, _ in inputs]
    batch: list[Block] = []
    for (recording, clips), measures in zip(inputs, results):
        for start, stop in (block for clip in clips for block in blocks(ops, *clip)):
            # The outermost frames hang over the ends, and would look like a change. Others are mirrored.
            first, last = max(start - CONTEXT, 2), min(stop + CONTEXT, len(recording) // HOP - 1)
            if first >= last:
                continue
            if (
                sum(len(block.order) for block in batch) + stop - start
                > WINDOW_FRAMES * ops.encoder_batch_size
            ):
                fill(ops, batch)
                batch = []
            order = np.pad(
                np.arange(last - first), (first - start + CONTEXT, stop + CONTEXT - last), "reflect"
            )
            samples = centred(recording, first, last - first + 1)[: (last - first + SEAM) * HOP]
            batch.append(Block(samples, order, measures[:, start:stop]))
    if batch:
        fill(ops, batch)
    return [Survey.of(measures) for measures in results]


def fill(ops: Ops, batch: Sequence[Block]) -> None:
    """The blocks are laid end to end, and what is measured across a seam is left out."""
    offsets = np.cumsum([0, *(len(block.samples) // HOP for block in batch)])
    order = np.concatenate([block.order + offset for block, offset in zip(batch, offsets)])
    samples = np.concatenate([block.samples for block in batch]) if len(batch) > 1 else batch[0].samples
    with ops.active():
        # The gain lifts the quietest recordings off the floor of the logarithm.
        log = mel.log_energies(ops, 1000 * ops.asarray(samples), BINS)
        measured = ops.to_numpy(measure(ops, log[ops.asarray(order)]))
    for block in batch:
        block.measures[:] = measured[:, : block.measures.shape[1]]
        measured = measured[:, len(block.order) :]
