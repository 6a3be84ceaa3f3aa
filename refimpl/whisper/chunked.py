"""Whisper's default way with a chunk: decode it without timestamps, align the text, and check it.

The alignment shows which phrases got no words, and which got the same words as their neighbours. Whisper
skips speech and cannot count repetitions, so those phrases are decoded again by themselves.
"""

import math
import re
from collections import deque
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..engine import Work
from ..reference.arrays import Array
from ..transcript import Segment, Transcript
from ..transcription.chunks import ONSET, SURE_SPEECH, WORD, Chunk
from ..transcription.languages import CODES
from ..transcription.longform import Transcription
from . import language
from .decoding import Decoding, DecodingResult
from .passes import Forced
from .segments import segments_of
from .sequential import is_anomalous

Spans = list[tuple[int, int]]  # of frames
Tokens = Sequence[int]
Decoded = Work[DecodingResult]
SENTENCE = 200  # frames of sure speech that must hold several words
FRAMES_PER_TOKEN = 100  # of sure speech, at most
CERTAIN = 0.98  # the VAD reaches this in nearly every sentence, and hardly ever in music
PROOF = 4.0  # nats that doubtful text must gain by its audio, and half a nat more for each second


class Chunked(Transcription):
    def __init__(self, decoding: Decoding, has_vad: bool, live: bool) -> None:
        self.decoding, self.options, self.has_vad = decoding, decoding.options, has_vad
        conditioned = self.options.condition_on_previous_text
        self.serial = live if conditioned is None else conditioned
        self.heard = np.zeros(len(decoding.controls.languages), int)  # frames of each language so far
        self.history: dict[int | None, list[int]] = {}  # by channel

    def transcribe(self, chunk: Chunk, segments: deque[Segment]) -> Work[None]:
        prompt = [] if self.history or self.options.carry_initial_prompt else self.decoding.prompt
        history = self.history.setdefault(chunk.channel, []) + prompt
        found = sorted((yield from self.segments(chunk, history)), key=lambda segment: segment.start)
        if (silence := self.options.hallucination_silence_threshold) is not None:
            gaps = [np.inf, *(b.start - a.end for a, b in pairwise(found)), np.inf]
            nearest = map(min, pairwise(gaps))
            found = [s for s, gap in zip(found, nearest) if gap <= silence or not is_anomalous(s)]
        for segment in found:
            segment.words = segment.words if self.options.word_timestamps else None
            history = history + segment.tokens if segment.temperature <= 0.5 else []  # or it would mislead
        self.history[chunk.channel] = history[-self.decoding.room :] if self.serial else []
        segments += found

    def finish(self, transcript: Transcript) -> None:
        def seconds(code: str | None) -> float:
            return sum(s.end - s.start for s in transcript.segments if s.language == code)

        codes = dict.fromkeys(segment.language for segment in transcript.segments)
        transcript.language = max(codes, key=seconds, default=self.options.language)

    def segments(self, chunk: Chunk, history: Tokens = (), code: str | None = None) -> Work[list[Segment]]:
        """A chunk's segments in any order. The language is detected, unless it is given."""
        decoding, code = self.decoding, code or self.decoding.language
        encoded = yield from decoding.encode(chunk)
        if code is not None:
            result = yield from self.decode(chunk, encoded, code, history)
        else:
            p = yield from language.detect(decoding, encoded)
            foreign = yield from language.foreign_frames(decoding, chunk, encoded, p, self.heard)
            if foreign.any():
                short, long = sorted([chunk[foreign], chunk[~foreign]], key=len)  # long shows what is usual
                return (yield from self.segments(long)) + (yield from self.segments(short))
            result = yield from self.decode_likeliest(chunk, encoded, p, history)
        result = yield from self.fall_back(chunk, encoded, result, history)
        if not result.tokens or (result.silent(self.options) and not self.sure(chunk).any()):
            return []
        return (yield from self.checked(chunk, encoded, result))

    def sure(self, chunk: Chunk) -> Array:
        """The frames that the VAD is sure are speech."""
        return (chunk.speech > SURE_SPEECH) & ~chunk.quiet & self.has_vad

    def decode(self, chunk: Chunk, encoded: Array, code: str, history: Tokens, n: int = 0) -> Decoded:
        """Previous text in another language would make Whisper translate."""
        usual = code == CODES[self.heard.argmax()] or not self.heard.any()
        return self.decoding.decode(encoded, int(chunk.frames[0]), code, history if usual else (), n)

    def decode_likeliest(self, chunk: Chunk, encoded: Array, p: Array, history: Tokens) -> Decoded:
        """Decode in each language that is a candidate, and keep the best text that is not a loop.

        A clear detection counts for the other chunks meanwhile. So a chunk in a recording's first batch
        learns the usual language from those beside it, and may then have one more candidate.
        """
        results, vote = dict[int, DecodingResult](), len(chunk) * (p > language.CLEAR)
        while untried := (bonuses := language.candidates(chunk, p, self.heard)).keys() - results:
            work = self.decode(chunk, encoded, CODES[i := min(untried)], history)
            self.heard += vote
            results[i] = yield from work
            self.heard -= vote
        fluent = {i: results[i].avg_logprob + bonuses[i] for i in bonuses if self.is_fluent(results[i])}
        scores = fluent or bonuses  # with no text to go by, the detection decides
        best = max(scores, key=lambda i: scores[i])
        self.heard[best] += math.ceil(len(chunk) * p[best])
        return results[best]

    def is_fluent(self, result: DecodingResult) -> bool:
        """Repeated text is likely in any language, so it is no evidence for one."""
        copies = repetitions(list(map(self.decoding.tokenizer.bytes_of, result.tokens)))
        return not result.repetitive(self.options) and 2 * (copies > 1).sum() <= len(copies)

    def fall_back(self, chunk: Chunk, encoded: Array, result: DecodingResult, history: Tokens) -> Decoded:
        """Temperature fallback, unless it would be wasted on music or cutting will do better."""
        options, results, speech = self.options, [result], self.sure(chunk).sum()
        worthwhile = not self.has_vad or (speech >= SENTENCE and chunk.speech.max() > CERTAIN)
        for n in range(1, len(options.temperature) if worthwhile else 1):
            miscounted = result.repetitive(options) or FRAMES_PER_TOKEN * len(result.tokens) < speech
            left_to_cutting = miscounted and (result.stopped or len(chunk.phrases) > 1)
            if left_to_cutting or not result.needs_fallback(options):
                break
            history = () if result.repetitive(options) else history  # it may have fed the loop
            result = yield from self.decode(chunk, encoded, result.language, history, n)
            results.append(result)
        # A loop has a high probability. Even so it is better than the gibberish of a high temperature.
        return max(results, key=lambda result: result.avg_logprob - 1.5 * result.repetitive(options))

    def checked(self, chunk: Chunk, encoded: Array, result: DecodingResult) -> Work[list[Segment]]:
        """Align the text, drop hallucinations, and decode again what was repeated or skipped."""
        decoding, options, tokens, sure = self.decoding, self.options, result.tokens, self.sure(chunk)
        names = [decoding.tokenizer.bytes_of(token).lower().strip(b" .,?!-") for token in tokens]
        worded = np.flatnonzero(list(map(len, names)))  # the tokens that are more than punctuation
        copies = repetitions([names[i] for i in worded]) * (options.compression_ratio_threshold is not None)
        # Without a VAD, speech is known to be missing only if the text reached the limit of tokens.
        speech = sure if self.has_vad else ~chunk.quiet & (not result.stopped)
        divisible = len(chunk.phrases) > 1 and (sure.sum() >= WORD or not self.has_vad)
        divisible &= not (result.silent(options) or options.prefix or options.sample_len)
        if not divisible and not result.stopped and result.repetitive(options) and copies.any():
            end = np.flatnonzero(copies[: copies.argmax()] == 1)[-1] + 1  # of the loop's first turn
            tokens, worded = tokens[: worded[end]], worded[:end]
        spans = pairwise([0, *chunk.joins, len(chunk)] if options.no_speech_threshold is not None else [])
        weak = result.unsure(options) or FRAMES_PER_TOKEN * len(tokens) < sure.sum()
        doubtful = [
            (a, b) for a, b in spans if sure[a:b].sum() < WORD or (weak and chunk.speech[a:b].max() < CERTAIN)
        ]

        prompt = decoding.sot_sequence(result.language) + decoding.prefix
        forced = Forced(encoded, prompt, tokens, len(chunk), options.word_timestamps or bool(doubtful))
        logprobs, frames = yield decoding.batched(decoding.passes.teacher_force, forced)
        keep = np.ones(len(chunk), bool)
        repeats, skipped = faults(chunk, frames[worded], copies, speech) if divisible else ([], ~keep)
        for start, stop in repeats:
            keep[start:stop] = False

        kept = frames[worded][keep[frames[worded]]]
        if doubtful := [(a, b) for a, b in doubtful if ((kept >= a) & (kept < b)).any()]:
            real = yield from self.supported(forced, logprobs, frames, doubtful)
            if not real.all() and sure[real].sum() >= WORD:  # a real word may have been aligned there
                return (yield from self.segments(chunk[real], code=result.language))
            keep &= real

        found = segments_of(decoding, chunk, result, frames, logprobs, keep & ~skipped)
        for start, stop in repeats:
            found += yield from self.segments(chunk[start:stop], code=result.language)
        more = (yield from self.segments(chunk[skipped])) if skipped.any() else []
        # What was skipped is often a cough or music, so its text must be confident unless the VAD is certain.
        if speech[skipped].sum() < SENTENCE or chunk.speech[skipped].max() < CERTAIN:
            least, most = options.logprob_threshold or -np.inf, options.compression_ratio_threshold or np.inf
            more = [s for s in more if s.avg_logprob > least and s.compression_ratio < most]
        return found + more

    def supported(self, forced: Forced, logprobs: Array, frames: Array, spans: Spans) -> Work[Array]:
        """A mask of the chunk without those of the spans whose text is a hallucination.

        What Whisper says over music, it says over silence too, so real text is far likelier with its audio
        than without. This holds even for turbo, whose probability of no speech is always near zero.
        """
        decoding, real = self.decoding, np.ones(forced.frames, bool)
        forced = forced._replace(encoded=(yield from decoding.silence()))
        gains = logprobs - (yield decoding.batched(decoding.passes.teacher_force, forced))[0]
        for start, stop in spans:
            real[start:stop] = gains[(frames >= start) & (frames < stop)].sum() > PROOF + (stop - start) / 200
        return real


def repetitions(tokens: Sequence[bytes]) -> Array:
    """Which copy of a repeated word or phrase each token is in, from 1; or 0 outside repetitions."""
    copies = np.zeros(len(tokens), int)
    text = "".join(chr(ord("A") + tokens.index(token)) for token in tokens)  # a letter for each kind of token
    for match in re.finditer(r"(.+?)\1+", text):
        copies[match.start() : match.end()] = 1 + np.arange(len(match[0])) // len(match[1])
    return copies


def faults(chunk: Chunk, frames: Array, copies: Array, speech: Array) -> tuple[Spans, Array]:
    """The ranges that each hold one copy of repeated text, and a mask of the speech that was skipped."""
    repeats, skipped, before = Spans(), np.zeros(len(chunk), bool), 0
    elapsed = np.cumsum([0, *speech.tolist()])
    for start, stop in chunk.phrases:
        own = np.flatnonzero((frames >= start) & (frames < stop))
        if 2 * np.count_nonzero(copies[own]) > len(own):
            goes_on = before == copies[own[0]] > 0 and repeats[-1][1] == start  # the same copy
            repeats.append((repeats.pop()[0] if goes_on else start, stop))
            before = copies[own[-1]]
        elif repeats and repeats[-1][1] == start and not len(own) and chunk.speech[start:stop].max() > ONSET:
            repeats.append((start, stop))  # a faint copy
        else:  # a stray token does not cover a phrase: the first one is often aligned to the chunk's start
            gaps = np.diff(elapsed[[start, *frames[own], stop]])
            skipped[start:stop] = gaps.max() > SENTENCE or gaps.sum() > WORD + FRAMES_PER_TOKEN * len(own)
    if skipped.all() or repeats == [(0, len(chunk))]:  # the same again would give the same, so halve it
        middle = chunk.phrases[len(chunk.phrases) // 2][0]
        return [(0, middle), (middle, len(chunk))], np.zeros_like(skipped)
    held = [set(copies[(frames >= a) & (frames < b)]) - {0} for a, b in repeats]
    if list(filter(None, held)) == [{1}, {2}]:  # two copies, each with speech of its own, were heard right
        repeats = [faint for faint, own in zip(repeats, held) if not own]
    # A lone "um" in much speech is not worth another pass.
    return repeats, skipped & (speech[skipped].sum() > min(SENTENCE / 2, speech.sum() / 20))
