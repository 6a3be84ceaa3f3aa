"""From a chunk's aligned tokens to words and segments, with their times in the recording."""

import re
from dataclasses import replace

import numpy as np

from ..reference.arrays import Array
from ..transcript import Segment, Word
from ..transcription.chunks import Chunk, smooth
from .alignment import merge_punctuation, split_words
from .decoding import Decoding, DecodingResult

LAGS = np.arange(4, 23)  # frames by which attention may trail a word's start: about 8 in base, 18 in tiny
SENTENCE_END, CLAUSE_END = r"[.?!。？！؟।…]\W*$", r"[,;:，、；：،]\W*$"


def attention_lag(frames: Array, decibels: Array) -> int:
    """The lag that puts the most words where the loudness rises. With few words, it leans to 10."""
    level = smooth(np.maximum(decibels, decibels.max() - 45), 16)
    before, after = (level.take(frames - LAGS[:, None] + offset, mode="clip") for offset in (-4, 12))
    return int(LAGS[((after - before).sum(axis=1) - 2 * np.abs(LAGS - 10)).argmax()])


def word_frames(chunk: Chunk, frames: Array) -> tuple[list[int], list[int]]:
    """A word starts within the sound of its phrase, and ends where the next word or a pause begins.

    Each gets two frames at least. If there are too many for that, the first starts are negative.
    """
    quiet, edges = chunk.quiet, np.array(chunk.phrases)
    sounds = np.array([(a + quiet[a:b].argmin(), b - quiet[a:b][::-1].argmin()) for a, b in edges])
    first, last = sounds[edges[:, 1].searchsorted(frames, "right")].T
    starts = np.clip(frames - attention_lag(frames, chunk.decibels), first, np.maximum(last - 2, 0))
    steps = 2 * np.arange(len(frames))
    starts = np.minimum(np.maximum.accumulate(starts - steps), len(chunk) - 2 * len(frames)) + steps
    return starts.tolist(), np.maximum(np.minimum([*starts[1:], len(chunk)], last), starts + 1).tolist()


def ends_segment(first: Word, word: Word, following: Word) -> bool:
    """Segments end with a sentence or at a long pause. A long sentence also ends at a clause or any pause."""
    pause, length = following.start - word.end, word.end - first.start
    if re.search(SENTENCE_END, word.word):  # but not within "Mr. Smith" or "3.5"
        within = re.fullmatch(r" ?([A-Z][a-z]{0,2})?\.", word.word) or following.word[:1].isdigit()
        return pause > 0.1 or not within
    clause = pause > 0.2 or bool(re.search(CLAUSE_END, word.word))
    return pause > 1 or length > 15 or (length > 7 and clause)


def segments_of(
    decoding: Decoding, chunk: Chunk, result: DecodingResult, frames: Array, logprobs: Array, keep: Array
) -> list[Segment]:
    """`frames` and `logprobs` are the tokens'. Words in frames outside the mask `keep` are left out."""
    options, tokens, p = decoding.options, result.tokens[: len(frames)], np.exp(logprobs).tolist()
    spelling = "en" if options.task == "translate" else result.language
    pieces = merge_punctuation(split_words(decoding.tokenizer, tokens, spelling), options)
    centres, dropped = frames[[piece.own.start for piece in pieces]], np.cumsum(~keep).tolist()
    groups: list[tuple[list[Word], list[int]]] = []
    last = 0
    for piece, centre, start, stop in zip(pieces, centres.tolist(), *word_frames(chunk, centres)):
        if keep[centre] and start >= 0:
            word = Word(piece.text, *chunk.times(start, stop), sum(p[piece.own]) / len(p[piece.own]))
            words = groups[-1][0] if groups and dropped[centre] == dropped[last] else None
            if not words or (not options.without_timestamps and ends_segment(words[0], words[-1], word)):
                groups.append(([], []))
            groups[-1][0].append(word)
            groups[-1][1].extend(tokens[piece.whole])
            last = centre
    segments = []
    for words, ids in groups:
        if any(map(str.isalnum, text := "".join(word.word for word in words))):
            segment = result.segment(int(chunk.frames[0]), words[0].start, words[-1].end, text, ids)
            segments.append(replace(segment, words=words))
    return segments
