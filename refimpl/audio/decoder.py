"""Decodes any file that FFmpeg knows, through PyAV, to blocks of 16 kHz mono float32."""

from collections.abc import Iterable, Iterator
from typing import Any

import av
import numpy as np

from ..errors import InputError
from .joins import split
from .parts import opened
from .recording import Decoded
from .resampling import resampled
from .samples import SAMPLE_RATE, Mixer, Samples, to_float
from .timeline import Timeline
from .track import NoAudioError, frames_of, lacks_audio

BLOCK = 4  # seconds. Packets are so short that numpy's overhead on each would exceed their decoding.


def decode(audio: Any, name: str, max_duration: float, live: bool, raw: bool) -> Decoded:
    timeline = Timeline(name)
    try:
        with opened(audio, name) as whole:
            parts, failures = split(whole), []
            for part in parts:
                try:
                    yield from resampled(blocks(frames_of(part, timeline)))
                except NoAudioError as error:
                    failures.append(error)
                    if part.size > 1024:  # less is a stray tag
                        timeline.lose(0)
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}") from error
    if failures and not timeline.now:
        raise InputError(f"{name}: {failures[0]}") from failures[0]
    if timeline.losses:
        yield UserWarning(timeline.report())


def fault_in(path: str) -> InputError | None:
    """Why a file holds no audio, if its headers show that. Nothing is decoded."""
    try:
        with opened(path, path) as whole:
            if (cause := lacks_audio(whole)) and all(map(lacks_audio, split(whole))):
                return InputError(f"{path}: {cause}")
    except InputError as error:
        return error
    except OSError as error:
        return InputError(f"{path}: {error.strerror or error}")
    return None


def blocks(frames: Iterable[av.AudioFrame | float]) -> Iterator[tuple[int, Samples]]:
    """Mono blocks with their rate, which may change midway. A number stands for seconds of silence."""
    fifo, mix, rate = av.AudioFifo(), Mixer(), SAMPLE_RATE

    def drain() -> Iterator[tuple[int, Samples]]:
        if fifo.samples and (block := fifo.read()):
            x = to_float(block.to_ndarray())
            yield rate, mix(x if block.format.is_planar else x.reshape(block.samples, -1).T, rate)

    for frame in frames:
        if isinstance(frame, float):
            yield from drain()
            for left in range(round(frame * rate), 0, -BLOCK * rate):
                yield rate, np.zeros((1, min(left, BLOCK * rate)), np.float32)
            continue
        frame.pts = None  # or the fifo insists that frames abut
        try:
            fifo.write(frame)
        except ValueError:  # another rate, sample type or set of channels
            yield from drain()
            fifo = av.AudioFifo()
            fifo.write(frame)
        rate = frame.sample_rate
        if fifo.samples >= BLOCK * rate:
            yield from drain()
    yield from drain()
