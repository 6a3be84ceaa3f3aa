"""`transcribe`, `stream` and `transcribe_many`, over the one method that a model supplies."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from ..errors import InputError
from ..progress import with_progress
from ..transcript import Event, Segment, Transcript


class Transcriber:
    """`progress` shows a bar on standard error; by default, only for long work in a terminal."""

    has_word_timestamps = False
    has_temperature_fallback = False  # whether `temperature` may be a series to retry with

    def events(self, audios: Iterable[Any], **options: Any) -> Iterator[Event]:
        """Takes inputs lazily, batches across them, and turns one input's failure into an event."""
        raise NotImplementedError

    def transcribe(self, audio: Any, *, progress: bool | None = None, **options: Any) -> Transcript:
        """The transcript of a path, a binary file object or an array, of any length."""
        [result] = self.transcribe_many([audio], progress=progress, **options)
        if isinstance(result, Exception):
            raise result
        return result

    def stream(self, audio: Any, *, progress: bool | None = False, **options: Any) -> Iterator[Segment]:
        """The segments of `transcribe`, in order, each as soon as it is ready."""
        return segments_of(with_progress(self.events([audio], **options), 1, progress))

    def transcribe_many(
        self, audios: Iterable[Any], *, progress: bool | None = None, **options: Any
    ) -> list[Transcript | Exception]:
        """One result for each input, in order. A bad input gives its exception, and the rest go on."""
        single = isinstance(audios, str | bytes | os.PathLike | Mapping) or hasattr(audios, "read")
        # The rows of an array could be recordings or channels, so it must be given as a list.
        if single or is_samples(audios) or not isinstance(audios, Iterable):
            raise InputError("transcribe_many takes a list of inputs; for one, use transcribe")
        count = len(audios) if isinstance(audios, Sized) else None
        events = with_progress(self.events(audios, **options), count, progress)
        results = {index: event for index, event in events if isinstance(event, Transcript | Exception)}
        return [results[index] for index in range(len(results))]


def is_samples(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind in "fiu"


def segments_of(events: Iterator[Event]) -> Iterator[Segment]:
    for _, event in events:
        if isinstance(event, Exception):
            raise event
        if isinstance(event, Segment):
            yield event
