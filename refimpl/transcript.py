"""What transcription gives back. Times are seconds from the start of the recording."""

import json
import math
import os
import warnings
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from .errors import InputError
from .formats import FORMATS
from .formats.cues import Layout
from .formats.words import checksum, joined_words
from .formats.writers import WRITERS
from .output import atomic, printable


class Record(dict[str, Any]):
    """A dataclass whose fields are a dictionary's items, so that it is openai-whisper's result as well."""

    if not TYPE_CHECKING:  # mypy would take any misspelt attribute for valid

        def __getattribute__(self, name: str) -> Any:
            is_item = name in type(self).__dataclass_fields__ and name in self
            return self[name] if is_item else super().__getattribute__(name)

        def __setattr__(self, name: str, value: Any) -> None:
            if name not in self.__dataclass_fields__:
                super().__setattr__(name, value)
            elif value is None and name in ("words", "checksum"):  # openai-whisper asks `"words" in segment`
                self.pop(name, None)
            else:
                self[name] = value.item() if hasattr(value, "item") else value  # json refuses numpy's numbers


@dataclass(eq=False)
class Word(Record):
    word: str  # with its leading space
    start: float
    end: float
    probability: float


@dataclass(eq=False)
class Segment(Record):
    """The fields up to `words` are openai-whisper's."""

    id: int
    seek: int  # the first mel frame of the window that it came from
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float | None  # Voxtral has none
    words: list[Word] | None = None
    language: str | None = None
    channel: int | None = None  # 0 or 1, only if the channels were transcribed apart
    checksum: int | None = None  # of the text as transcribed: it tells whether text or words were corrected


@dataclass(eq=False)
class Transcript(Record):
    text: str
    segments: list[Segment] = field(default_factory=list)
    language: str | None = None
    duration: float = 0.0
    sequential = False  # not a field. If it is set, subtitles are by default laid out as openai-whisper's.

    def __post_init__(self) -> None:
        for segment in self.segments:
            if segment.get("words") and checksum(segment["text"]) == checksum(joined_words(segment)):
                segment["checksum"] = checksum(segment["text"])

    def to_dict(self) -> dict[str, Any]:
        """A copy, in the types of JSON."""
        return plain(self)

    def render(self, format: str = "txt", **layout: Any) -> str:
        """As txt, srt, vtt, tsv or json. `layout` takes the options of `Layout`, for srt and vtt."""
        if format not in FORMATS:
            raise InputError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
        if format == "json":
            return printable(json.dumps(self.to_dict(), ensure_ascii=False)) + "\n"
        if layout.get("highlight_words") and any(s["text"] and "words" not in s for s in self.segments):
            raise InputError("highlight_words needs a transcript made with word_timestamps")
        own: dict[str, Any] = {"cue_per_segment": self.sequential, "duration": self.duration}
        return "".join(WRITERS[format](self.segments, Layout(**own | layout)))

    def save(self, path: str | os.PathLike[str], format: str | None = None, **layout: Any) -> None:
        """Write `render`'s text in UTF-8, whole or not at all. By default the suffix is the format."""
        text = self.render(format or Path(path).suffix[1:].lower(), **layout)
        with atomic(path) as partial:
            partial.write_bytes(text.encode())


def plain(value: Any) -> Any:
    """In the types of JSON, which has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def load_transcript(path: str | os.PathLike[str]) -> Transcript:
    """Read the JSON that refimpl or openai-whisper wrote, to correct it or to lay it out again."""

    def timed(kind: Any, items: Any, text: str) -> Any:
        if not (isinstance(items[text], str) and all(0 <= items[key] < 1e9 for key in ("start", "end"))):
            raise ValueError(f"each {kind.__name__.lower()} needs its text, and a start and end in seconds")
        record = kind(*(None for _ in fields(kind)))
        record.update(items)  # keys that the user added are kept too
        return record

    try:
        stored = json.loads(Path(path).read_bytes())
        segments = [timed(Segment, items, "text") for items in stored["segments"]]
        for segment in segments:
            segment.words = segment.words and [timed(Word, items, "word") for items in segment.words]
            if segment.channel not in (None, 0, 1):
                raise ValueError("a channel must be 0 or 1")
        result = Transcript("".join(segment.text for segment in segments), segments)
        result.update({key: value for key, value in stored.items() if key != "segments"})
        result.duration = float(result.duration or max((segment.end for segment in segments), default=0))
        unsure = [s.start for s in segments if s.words and s.checksum is None and s.text in result.text]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: not a transcript in JSON: {cause}") from error
    if unsure:
        warnings.warn(
            f"{path}: at {unsure[0]:.1f} s the words differ from the text, which is used", stacklevel=2
        )
    return result


class Progress(NamedTuple):
    done: float
    duration: float


# The index of an input, with its progress, its segments in order, and last its transcript or its failure.
Event: TypeAlias = tuple[int, Progress | Segment | Transcript | Exception]
