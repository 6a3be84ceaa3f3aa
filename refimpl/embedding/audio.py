"""An audio encoder over a recording of any length, in windows of 30 s that may overlap."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..audio import Recording
from ..backend import Ops
from ..errors import InputError
from ..reference import mel, voxtral, whisper
from ..reference.arrays import Array
from ..transcription.features import centred
from .stream import Pass, Stream, chosen

MARGIN = mel.FRAME // 2  # samples that a window's mel needs on each side


def numbered_states(
    ops: Ops, w: whisper.Encoder, projector: voxtral.Projector | None, features: Array
) -> Iterator[Array]:  # [B,3000,M] -> [B,1500,D] each
    """transformers' `hidden_states`, whose last has had the final norm; then the projector's rows."""
    for layer, x in enumerate(whisper.encoder_states(ops, w, features)):
        yield (x := ops.layer_norm(x, w.norm) if layer == len(w.blocks) else x)
    if projector is not None:
        yield voxtral.project(ops, projector, x)


class Windows:
    """Where a recording's windows lie, counted in frames of `step` samples, and their mean."""

    def __init__(self, recording: Recording, size: int, step: int, overlap: float) -> None:
        self.recording, self.size, self.step, self.rate = recording, size, step, mel.RATE / step
        self.frames = -(-len(recording) // step)  # those that cover real audio
        self.hop = size - round(overlap * self.rate)
        if self.hop < 1:
            raise InputError(f"overlap must be less than the window of {size / self.rate:g} s, not {overlap}")
        self.starts = range(0, max(self.frames - size, 0) + self.hop, self.hop)
        self.unfinished: dict[int, Array] = {}  # each layer's sums for frames that later windows cover too

    def samples(self, starts: range) -> np.ndarray[Any, Any]:  # -> [B, N + 400]
        """With margins of real audio, so the mel is a piece of the whole recording's."""
        mels = self.step // mel.HOP
        rows = np.stack([centred(self.recording, start * mels, self.size * mels) for start in starts])
        if starts[-1] == self.starts[-1]:  # mirrored, as at the end of a padded clip
            rows[-1, -MARGIN:] = rows[-1, -MARGIN - 2 : -2 * MARGIN - 2 : -1]
        return rows

    def finished(self, starts: range) -> int:
        """The first frame that is not final after these windows."""
        return self.frames if starts[-1] == self.starts[-1] else starts[-1] + self.hop

    def join(self, ops: Ops, starts: range, place: int, x: Array) -> Array:  # [B,size,D] -> [frames,D]
        """The frames that these windows finish, each the mean over all the windows that hold it."""
        xp, size, hop, count = ops.xp, self.size, self.hop, self.finished(starts) - starts[0]
        if hop == size:
            return x.reshape(-1, x.shape[2])[:count]
        sums = xp.zeros((starts[-1] - starts[0] + size, x.shape[2]), ops.wide)
        sums[: size - hop] = self.unfinished.get(place, 0)
        for i in range(len(x)):
            sums[i * hop : i * hop + size] += ops.widen(x[i])
        self.unfinished[place] = sums[count:].copy()
        frame = xp.arange(starts[0], starts[0] + count)
        holders = xp.minimum(frame // hop, len(self.starts) - 1) - xp.maximum((frame - size) // hop, -1)
        return sums[:count] / holders.astype(ops.wide)[:, None]


def encoder_stream(
    ops: Ops,
    w: whisper.Encoder,
    projector: voxtral.Projector | None,
    recording: Recording,
    layers: Sequence[int],
    learned: bool,
    overlap: float,
) -> Stream:
    """`learned` passes each state through the norm that reads it next."""
    size, width = w.positions.weight.shape
    stacked = 1
    if projector is not None and max(layers) > len(w.blocks):
        stacked, width = projector.first.weight.shape[1] // width, len(projector.second.weight)
    windows = Windows(recording, size // stacked, 2 * mel.HOP * stacked, overlap)
    batches = [
        windows.starts[i : i + ops.encoder_batch_size]
        for i in range(0, len(windows.starts), ops.encoder_batch_size)
    ]

    def energies(samples: np.ndarray[Any, Any]) -> Array:
        return mel.log_energies(ops, ops.asarray(samples), w.mel_bins)

    def states(starts: range, samples: np.ndarray[Any, Any], peaks: list[Array]) -> Iterator[Any]:
        log = energies(samples)
        features = mel.normalise(ops, log, ops.xp.stack([log.max(), *peaks]).max())
        for place, x in chosen(numbered_states(ops, w, projector, features), layers):
            if learned and layers[place] < len(w.blocks):
                x = ops.norm(x, w.blocks[layers[place]].attention.norm)
            yield place, windows.join(ops, starts, place, x)

    def passes() -> Iterator[Pass]:
        peaks: list[Array] = []  # the mel has one floor for the whole recording
        for starts in batches if len(batches) > 1 else []:
            samples = windows.samples(starts)
            with ops.active():
                peaks = [ops.xp.stack([energies(samples).max(), *peaks]).max()]
        for starts in batches:
            yield Pass(starts[0], windows.finished(starts), states(starts, windows.samples(starts), peaks))

    settings = {"overlap": (windows.size - windows.hop) / windows.rate}
    duration = len(recording) / mel.RATE
    return Stream(recording.name, windows.frames, windows.rate, duration, layers, width, settings, passes())
