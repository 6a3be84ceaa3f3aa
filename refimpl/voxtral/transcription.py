"""Voxtral's transcription. It gives no timestamps, so each chunk is one request and one segment."""

import warnings
from collections import deque
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

from ..checks import number
from ..engine import Batched, Job, Request, Work
from ..errors import InputError
from ..model import MAX_BATCH_SIZE
from ..reference.mel import HOP, RATE, WINDOW_FRAMES, WINDOW_SAMPLES
from ..transcript import Event, Segment, Transcript
from ..transcription.chunks import Chunk
from ..transcription.longform import LongForm, Transcription
from ..transcription.options import checked
from ..transcription.transcriber import compression_ratio
from .clips import Clip, rows_for
from .prompts import transcription_prompt

if TYPE_CHECKING:
    from .model import Voxtral

PIECE = 600  # seconds; on a CPU, this keeps Mini's weights and cache within 16 GB
USUAL_TOKENS, MOST_TOKENS = 160, 448  # of text for each 30 s: what a chunk leaves room for, and its limit
OPTIONS = "language, vad, piece_seconds, max_new_tokens, temperature, seed, batch_size, sample_rate"


class VoxtralTranscription(Transcription):
    """It keeps nothing about a recording, so one serves all the inputs of a call."""

    strip = True

    def __init__(self, model: "Voxtral", given: dict[str, Any]) -> None:
        if given.pop("task", None) not in (None, "transcribe"):
            raise InputError("Voxtral's task is always transcribe; to translate, ask for it in chat")
        own = {name: given.pop(name, None) for name in OPTIONS.split(", ")}
        if unknown := [name for name, value in given.items() if value is not None and value is not False]:
            raise InputError(f"{unknown[0]} is not an option of Voxtral, which takes {OPTIONS}")
        self.model, self.options = model, checked(own)
        self.language, self.max_new_tokens = self.options.get("language"), self.options.get("max_new_tokens")
        self.temperature = number("temperature", own["temperature"] or 0)  # one value: there is no fallback
        self.spare = model.context - len(transcription_prompt(model.tokenizer, 0, self.language))
        if not (fits := 30 * (self.spare // (model.multimodal.chunk_rows + USUAL_TOKENS))):
            raise InputError(f"the model's context of {model.context} cannot hold 30 s of audio and its text")
        seconds = self.options.get("piece_seconds", min(PIECE, fits))
        self.longest = round(100 * number("piece_seconds", seconds, 1, fits))
        self.rules = model.rules(None, None, [model.tokenizer.control("</s>")])

    def events(self, audios: Iterable[object]) -> Generator[Event, None, None]:
        model, options = self.model, self.options
        size = options.get("batch_size") or model.max_batch_size(MAX_BATCH_SIZE, self.length(WINDOW_SAMPLES))
        detector = model.detector if options.get("vad", True) else None
        rate = options.get("sample_rate", RATE)
        return LongForm(model.scheduler, lambda _: self, detector, size, rate, streaming=True).events(audios)

    def limit(self, samples: int) -> int:
        room = self.spare - rows_for(self.model.multimodal, samples)
        return min(self.max_new_tokens or MOST_TOKENS * -(-samples // WINDOW_SAMPLES), room)

    def length(self, samples: int) -> int:
        """Of the prompt and the longest text, in tokens."""
        prompt = self.model.context - self.spare + rows_for(self.model.multimodal, samples)
        return prompt + self.limit(samples)

    def share(self, chunk: Chunk) -> float:
        """Unless the caller chose the batch size, a long chunk takes the memory of several short ones."""
        ratio = self.length(len(chunk) * HOP) / self.length(WINDOW_SAMPLES)
        return 1 if "batch_size" in self.options else max(ratio, 1)

    def transcribe(self, chunk: Chunk, segments: deque[Segment]) -> Work[None]:
        model, samples, seek = self.model, chunk.samples(), int(chunk.frames[0])
        clip = Clip(samples, rows_for(model.multimodal, len(samples)))
        audio = yield Batched(model.encode_clips, [clip], model.ops.encoder_batch_size)
        prompt = transcription_prompt(model.tokenizer, clip.rows, self.language)
        seed = self.options.get("seed", 0) + seek * HOP
        job: Job = yield Request(prompt, self.limit(len(samples)), audio, self.temperature, seed, self.rules)
        best, (start, end) = job.best, chunk.times(0, len(chunk))
        if not best.stopped and not self.max_new_tokens and len(chunk) > WINDOW_FRAMES:  # or its end is lost
            parts, rest = chunk.cut(WINDOW_FRAMES, ended=True)
            for part in filter(len, [*parts, rest.trimmed()]):
                yield from self.transcribe(part, segments)
            return
        if not best.stopped:
            cut = f"from {start:.1f} to {end:.1f} s was cut at the limit of {len(best.tokens)} tokens"
            warnings.warn(f"{chunk.recording.name}: the text {cut}", stacklevel=2)
        text = model.tokenizer.decode(best.tokens).strip()
        scores = best.score / (len(best.tokens) + best.stopped), compression_ratio(text), None
        segment = Segment(0, seek, start, end, text and " " + text, best.tokens, self.temperature, *scores)
        segment.language = self.language
        segments.append(segment)

    def finish(self, transcript: Transcript) -> None:
        if not transcript.duration:
            raise InputError("the audio is empty")
        transcript.language = self.language
