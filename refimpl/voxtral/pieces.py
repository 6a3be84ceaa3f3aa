"""Voxtral's transcription: recordings are cut at pauses, and each piece is one request and one segment."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from ..audio import Recording, read_ahead
from ..audio.pauses import cut_at_pauses
from ..engine import Job
from ..errors import InputError
from ..reference import mel
from ..transcript import Event, Progress, Segment, Transcript
from ..transcription.attempts import compression_ratio


class Piece(NamedTuple):
    input: int
    recording: Recording
    start: int
    stop: int

    def cut(self, longest: int) -> list["Piece"]:
        spans = cut_at_pauses(Recording(self.recording.read(self.start, self.stop)), longest)
        return [self._replace(start=self.start + a, stop=self.start + b) for a, b in spans]


@dataclass
class Pieces:
    """One call's work. Pieces of all its recordings share batches, and come out in order."""

    decode: Callable[[Sequence[Piece]], list[Job]]
    room: Callable[[int], int]  # how many pieces of so many samples make a batch
    text: Callable[[list[int]], str]
    longest: int  # samples
    language: str | None
    retry: bool  # hear a piece again in parts, if its text reaches the token limit
    segments: list[Segment] = field(default_factory=list)  # of the recording that is coming out

    def events(self, audios: Iterable[object], rate: int, on_gpu: bool) -> Iterator[Event]:
        waiting: list[Piece] = []
        batch = self.room(min(self.longest, mel.WINDOW_SAMPLES)) * on_gpu
        with closing(read_ahead(audios, rate, gpu_batch=batch)) as recordings:
            try:
                for index, recording in enumerate(recordings):
                    if isinstance(recording, Exception):
                        yield index, recording
                    elif not len(recording):
                        yield index, InputError(f"{recording.name}: the audio is empty")
                    else:
                        waiting += (
                            Piece(index, recording, *s) for s in cut_at_pauses(recording, self.longest)
                        )
                        yield index, Progress(0.0, len(recording) / mel.RATE)
                        yield from self.drain(waiting, full_batches=True)
                yield from self.drain(waiting)
            finally:
                for piece in waiting:
                    piece.recording.close()

    def drain(self, waiting: list[Piece], full_batches: bool = False) -> Iterator[Event]:
        while waiting:
            room = self.room(max(piece.stop - piece.start for piece in waiting))
            if full_batches and len(waiting) < room:
                return
            for piece, job in zip(waiting[:room], self.decode(waiting[:room])):
                if self.retry and not job.best.stopped and piece.stop - piece.start > mel.WINDOW_SAMPLES:
                    yield from self.drain(piece.cut(mel.WINDOW_SAMPLES))  # its end would be lost
                else:
                    yield from self.report(piece, job)
            del waiting[:room]

    def report(self, piece: Piece, job: Job) -> Iterator[Event]:
        made, recording = job.best, piece.recording
        start, end, duration = piece.start / mel.RATE, piece.stop / mel.RATE, len(recording) / mel.RATE
        if not made.stopped:
            warnings.warn(
                f"{recording.name}: the text from {start:.1f} to {end:.1f} s was cut "
                f"at the limit of {len(made.tokens)} tokens",
                stacklevel=2,
            )
        text = self.text(made.tokens).strip()
        joins = bool(text) and any(segment.text for segment in self.segments)
        segment = Segment(
            id=len(self.segments),
            seek=piece.start // mel.HOP,
            start=start,
            end=end,
            text=" " * joins + text,
            tokens=made.tokens,
            temperature=job.request.temperature,
            avg_logprob=made.score / (len(made.tokens) + made.stopped),
            compression_ratio=compression_ratio(text),
            no_speech_prob=None,
        )
        self.segments.append(segment)
        yield piece.input, segment
        yield piece.input, Progress(end, duration)
        if piece.stop == len(recording):
            recording.close()
            segments, self.segments = self.segments, []
            yield (
                piece.input,
                Transcript("".join(s.text for s in segments), segments, self.language, duration),
            )
