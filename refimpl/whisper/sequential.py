"""openai-whisper's own algorithm, with its seek loop and its rules for word times, faults included."""

import statistics
from collections import deque
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..dtw import dtw
from ..engine import Work
from ..reference.arrays import Array
from ..reference.mel import HOP, WINDOW_FRAMES
from ..transcript import Segment, Transcript, Word
from ..transcription.chunks import Chunk
from ..transcription.features import Window, centred, peak_of
from ..transcription.languages import CODES
from ..transcription.longform import Transcription
from .alignment import merge_punctuation, split_words
from .decoding import Decoding, DecodingResult
from .language import detect
from .options import Options
from .passes import Forced

SENTENCE_ENDS = ".。!！?？"
PUNCTUATION = Options.prepend_punctuations + Options.append_punctuations


class Sequential(Transcription):
    longest = None

    def __init__(self, decoding: Decoding) -> None:
        self.decoding, self.options, self.language = decoding, decoding.options, decoding.language
        self.spoken, self.frames = 0.0, 0  # when the last word ended, and the length of the recording

    def finish(self, transcript: Transcript) -> None:
        transcript.language, transcript.sequential = self.language, True

    def transcribe(self, chunk: Chunk, segments: deque[Segment]) -> Work[None]:
        decoding, options, recording = self.decoding, self.options, chunk.recording
        passes, self.frames = decoding.passes, len(recording) // HOP
        peak = peak_of(passes.ops, recording, passes.weights.encoder.mel_bins)
        history = [] if options.carry_initial_prompt else decoding.prompt
        for seek, stop in options.clips:
            while (size := min(stop - seek, self.frames - seek, WINDOW_FRAMES)) > 0:
                if self.language is None:  # from the first 30 s, padded with silence
                    window = Window(centred(recording, 0, WINDOW_FRAMES), "audio", peak)
                    encoded = yield decoding.batched(passes.encode, window)
                    self.language = CODES[(yield from detect(decoding, encoded)).argmax()]
                window = Window(centred(recording, seek, size), options.padding or "mel", peak)
                encoded = yield decoding.batched(passes.encode, window)
                for n in range(len(options.temperature)):
                    result = yield from decoding.decode(encoded, seek, self.language, history, n)
                    if not result.needs_fallback(options):
                        break
                found, seek = yield from self.settle(encoded, seek, size, result)
                segments += found
                history = history[-decoding.room :] + [token for s in found for token in s.tokens]
                if found and (options.condition_on_previous_text is False or result.temperature > 0.5):
                    history = []

    def settle(
        self, encoded: Array, seek: int, size: int, result: DecodingResult
    ) -> Work[tuple[list[Segment], int]]:
        """A window's segments, and the frame at which the next window starts."""
        options, tokenizer = self.options, self.decoding.tokenizer
        if result.silent(options):
            return [], seek + size
        pieces, advance, closed = cut(result.tokens, tokenizer.controls.timestamp_begin, size)
        segments, resume = [], seek + advance
        for start, end, ids in pieces:  # the times must round as upstream's, whose word rules compare them
            times = seek / 100 + start / 2 * 0.02, seek / 100 + end / 2 * 0.02
            segments.append(result.segment(seek, *times, tokenizer.decode(ids), ids))
        if options.word_timestamps:
            yield from self.add_words(encoded, size, segments, result.language)
            silence = options.hallucination_silence_threshold
            last = next((s.words[-1].end for s in reversed(segments) if s.words), segments[-1].end)
            if not closed and last > seek / 100:  # so asking for words can change the text
                near_edge = silence is not None and seek / 100 + 30 - last <= silence
                resume = seek + size if near_edge else round(100 * last)
            if silence is not None and (found := self.find_hallucination(segments, size, silence)):
                segments, resume = segments[: found[0]], found[1]
        for segment in segments:
            if segment.start == segment.end or not segment.text.strip():
                segment.text, segment.tokens, segment.words = "", [], []
            self.spoken = segment.words[-1].end if segment.words else self.spoken
        return segments, max(resume, seek + 1)

    def add_words(self, encoded: Array, size: int, segments: Sequence[Segment], language: str) -> Work[None]:
        decoding, prompt = self.decoding, self.decoding.sot_sequence(language)
        texts = [list(filter(decoding.controls.is_text, segment.tokens)) for segment in segments]
        tokens = [token for text in texts for token in text]
        pieces = split_words(decoding.tokenizer, tokens, language)
        timed: dict[int, Word] = {}  # by first token
        if tokens:
            forced = Forced(encoded, prompt, tokens, size, wants_attention=True)
            logprobs, p = yield decoding.batched(decoding.passes.teacher_force, forced)
            p = (p - p.mean(axis=1, keepdims=True)) / np.maximum(p.std(axis=1, keepdims=True), 1e-30)
            times = (dtw(-median_of_seven(p).sum(axis=0)[len(prompt) - 1 : -1]) / 50).tolist()
            for piece in pieces:
                own, probability = piece.own, float(np.exp(logprobs[piece.own]).mean())
                timed[own.start] = Word(piece.text, times[own.start], times[own.stop], probability)
        lengths = [word.end - word.start for word in timed.values() if word.end > word.start]
        usual = min(statistics.median(lengths or [0.0]), 0.7)
        # The path gives a pause to the word beside it, and pauses come where sentences end.
        for before, word in pairwise(timed.values()):
            if word.end - word.start > 2 * usual:
                if word.word in SENTENCE_ENDS:
                    word.end = word.start + 2 * usual
                elif before.word in SENTENCE_ENDS:
                    word.start = word.end - 2 * usual
        remaining, spoken = deque(merge_punctuation(pieces, self.options)), self.spoken
        for segment, text in zip(segments, texts):
            segment.words, owed = [], len(text)
            while remaining and owed > 0:
                piece = remaining.popleft()
                word, owed = timed[piece.own.start], owed - len(tokens[piece.whole])
                start, end = (round(segment.seek / 100 + time, 2) for time in (word.start, word.end))
                segment.words.append(Word(piece.text, start, end, word.probability))
            if segment.words:
                fit_edges(segment, segment.words, usual, spoken)
                spoken = segment.end

    def find_hallucination(
        self, segments: Sequence[Segment], size: int, silence: float
    ) -> tuple[int, int] | None:
        """The index of the first anomalous segment between silences, and the frame to go on from."""
        worded, spoken = [(i, s, s.words) for i, s in enumerate(segments) if s.words], self.spoken
        for n, (i, segment, _) in enumerate(worded):
            offset, following = segment.seek / 100, worded[n + 1 :][:1]
            if is_anomalous(segment):
                if n == 0 and segment.start - offset > silence:
                    return 0, segment.seek + round(100 * (segment.start - offset))
                resumes = following[0][2][0].start if following else offset + size / 100
                before = segment.start - spoken > silence or segment.start < max(silence, offset + 2)
                after = resumes - segment.end > silence or offset + 30 - segment.end < 2
                if before and (after or any(is_anomalous(other) for _, other, _ in following)):
                    at_end = self.frames / 100 - segment.end < silence
                    return i, self.frames if at_end else round(100 * max(offset + 1, segment.start))
            spoken = segment.end
        return None


def cut(
    tokens: list[int], timestamp_begin: int, size: int
) -> tuple[list[tuple[int, int, list[int]]], int, bool]:
    """Each segment's start, end and tokens; the frames to advance; and whether a lone timestamp came last."""
    frames = [2 * (token - timestamp_begin) for token in tokens]
    timed = [0 <= frame <= WINDOW_FRAMES for frame in frames]
    closed = timed[-2:] == [False, True]
    edges = [i + 1 for i, pair in enumerate(pairwise(timed)) if all(pair)]
    if not edges:
        last = [0, *(frame for frame, is_time in zip(frames, timed) if is_time)][-1]
        return [(0, last or size, tokens)], size, closed
    edges = [0, *edges, *[len(tokens)] * closed]
    pieces = [(frames[a], frames[b - 1], tokens[a:b]) for a, b in pairwise(edges)]
    return pieces, size if closed else pieces[-1][1], closed


def median_of_seven(x: Array) -> Array:
    """Along the last axis, mirrored at its ends."""
    if x.shape[-1] <= 3:
        return x
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(3, 3)], "reflect")
    return np.sort(np.lib.stride_tricks.sliding_window_view(padded, 7, axis=-1))[..., 3]


def fit_edges(segment: Segment, words: Sequence[Word], usual: float, spoken: float) -> None:
    """A segment takes its words' times, unless an outer word has swallowed a pause."""
    first, second, last, longest = words[0], words[:2][-1], words[-1], 2 * usual
    dragged = first.end - first.start > longest or second.end - first.start > 2 * longest
    if dragged and first.end - spoken > 4 * usual:
        if second is not first and second.end - second.start > longest:
            first.end = second.start = max(second.end / 2, second.end - longest)
        first.start = max(first.end - longest, 0)
    if first.start < segment.start - 0.5 and segment.start < first.end:
        first.start = max(min(first.end - usual, segment.start), 0)
    else:
        segment.start = first.start
    if last.start < segment.end and segment.end + 0.5 < last.end:
        last.end = max(last.start + usual, segment.end)
    else:
        segment.end = last.end


def is_anomalous(segment: Segment) -> bool:
    """Its first words are improbable, very short or very long."""
    words = [word for word in segment.words or [] if word.word not in PUNCTUATION][:8]
    lengths = [word.end - word.start for word in words]
    score = sum(15 * max(0.133 - length, 0) + max(length - 2, 0) for length in lengths)
    score += sum(word.probability < 0.15 for word in words)
    return score >= min(3, len(words) - 0.01)
