"""Decodes any file that FFmpeg knows, through PyAV, to blocks of 16 kHz float32."""

import re
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

import av
import numpy as np

from ..errors import InputError
from .container import HEADER, NoAudioError, after_tags, find_header, open_container
from .resampling import resampled
from .samples import MAX_DURATION, SAMPLE_RATE, Block, Decoded, Mixer, to_float
from .source import Part, opened
from .timeline import Timeline
from .track import MOST_TAGS, Track

BLOCK = 4  # seconds. Packets are so short that numpy's overhead on each would exceed their decoding.
LIVE_BLOCK = 0.1
FLAC = re.compile(rb"fLaC[\0\x80]\0\0\x22")
GROUP = 4  # blocks passed on at once: each group costs a turn at the GIL, and one fits in a worker's pipe


def decode(audio: Any, name: str, max_duration: float, live: bool, raw: bool) -> Decoded:
    timeline, failure = Timeline(), None
    with opened(audio, name, live) as part:
        for number in count(1):  # of the files that were joined
            part = part if raw else after_tags(part)
            try:
                track = open_track(part, timeline, raw)
                with track.container as container:
                    if (tracks := len(container.streams.audio)) > 1:
                        which = container.streams.audio.index(track.stream) + 1
                        yield f"{name}: of its {tracks} audio tracks, number {which} is read"
                    if container.duration and part.size:
                        yield timeline.now + container.duration / av.time_base
                    frames = track.frames(name, max_duration)
                    samples = resampled(blocks(frames, LIVE_BLOCK if live else BLOCK))
                    yield from samples if live else grouped(samples)
                end = track.next_file or part.size
            except NoAudioError as error:
                failure, end = failure or error, find_header(part, 1, part.size) or part.size
                if end > MOST_TAGS or HEADER.match(part.peek(0, 32)) or (end > 1024 and not timeline.now):
                    timeline.lose(0)
            if raw or end >= part.size:
                break
            if number > 100 + 10 * timeline.now:  # headers with next to nothing between them
                timeline.lose(0)
                break
            part = part.cut(end)
    if failure and not timeline.now:
        raise InputError(f"{name}: {failure}") from failure
    if timeline.losses:
        yield f"{name}: {timeline.report()}"


def open_track(part: Part, timeline: Timeline, raw: bool) -> Track:
    if raw:
        return Track(part, open_container(part, "s16le", sample_rate=str(SAMPLE_RATE)), timeline)
    track = Track(part, open_container(part), timeline)
    # FFmpeg runs on from these into the next file without a sign, so that is looked for beforehand.
    kind, stated, duration = track.kind, track.stated, (track.container.duration or 0) / av.time_base
    runs_on = (
        kind in ("flac", "au") or (kind == "wav" and not stated) or (kind == "mp3" and 0 < stated != duration)
    )
    if runs_on and (end := find_header(part, 1, part.size, FLAC if kind == "flac" else HEADER)):
        track.container.close()
        return open_track(part.cut(0, end), timeline, raw)
    return track


def fault_in(path: str) -> InputError | None:
    """Why a file gives no audio, if its start shows that."""
    try:
        next(decode(path, path, MAX_DURATION, False, False), None)
    except InputError as error:
        return error
    return None


def grouped(blocks: Iterator[Block]) -> Iterator[Block]:
    while group := list(islice(blocks, GROUP)):
        rows = max(map(len, group))
        yield np.hstack([x if len(x) == rows else np.pad(x, [(0, 1), (0, 0)]) for x in group])


def blocks(frames: Iterable[av.AudioFrame | float], seconds: float) -> Iterator[tuple[int, Block]]:
    """Mixed blocks with their rate, which may change midway. A number stands for seconds of silence."""
    fifo, mix, rate = av.AudioFifo(), Mixer(), SAMPLE_RATE

    def drain() -> Iterator[tuple[int, Block]]:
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
        if fifo.samples >= seconds * rate:
            yield from drain()
    yield from drain()
