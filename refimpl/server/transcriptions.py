"""/v1/audio/transcriptions and /v1/audio/translations."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace
from typing import Any, Literal

from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile

from ..audio import SAMPLE_RATE, Recording
from ..transcript import Segment, Transcript
from ..transcription.languages import ROWS
from .call import ApiError, Body, Call

LANGUAGE_NAMES = {row[0]: row[1] for row in ROWS}
PUNCTUATION = ' "“„¿¡«([{', ' ".。,，!！?？:：;”»)]}、…'  # that OpenAI's words do not start or end with


class TranscriptionRequest(BaseModel, extra="forbid", arbitrary_types_allowed=True):
    file: UploadFile
    model: str
    language: str | None = None
    languages: list[str] = Field([], alias="languages[]", max_length=1)
    prompt: str | None = None
    keywords: list[str] = Field([], alias="keywords[]")
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=1)
    granularities: list[Literal["segment", "word"]] = Field(["segment"], alias="timestamp_granularities[]")
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"  # audio is always cut at the pauses that a VAD finds
    chunking_type: Literal["server_vad"] = Field("server_vad", alias="chunking_strategy[type]")


def model_options(model: Any, given: TranscriptionRequest, task: str) -> dict[str, Any]:
    """Only those that were asked for, since a checkpoint may have its own defaults."""
    if "word" in given.granularities and given.response_format != "verbose_json":
        raise ApiError(400, "word times need the format verbose_json", "timestamp_granularities[]")
    if given.stream and given.response_format not in ("json", "text"):
        raise ApiError(400, "only the formats json and text can be streamed", "stream")
    if given.language and given.languages:
        raise ApiError(400, "give language or languages[], not both", "languages[]")
    typeset = given.response_format in ("srt", "vtt") and model.has_word_timestamps
    options = {
        "task": task,
        "language": given.languages[0] if given.languages else given.language,
        "initial_prompt": given.prompt,
        "hotwords": given.keywords,
        "temperature": given.temperature,  # 0 leaves the fallback to higher ones on, as at OpenAI
        "word_timestamps": typeset or "word" in given.granularities,
    }
    return {name: value for name, value in options.items() if value}


def transcribe(call: Call, model: Any, given: TranscriptionRequest, task: str, seconds: float) -> Body:
    options, text = model_options(model, given, task), ""
    methods = {name: getattr(given.file.file, name) for name in ("read", "seek", "tell", "seekable")}
    upload = SimpleNamespace(name=call.name, **methods)  # the client's name for the file is never used
    reader = ThreadPoolExecutor(1)  # which is waited for, so that the upload is not closed under it
    with reader, Recording(upload, background=reader, max_duration=seconds) as recording:
        if recording.wait(SAMPLE_RATE // 10) < SAMPLE_RATE // 10:
            raise ApiError(400, "the audio is shorter than 0.1 seconds", "file", "audio_too_short")
        with closing(model.events([recording], **options)) as events:
            for _, event in events:
                call.emit()
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, Transcript) and not given.stream:
                    return render(event, given, task, call.warnings)
                if isinstance(event, Segment) and given.stream and event.text.strip():
                    text += (delta := event.text if text else event.text.lstrip())
                    call.emit({"type": "transcript.text.delta", "delta": delta})
    call.emit({"type": "transcript.text.done", "text": text, "warnings": call.warnings})
    return "[DONE]"


def render(result: Transcript, given: TranscriptionRequest, task: str, warnings: list[str]) -> Body:
    if (kind := given.response_format) in ("text", "srt", "vtt"):
        return result.text.strip() + "\n" if kind == "text" else result.render(kind)
    usage = {"type": "duration", "seconds": math.ceil(result.duration)}
    body: dict[str, Any] = {"text": result.text.strip(), "usage": usage, "warnings": warnings}
    if kind == "verbose_json":
        language = "english" if task == "translate" else LANGUAGE_NAMES.get(result.language or "", "unknown")
        segments, words = result.to_dict()["segments"], []
        for segment in segments:
            segment["no_speech_prob"] = segment["no_speech_prob"] or 0.0  # clients need a number
            for word in segment.pop("words", ()):
                if bare := word["word"].lstrip(PUNCTUATION[0]).rstrip(PUNCTUATION[1]):
                    words.append(word | {"word": bare})
        body |= {"task": task, "language": language, "duration": result.duration}
        body |= {f"{unit}s": words if unit == "word" else segments for unit in given.granularities}
    return body
