"""What transcription gives back. Times are seconds from the start of the recording."""

import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from .errors import InputError
from .formats import FORMATS
from .formats.cues import Layout
from .formats.writers import WRITERS
from .output import atomic


@dataclass
class Word:
    word: str  # with its leading space
    start: float
    end: float
    probability: float


@dataclass
class Segment:
    """The fields are openai-whisper's JSON keys, and then `language` and `channel`."""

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


@dataclass
class Transcript:
    text: str
    segments: list[Segment] = field(default_factory=list)
    language: str | None = None
    duration: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        """What openai-whisper's `transcribe` returns."""
        return {"text": self.text, "segments": plain(self.segments), "language": self.language}

    def __getitem__(self, key: str) -> Any:
        """`result["text"]`, for code written for openai-whisper."""
        return plain(vars(self)[key])

    def render(self, format: str = "txt", **layout: Any) -> str:
        """As txt, srt, vtt, tsv or json. `layout` takes the fields of `Layout`, for srt and vtt."""
        if format not in FORMATS:
            raise InputError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
        if format == "json":
            return json.dumps(self.to_dict(), ensure_ascii=False) + "\n"
        return "".join(WRITERS[format](self.segments, Layout(**layout)))

    def save(self, path: str | os.PathLike[str], format: str | None = None, **layout: Any) -> None:
        """Write `render`'s text in UTF-8, whole or not at all. By default the suffix is the format."""
        text = self.render(format or Path(path).suffix[1:].lower(), **layout)
        with atomic(path) as partial:
            partial.write_bytes(text.encode(errors="replace"))


def plain(value: Any) -> Any:
    """In the types of JSON, which has no NaN or infinity."""
    if isinstance(value, Segment | Word):
        return {key: plain(item) for key, item in vars(value).items() if key != "words" or item is not None}
    if isinstance(value, list):
        return [plain(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Progress(NamedTuple):
    done: float
    duration: float


# The index of an input, with its progress, its segments in order, and last its transcript or its failure.
Event: TypeAlias = tuple[int, Progress | Segment | Transcript | Exception]
