"""One window's tokens: the prompt, the logit rules, and the tests that decide on temperature fallback."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..engine import Batched, Job, Request, Work
from ..reference.arrays import Array
from ..reference.mel import FRAME, HOP
from ..reference.sampling import Rules, Timestamps
from ..transcript import Segment
from ..transcription.chunks import Chunk
from ..transcription.features import Window
from ..transcription.languages import CODES
from ..transcription.transcriber import compression_ratio
from .options import Options
from .passes import Passes
from .tokenizer import Tokenizer

QUIET = 0.1  # a chunk whose loudest sample is below this is raised to it
SHORT = 200  # frames; a word or two are heard better with openai-whisper's padding


@dataclass(frozen=True)
class DecodingResult:
    tokens: list[int]
    stopped: bool  # by itself, and not at the limit of tokens
    language: str
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    def repetitive(self, options: Options) -> bool:
        limit = options.compression_ratio_threshold
        return limit is not None and self.compression_ratio > limit

    def unsure(self, options: Options) -> bool:
        return options.logprob_threshold is not None and self.avg_logprob < options.logprob_threshold

    def silent(self, options: Options) -> bool:
        """Confident text outweighs the probability of no speech."""
        if options.no_speech_threshold is None or self.no_speech_prob <= options.no_speech_threshold:
            return False
        return options.logprob_threshold is None or self.avg_logprob <= options.logprob_threshold

    def needs_fallback(self, options: Options) -> bool:
        return not self.silent(options) if self.unsure(options) else self.repetitive(options)

    def segment(self, seek: int, start: float, end: float, text: str, tokens: list[int]) -> Segment:
        scores = self.temperature, self.avg_logprob, self.compression_ratio, self.no_speech_prob
        return Segment(0, seek, start, end, text, tokens, *scores, language=self.language)


class Decoding:
    """What the windows of one call share."""

    def __init__(self, passes: Passes, tokenizer: Tokenizer, options: Options, multilingual: bool) -> None:
        self.passes, self.tokenizer, self.options = passes, tokenizer, options
        self.multilingual, self.language = multilingual, options.language if multilingual else "en"
        self.controls = ids = tokenizer.controls
        self.timestamps = options.sequential and not options.without_timestamps
        self.context = passes.weights.decoder.positions.weight.shape[0]
        self.room = self.context // 2 - 1  # for everything that comes before `sot`
        self.hotwords = self.fitted("hotwords", self.room // 2 if options.initial_prompt else self.room)
        self.prompt = self.fitted("initial_prompt", self.room - len(self.hotwords))
        self.prefix = self.fitted("prefix", self.room // 2)

        listed = options.suppress_tokens
        suppress = {i for i in listed if i >= 0}.union(tokenizer.unused, tokenizer.symbols * (-1 in listed))
        if listed or not options.sequential:
            suppress |= {ids.sot, *range(ids.translate, ids.no_timestamps)}
        if not options.sequential:
            suppress |= {*ids.languages, *range(ids.no_timestamps, ids.timestamp_end)}
        blank = (tokenizer.space, ids.eot) if options.suppress_blank else ()
        max_initial = round(50 * options.max_initial_timestamp)
        times = Timestamps(ids.eot, ids.timestamp_begin, max_initial, ids.timestamp_end)
        self.rules = Rules((ids.eot,), tuple(sorted(suppress)), blank, times if self.timestamps else None)

    def fitted(self, name: str, room: int) -> list[int]:
        """A list of words keeps its start. A prompt is what was said before, so it keeps its end."""
        text, listed = (getattr(self.options, name) or "").strip(), name == "hotwords"
        ids = self.tokenizer.encode(" " + text) if text else []
        if len(ids) > room:
            part = "first" if listed else "last"
            warnings.warn(f"{name} has {len(ids)} tokens; only the {part} {room} fit", stacklevel=2)
        return ids[:room] if listed else ids[-room:]

    def batched(self, run: Callable[[list[Any]], Iterable[Any]], item: object) -> Batched:
        return Batched(run, item, self.passes.batch_size(run))

    def window(self, chunk: Chunk) -> Window:
        samples = chunk.samples(half := FRAME // 2)
        frames = samples[half:-half].reshape(-1, HOP)
        frames *= chunk.gains()[:, None]
        if (peak := max(samples.max(), -samples.min(), 1e-12)) < QUIET:
            samples *= QUIET / peak
        samples[:half] = samples[2 * half : half : -1]  # mirrored, as at the start of a recording
        return Window(samples, self.options.padding or ("mel" if len(chunk) < SHORT else "audio"))

    def encode(self, chunk: Chunk) -> Work[Array]:
        return (yield self.batched(self.passes.encode, self.window(chunk)))

    def silence(self) -> Work[Array]:
        """The encoding of an empty window. It is computed once for a model."""
        if not self.passes.silence:
            encoded = yield self.batched(self.passes.encode, Window(np.zeros(FRAME), "audio"))
            self.passes.silence[:] = [encoded]
        return self.passes.silence[0]

    def sot_sequence(self, language: str, timestamps: bool = False) -> list[int]:
        ids = self.controls
        task = [ids.languages[CODES.index(language)], getattr(ids, self.options.task)]
        return [ids.sot, *task * self.multilingual, *[ids.no_timestamps] * (not timestamps)]

    def decode(
        self, encoded: Array, seek: int, language: str, history: Sequence[int], n: int
    ) -> Work[DecodingResult]:
        """Decode at the nth temperature. The seed is the window's own, so its batch makes no difference."""
        options, ids, temperature = self.options, self.controls, self.options.temperature[n]
        # Hotwords and a carried prompt always stay. The previous text gets the room that is left.
        before = self.hotwords + (self.prompt if options.carry_initial_prompt else [])
        before += history[max(len(history) + len(before) - self.room, 0) :]
        before = [ids.previous, *before] if before else []
        prompt = before + self.sot_sequence(language, self.timestamps) + self.prefix
        job: Job = yield Request(
            prompt,
            min(options.sample_len or self.context // 2, self.context + 1 - len(prompt)),
            encoded,
            temperature,
            seed=options.seed << 64 | seek << 16 | n,
            rules=self.rules,
            beams=None if temperature else options.beam_size,
            samples=(options.best_of or 1) if temperature else 1,
            patience=options.patience or 1.0,
            length_penalty=options.length_penalty,
            probe=len(before),
            probe_tokens=range(ids.no_speech, ids.no_speech + 1),
        )
        best = job.best
        scores = best.score / (len(best.tokens) + 1), compression_ratio(self.tokenizer.decode(best.tokens))
        return DecodingResult(best.tokens, best.stopped, language, temperature, *scores, float(job.probed[0]))
