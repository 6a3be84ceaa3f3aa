"""Long-form transcription for any model: scan the audio as it arrives, cut chunks, give segments in order.

Chunks of all inputs share batches. For files, what shares a batch depends on the inputs and the batch size
alone, so a call that is made alone repeats exactly. Only a live input is cut by when its audio comes.
"""

import math
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

import numpy as np

from ..audio import Recording, read_ahead
from ..engine import Batched, Client, Scheduler, Task, Work
from ..errors import BackendError
from ..reference.mel import HOP, RATE, WINDOW_FRAMES
from ..transcript import Event, Progress, Segment, Transcript
from .activity import CHANNELS, WINDOW, scan
from .chunks import SPEECH, Chunk, runs

BLOCK = 12 * WINDOW  # frames that one task scans
SCAN_WINDOWS = 16  # of 30 s, scanned at once; a GPU encodes them while the next ones are read and cut
LIVE_STEP = 20  # frames between two scans of a live input
FRAGMENT = 400  # frames; less speech than this is heard badly by itself
# The frames of pause that end a chunk before it is full: after more speech than a fragment, and after less.
FILE_PAUSE, LIVE_PAUSE, STALLED_PAUSE = (6000, 6000), (45, 80), (45, 45)
GPU_INPUTS = 8  # files that are read by turns, since one is decoded more slowly than a GPU transcribes


class Transcription:
    """A model's part in the transcription of one recording."""

    longest: int | None = WINDOW_FRAMES  # frames in a chunk; with None the model takes the whole recording
    serial = False  # whether a chunk must wait for the one before it
    strip = False  # whether the first segment loses its leading space

    def transcribe(self, chunk: Chunk, segments: deque[Segment]) -> Work[None]:
        """Append the chunk's segments in order, each once it is final."""
        raise NotImplementedError

    def share(self, chunk: Chunk) -> float:
        """How many places of the batch a chunk takes."""
        return 1

    def finish(self, transcript: Transcript) -> None:
        """Fill in what only the model knows, such as the language."""


@dataclass(eq=False)
class Pending:
    chunk: Chunk
    task: Task[None] | None = None
    segments: deque[Segment] = field(default_factory=deque)


class Track:
    """The mix, or one channel: its frames that are not yet in a chunk, and its unfinished chunks."""

    def __init__(self, recording: Recording, channel: int | None) -> None:
        self.rest = Chunk(recording, channel, np.zeros(0, int), np.zeros(0), np.zeros(0))
        self.pending: deque[Pending] = deque()
        self.has_speech = False

    def add(self, block: Chunk, longest: int, pause: tuple[int, int], ended: bool) -> None:
        """Speech waits to fill a chunk, but not past the end of the input or a long enough pause."""
        if not (self.has_speech or self.rest.channel is None or (block.speech > SPEECH).any()):
            return
        chunks, rest = (self.rest + block).without_long_pauses().cut(longest, ended)
        at = len(rest)
        if not ended:
            start, at = 0, 0
            for a, b in runs(rest.quiet) if len(rest) else []:
                if np.ptp(rest.frames[a:b]) >= pause[a - at <= FRAGMENT]:
                    start, at = a, b
            rest.speech[start:at], at = 0, (start + at) // 2
        self.pending += [Pending(chunk) for chunk in [*chunks, rest[:at].trimmed()] if len(chunk)]
        self.rest = rest[at:]
        self.has_speech |= bool(self.pending) or bool(len(self.rest.trimmed()))

    def next_time(self) -> float:
        """No segment that is still to come from the scanned audio starts earlier."""
        while self.pending and (task := self.pending[0].task) and task.done and not self.pending[0].segments:
            task.result()
            self.pending.popleft()
        if self.pending and self.pending[0].segments:
            return self.pending[0].segments[0].start
        chunk = self.pending[0].chunk if self.pending else self.rest.trimmed()
        return int(chunk.frames[0]) / 100 if len(chunk) else math.inf


class Input:
    """One recording's way from samples to a transcript."""

    def __init__(self, call: "LongForm", recording: Recording) -> None:
        self.call, self.recording, self.model = call, recording, call.begin(recording)
        self.tracks = [Track(recording, channel) for channel in CHANNELS]
        self.scans: deque[tuple[Task[list[Chunk]], tuple[int, int], bool]] = deque()  # with pause and ended
        self.scanned, self.ended, self.error = 0, False, list[Exception]()
        self.segments: list[tuple[Segment, int | None]] = []
        self.done = 0.0  # seconds
        self.is_full = False  # whether a chunk is waiting for room in the batch

    @property
    def wants_scan(self) -> bool:
        """Not while it has chunks to start. A live input waits for its text too, which so comes sooner."""
        tasks = [item.task for track in self.tracks for item in track.pending]
        busy = any(task is None or (self.recording.live and not task.done) for task in tasks)
        return not (self.ended or self.error or busy)

    @property
    def has_news(self) -> bool:
        """Whether anything may have happened to it. Most of a batch of short files only wait."""
        pending = (item for track in self.tracks for item in track.pending)
        return bool(self.error or self.scans) or any(p.segments or not p.task or p.task.done for p in pending)

    def scan(self, client: Client) -> int:
        """Submit the next block, and return its length. A file is waited for, and a live input is not."""
        recording, start = self.recording, self.scanned
        if self.model.longest is None:
            self.scanned, self.ended = len(recording) // HOP, True
            self.tracks[0].pending.append(Pending(Chunk(recording, None, *np.zeros((3, 1), int))))
            return WINDOW_FRAMES
        if not recording.live:
            recording.wait((start + BLOCK + 1) * HOP)
        ended, available = recording.ended, recording.available
        frames = (available + (HOP - 1) * ended) // HOP
        self.scanned = stop = min(start + BLOCK, frames)
        self.ended = ended and stop == frames
        if stop > start or self.ended:
            wanted = any(a < stop and start < b for a, b in self.call.clips)
            work = scan(self.call.detector if wanted else None, recording, start, stop)
            pause = LIVE_PAUSE if recording.live and stop == frames else FILE_PAUSE
            self.scans.append((client.submit(work, urgent=self.call.scheduler.ops.on_gpu), pause, self.ended))
        else:  # a live input has stalled, and finished speech must not wait for it
            for track in self.tracks:
                track.add(track.rest[:0], self.model.longest, STALLED_PAUSE, False)
        return stop - start

    def start_chunks(self, client: Client) -> None:
        while self.scans and self.scans[0][0].done:
            task, pause, ended = self.scans.popleft()
            for track, block in zip(self.tracks, task.result()):
                inside = np.searchsorted(np.ravel(self.call.clips), block.frames, "right") % 2 == 1
                track.add(block[inside], self.model.longest or 0, pause, ended)
        unstarted, self.is_full = [], False
        for track in self.tracks:
            running = [item for item in track.pending if not (item.task and item.task.done)]
            unstarted += [item for item in running[: 1 if self.model.serial else None] if item.task is None]
        shares = self.call.shares
        for item in sorted(unstarted, key=lambda item: item.chunk.frames[0]):
            if shares and sum(shares.values()) + self.model.share(item.chunk) > self.call.batch_size:
                self.is_full = True
                return
            item.task = client.submit(self.model.transcribe(item.chunk, item.segments))
            shares[item.task] = self.model.share(item.chunk)

    def news(self) -> Iterator[Segment | Progress | Transcript]:
        """The tracks' segments, merged by time. A channel is named only once both have had speech."""
        if self.error:
            raise self.error[0]
        recording, apart = self.recording, all(track.has_speech for track in self.tracks[1:])
        while (track := min(self.tracks, key=Track.next_time)).pending and track.pending[0].segments:
            segment = track.pending[0].segments.popleft()
            segment.id, segment.channel = len(self.segments), track.rest.channel if apart else None
            segment.text = segment.text.lstrip() if self.model.strip and not self.segments else segment.text
            self.segments.append((segment, track.rest.channel))
            self.done = max(self.done, segment.start)
            yield segment
        duration = recording.available / RATE
        if not self.scans:
            settled = min(track.next_time(), self.scanned / 100)
            recording.release(round(100 * settled - WINDOW) * HOP)
            self.done = max(self.done, settled)
        if self.ended and not self.scans and not any(track.pending for track in self.tracks):
            recording.wait()  # a live input's error comes after the text before it
            for segment, channel in self.segments:
                segment.channel = channel if apart else None
            segments = [segment for segment, _ in self.segments]
            transcript = Transcript("".join(segment.text for segment in segments), segments, None, duration)
            self.model.finish(transcript)
            yield Progress(duration, duration)
            yield transcript

    def progress(self) -> Progress:
        stated = 0 if self.recording.ended else self.recording.stated_duration or 0
        duration = max(self.recording.available / RATE, stated)
        return Progress(min(self.done, duration), duration)


@dataclass
class LongForm:
    """One call's settings."""

    scheduler: Scheduler
    begin: Callable[[Recording], Transcription]
    detector: Batched | None  # the VAD
    batch_size: int
    sample_rate: int
    clips: Sequence[tuple[int, int]] = ((0, sys.maxsize),)  # the ranges of frames to transcribe
    streaming: bool = False  # whether to give a Progress after every token, since a chunk takes long
    shares: dict[Task[None], float] = field(default_factory=dict)  # of the batch, for each running chunk

    def events(self, audios: Iterable[object]) -> Generator[Event, None, None]:
        on_gpu, inputs = self.scheduler.ops.on_gpu, dict[int, Input]()
        recordings = read_ahead(audios, self.sample_rate, gpu_batch=self.batch_size * on_gpu)
        numbered = enumerate(recordings)
        try:
            with closing(recordings), self.scheduler.client(self.batch_size, self.streaming) as client:
                while True:
                    if not any(item.scans or item.is_full for item in inputs.values()) and client.wants_work:
                        yield from self.scan(client, inputs, numbered)
                        if not inputs:
                            return
                    client.step()
                    self.shares = {task: n for task, n in self.shares.items() if not task.done}
                    for index, item in [pair for pair in inputs.items() if pair[1].has_news]:
                        yield from self.advance(client, inputs, index, item)
                    # Every step gives an event, so that a caller can always abandon the call soon.
                    yield from [(index, item.progress()) for index, item in inputs.items()][:1]
        finally:
            for item in inputs.values():
                item.recording.close()

    def scan(
        self, client: Client, inputs: dict[int, Input], numbered: Iterator[tuple[int, Recording | Exception]]
    ) -> Iterator[Event]:
        """Scan some more audio, and open more inputs if that takes them."""
        ready = deque(item for item in inputs.values() if item.wants_scan)
        budget = min(self.batch_size, SCAN_WINDOWS)
        most = GPU_INPUTS if self.scheduler.ops.on_gpu else 1
        while budget > 0:
            if len(ready) < most and (new := next(numbered, None)):
                index, recording = new
                if isinstance(recording, Exception):
                    yield index, recording
                    continue
                ready.append(inputs.setdefault(index, Input(self, recording)))
                yield index, inputs[index].progress()
            if not ready:
                return
            item = ready.popleft()
            if item.recording.live and not (client.queued or client.started):
                with suppress(Exception):  # it is raised again at the end
                    item.recording.wait((item.scanned + LIVE_STEP) * HOP, LIVE_STEP / 100)
            try:
                budget -= max(math.ceil(item.scan(client) / WINDOW_FRAMES), 1)
            except Exception as error:
                item.error.append(error)
            if item.wants_scan and not item.recording.live:
                ready.append(item)

    def advance(self, client: Client, inputs: dict[int, Input], index: int, item: Input) -> Iterator[Event]:
        events: list[Segment | Progress | Transcript | Exception] = []
        try:
            item.start_chunks(client)
            events += item.news()
        except BackendError:
            raise
        except Exception as error:
            events.append(error)
        if events and isinstance(events[-1], Transcript | Exception):
            inputs.pop(index).recording.close()
        return ((index, event) for event in events)
