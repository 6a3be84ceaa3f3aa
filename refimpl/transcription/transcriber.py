"""`transcribe`, `stream` and `transcribe_many`, over the one method that a model supplies."""

import os
import zlib
from collections.abc import Generator, Iterable, Mapping, Sized
from contextlib import closing
from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np

from .. import vad
from ..audio import AudioInput
from ..engine import Batched
from ..errors import InputError
from ..formats.writers import clock, spoken
from ..model import Model
from ..output import printable
from ..progress import with_progress
from ..reference.arrays import Array
from ..transcript import Event, Segment, Transcript
from .activity import speech_probabilities
from .options import TranscribeOptions


class Transcriber(Model):
    has_word_timestamps = False
    has_temperature_fallback = False  # whether `temperature` may be a series to retry with

    def events(self, audios: Iterable[Any], **options: Any) -> Generator[Event, None, None]:
        """Takes inputs lazily, batches across them, and turns one input's failure into an event."""
        raise NotImplementedError

    @cached_property
    def detector(self) -> Batched | None:
        """The VAD, as a `Batched` whose `item` the caller fills in. None if its weights cannot be had."""
        if (detector := vad.load_detector(self.ops, self.cache_dir)) is None:
            return None
        return Batched(partial(speech_probabilities, detector), None, 32 if self.ops.on_gpu else 1)

    def transcribe(self, audio: AudioInput, **options: Unpack[TranscribeOptions]) -> Transcript:
        """The transcript of a path, a binary file object or an array, of any length."""
        [result] = self.transcribe_many([audio], **options)
        if isinstance(result, Exception):
            raise result
        return result

    def stream(
        self, audio: AudioInput | Iterable[Array], **options: Unpack[TranscribeOptions]
    ) -> Generator[Segment, None, None]:
        """The segments of `transcribe` in order, each once it is final. An iterable of arrays is live."""
        if isinstance(audio, list | tuple) and len(audio) and all(np.ndim(item) for item in audio[:1]):
            audio = iter(audio)
        return segments_of(self.shown_events([audio], {"progress": False, **options}))

    def transcribe_many(
        self, audios: Iterable[AudioInput], **options: Unpack[TranscribeOptions]
    ) -> list[Transcript | Exception]:
        """One result for each input, in order. A bad input gives its exception, and the rest go on."""
        single = isinstance(audios, str | bytes | os.PathLike | Mapping) or hasattr(audios, "read")
        # The rows of an array could be recordings or channels, so it must be given as a list.
        samples = isinstance(audios, np.ndarray) and audios.dtype.kind in "fiu"
        if single or samples or not isinstance(audios, Iterable):
            raise InputError("transcribe_many takes a list of inputs; for one, use transcribe")
        with closing(self.shown_events(audios, {**options})) as events:
            results = {index: event for index, event in events if isinstance(event, Transcript | Exception)}
        return [results[index] for index in range(len(results))]

    def shown_events(self, audios: Iterable[Any], options: dict[str, Any]) -> Generator[Event, None, None]:
        verbose = options.pop("verbose", None)
        bar = options.pop("progress", None if verbose is None else not verbose)
        count = len(audios) if isinstance(audios, Sized) else None
        events = self.events(audios, **options)  # bad options are refused now, and not at the first event

        def shown() -> Generator[Event, None, None]:
            with closing(events):
                for index, event in with_progress(events, count, bar):
                    for start, end, text in spoken([event] if verbose and isinstance(event, Segment) else []):
                        print(f"[{clock(start)} --> {clock(end)}] {printable(text)}")
                    yield index, event

        return shown()


def segments_of(events: Generator[Event, None, None]) -> Generator[Segment, None, None]:
    with closing(events):
        for _, event in events:
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Segment):
                yield event


def compression_ratio(text: str) -> float:
    data = text.strip().encode()
    return len(data) / len(zlib.compress(data))
