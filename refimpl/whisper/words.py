"""Words and their times, by openai-whisper's rules, and its test for words that look invented."""

import codecs
import statistics
import string
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..transcript import Segment, Word
from ..transcription.languages import UNSPACED
from .options import Options
from .passes import Reading
from .tokenizer import Tokenizer

SENTENCE_ENDS = ".。!！?？"
PUNCTUATION = Options.prepend_punctuations + Options.append_punctuations


@dataclass
class Piece:
    text: str
    tokens: int  # how many


def split(tokenizer: Tokenizer, tokens: Sequence[int], language: str) -> list[Piece]:
    """Words and punctuation marks. A character may take several tokens, and is never divided."""
    reader = codecs.getincrementaldecoder("utf-8")("ignore")
    pieces: list[Piece] = []
    text, count = "", 0
    for i, token in enumerate(tokens, 1):
        text, count = text + reader.decode(tokenizer.to_bytes([token])), count + 1
        if (reader.getstate()[0] or not text) and i < len(tokens):
            continue
        starts = language in UNSPACED or text.startswith(" ") or text.strip() in string.punctuation
        if not pieces or (starts and text):
            pieces.append(Piece("", 0))
        pieces[-1].text += text
        pieces[-1].tokens += count
        text, count = "", 0
    return pieces


def timed(pieces: Sequence[Piece], reading: Reading) -> list[Word]:
    edges = np.cumsum([0, *(piece.tokens for piece in pieces)]).tolist()
    starts, p = reading.starts.tolist(), np.exp(reading.logprobs).tolist()
    return [
        Word(piece.text, starts[a], starts[b], sum(p[a:b]) / (b - a))
        for piece, (a, b) in zip(pieces, pairwise(edges))
    ]


def attach_marks(words: Sequence[Word], pieces: Sequence[Piece], options: Options) -> list[tuple[Word, int]]:
    """Punctuation joins its word, which keeps its own times. Gives each word with its count of tokens."""
    joined: list[tuple[Word, int]] = []
    opening, waiting = "", 0
    for word, piece in zip(words, pieces):
        text, count = opening + word.word, waiting + piece.tokens
        opening, waiting = "", 0
        if (
            word is not words[-1]
            and word.word[:1] == " "
            and word.word.strip() in options.prepend_punctuations
        ):
            opening, waiting = text, count
        elif joined and text in options.append_punctuations and not joined[-1][0].word.endswith(" "):
            joined[-1][0].word += text
            joined[-1] = joined[-1][0], joined[-1][1] + count
        else:
            word.word = text
            joined.append((word, count))
    return joined


def add_words(
    segments: Sequence[Segment],
    counts: Sequence[int],
    pieces: Sequence[Piece],
    reading: Reading,
    options: Options,
    spoken: float,
) -> None:
    """Share a window's words among its segments, of `counts` text tokens. Speech last ended at `spoken`."""
    words = timed(pieces, reading)
    usual = min(statistics.median([w.end - w.start for w in words if w.end > w.start] or [0.0]), 0.7)
    # The path gives a pause to the word beside it, and pauses come where sentences end.
    for before, word in pairwise(words):
        if word.end - word.start > 2 * usual:
            if word.word in SENTENCE_ENDS:
                word.end = word.start + 2 * usual
            elif before.word in SENTENCE_ENDS:
                word.start = word.end - 2 * usual
    remaining = attach_marks(words, pieces, options)[::-1]
    owed = 0
    for segment, count in zip(segments, counts):
        segment.words, owed = [], count + (0 if options.sequential else owed)
        while remaining and owed > 0:
            word, tokens = remaining.pop()
            word.start, word.end = (round(segment.seek / 100 + time, 2) for time in (word.start, word.end))
            segment.words.append(word)
            owed -= tokens
        if segment.words:
            fit_edges(segment, segment.words, usual, spoken)
            spoken = segment.end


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


def odd(segment: Segment) -> bool:
    """Its first words are improbable, very short or very long."""
    words = [word for word in segment.words or [] if word.word not in PUNCTUATION][:8]
    lengths = [word.end - word.start for word in words]
    score = sum(word.probability < 0.15 for word in words) + sum(
        15 * max(0.133 - length, 0) + max(length - 2, 0) for length in lengths
    )
    return score >= min(3, len(words) - 0.01)


def find_invention(
    segments: Sequence[Segment], size: int, frames: int, spoken: float, silence: float
) -> tuple[int, int] | None:
    """The first odd segment with `silence` seconds on both sides: its index, and the frame to go on from.

    The window has `size` frames of content, and the recording `frames`.
    """
    worded = [(i, segment, segment.words) for i, segment in enumerate(segments) if segment.words]
    for n, (i, segment, _) in enumerate(worded):
        offset, following = segment.seek / 100, worded[n + 1 :][:1]
        if odd(segment):
            if n == 0 and segment.start - offset > silence:
                return 0, segment.seek + round(100 * (segment.start - offset))
            resumes = following[0][2][0].start if following else offset + size / 100
            before = segment.start - spoken > silence or segment.start < max(silence, offset + 2)
            after = resumes - segment.end > silence or offset + 30 - segment.end < 2
            if before and (after or any(odd(other) for _, other, _ in following)):
                at_end = frames / 100 - segment.end < silence
                return i, frames if at_end else round(100 * max(offset + 1, segment.start))
        spoken = segment.end
    return None
