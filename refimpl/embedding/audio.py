"""Whisper's encoder over a recording of any length: in 30 s windows that may overlap, or in trailing ones."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice

import numpy as np

from ..audio import AudioInput, Recording
from ..backend import Ops
from ..checks import number
from ..errors import InputError
from ..reference import mel, voxtral, whisper
from ..reference.arrays import Array
from .stream import States, Stream, Window, by_input, chosen, frames_before

MARGIN = mel.FRAME // 2  # samples that a window's mel needs on each side


class AudioWindows:
    """`learned` passes each state through the norm that reads it next. The other options are in seconds."""

    def __init__(
        self, ops: Ops, w: whisper.Encoder, projector: voxtral.Projector | None, layers: Sequence[int],
        learned: bool, overlap: float = 0.0, window: float | None = None, hop: float | None = None,
        sample_rate: int = 16000,
    ) -> None:  # fmt: skip
        self.ops, self.w, self.projector, self.layers, self.learned = ops, w, projector, layers, learned
        self.size, self.width = w.positions.weight.shape  # of a window's states
        if projector is not None and max(layers) > len(w.blocks):
            self.size = self.size * self.width // projector.first.weight.shape[1]
            self.width = projector.second.weight.shape[0]
        self.step = w.mel_frames * mel.HOP // self.size  # samples in a frame
        self.sample_rate, self.rate = sample_rate, mel.RATE / self.step
        frame, longest = 1 / self.rate, self.size / self.rate
        self.overlap = round(number("overlap", overlap, 0, (self.size - 1) / self.rate) * self.rate)  # frames
        self.settings = {"overlap": self.overlap / self.rate}
        self.is_trailing = window is not None or hop is not None
        if self.is_trailing:
            if overlap:
                raise InputError("give either overlap, or window and hop")
            window = number("window, in seconds,", longest if window is None else window, frame, longest)
            hop = number("hop, in seconds,", max(window / 2, frame) if hop is None else hop, frame, window)
            self.settings = {"window": window, "hop": hop}
        self.peaks: dict[int, Array] = {}  # of the log-mel of each input that takes several batches
        self.tails: dict[int, Array] = {}  # each layer's sums for the frames that the next window covers too

    @contextmanager
    def open(self, index: int, x: AudioInput) -> Iterator[Stream]:
        with Recording(x, self.sample_rate) as recording:
            if not (frames := math.ceil(len(recording) / self.step)):  # only those that cover real audio
                raise InputError(f"{recording.name}: there are no samples to embed")
            cut, size = self.trailing if self.is_trailing else self.tiled, self.ops.encoder_batch_size

            def groups() -> Iterator[list[Window]]:
                windows = cut(index, recording, frames)
                return iter(lambda: list(islice(windows, size)), [])

            if not self.is_trailing and frames > size * (self.size - self.overlap) + self.overlap:
                for group in groups():  # the mel has one floor for the whole recording
                    with self.ops.active():
                        self.peaks[index] = self.peak(index, self.log_energies(group))
            yield Stream(recording.name, frames, self.rate, len(recording) / mel.RATE, groups())

    def tiled(self, index: int, recording: Recording, frames: int) -> Iterator[Window]:
        """With margins of real audio, so that each window's mel is a piece of the whole recording's."""
        hop = self.size - self.overlap
        for start in (starts := range(0, max(frames - self.overlap, 1), hop)):
            x = recording.read(start * self.step - MARGIN, (start + self.size) * self.step + MARGIN)
            if start == 0:  # mirrored, as at the ends of a padded clip
                x[:MARGIN] = x[2 * MARGIN : MARGIN : -1]
            if start == starts[-1]:
                x[-MARGIN:] = x[-MARGIN - 2 : -2 * MARGIN - 2 : -1]
            yield Window(index, start, frames if start == starts[-1] else start + hop, 0, x)

    def trailing(self, index: int, recording: Recording, frames: int) -> Iterator[Window]:
        """Each hop's frames end a clip of their own, which has silence where the recording has not begun.

        They are the frames that a bin of `hop` seconds takes, so a hop need not be a whole number of frames.
        """
        window, hop = self.settings["window"], self.settings["hop"]
        skip = math.ceil(round(window * self.rate, 6)) - math.ceil(round(hop * self.rate, 6))
        for n in count():
            start, stop = frames_before(np.array([n, n + 1]) * hop, self.rate).tolist()
            if start >= frames:
                return
            end = min(stop * self.step, round((n + 1) * hop * mel.RATE))
            clip = recording.read((start - skip) * self.step, end)
            clip = np.pad(np.pad(clip, (0, self.size * self.step - len(clip))), MARGIN, "reflect")
            yield Window(index, start, min(stop, frames), skip, clip)

    def fits(self, batch: list[Window]) -> bool:
        return len(batch) <= self.ops.encoder_batch_size

    def log_energies(self, batch: list[Window]) -> Array:  # -> [B,3000,M]
        samples = self.ops.asarray(np.stack([window.data for window in batch]))
        return mel.log_energies(self.ops, samples, self.w.mel_bins)

    def peak(self, index: int, log: Array) -> Array:
        peak = self.ops.xp.max(log)
        return self.ops.xp.maximum(peak, self.peaks[index]) if index in self.peaks else peak

    def states(self, batch: list[Window]) -> States:
        ops, w, log = self.ops, self.w, self.log_energies(batch)
        if self.is_trailing:  # the recording's peak would tell a window of later audio
            peaks = ops.xp.max(log, axis=(1, 2))
        else:
            each = {index: self.peak(index, log[rows, ...]) for index, rows in by_input(batch)}
            peaks = ops.xp.stack([each[window.input] for window in batch])
        for place, x in chosen(self.numbered(mel.normalise(ops, log, peaks[:, None, None])), self.layers):
            if self.learned and self.layers[place] < len(w.blocks):
                x = ops.norm(x, w.blocks[self.layers[place]].attention.norm)
            yield place, self.averaged(batch, place, x) if self.overlap else x[:, batch[0].skip :, :]

    def numbered(self, features: Array) -> Iterator[Array]:  # [B,3000,M] -> [B,1500,D] each
        """transformers' `hidden_states`, whose last has had the final norm; then the projector's rows."""
        for layer, x in enumerate(whisper.encoder_states(self.ops, self.w, features)):
            yield (x := self.ops.layer_norm(x, self.w.norm) if layer == len(self.w.blocks) else x)
        if self.projector is not None:
            yield voxtral.project(self.ops, self.projector, x)

    def averaged(self, batch: list[Window], place: int, x: Array) -> Array:
        """Each frame becomes the mean over its own window and the earlier ones that hold it."""
        ops, hop = self.ops.mutable, self.size - self.overlap
        x, frame = self.ops.to_mutable(self.ops.widen(x)).copy(), ops.xp.arange(self.size)
        earlier = ((self.size - 1 - frame) // hop).astype(ops.wide)[:, None]  # fewer at a recording's start
        for window, sums in zip(batch, x):
            if window.start:
                sums[: self.overlap] += self.tails[place]
            self.tails[place] = sums[hop:].copy()
            sums /= 1 + ops.xp.minimum(earlier, window.start // hop)
        return x
