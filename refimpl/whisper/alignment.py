"""The words that tokens spell, with their punctuation."""

import codecs
import string
from collections.abc import Sequence
from dataclasses import dataclass

from ..transcription.languages import UNSPACED
from .options import Options
from .tokenizer import Tokenizer


@dataclass
class WordTokens:
    text: str
    own: slice  # of the text's tokens: those of the word itself,
    whole: slice  # and those with the punctuation that was joined to it


def split_words(tokenizer: Tokenizer, tokens: Sequence[int], language: str) -> list[WordTokens]:
    """Words and punctuation marks. A character may take several tokens, and is never divided."""
    reader = codecs.getincrementaldecoder("utf-8")("ignore")
    words: list[WordTokens] = []
    text, start = "", 0
    for stop, token in enumerate(tokens, 1):
        text += reader.decode(tokenizer.bytes_of(token))
        if (reader.getstate()[0] or not text) and stop < len(tokens):
            continue
        begins = language in UNSPACED or text.startswith(" ") or text.strip() in string.punctuation
        if words and not (begins and text):
            text, start = words[-1].text + text, words.pop().own.start
        words.append(WordTokens(text, slice(start, stop), slice(start, stop)))
        text, start = "", stop
    return words


def merge_punctuation(words: Sequence[WordTokens], options: Options) -> list[WordTokens]:
    merged: list[WordTokens] = []
    opening, start = "", 0
    for word in words:
        text, opening = opening + word.text, ""
        opens = word.text[:1] == " " and word.text.strip() in options.prepend_punctuations
        if opens and word is not words[-1]:
            opening = text
            continue
        if merged and text in options.append_punctuations and not merged[-1].text.endswith(" "):
            last = merged.pop()
            merged.append(WordTokens(last.text + text, last.own, slice(last.whole.start, word.own.stop)))
        else:
            merged.append(WordTokens(text, word.own, slice(start, word.own.stop)))
        start = word.own.stop
    return merged
