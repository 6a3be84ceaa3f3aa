"""One window's tokens: the prompt, the retries, and the cut into segments."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from ..transcript import Segment
from ..whisper.options import Options


class Cut(NamedTuple):
    """Times are frames from the start of the window."""

    pieces: list[tuple[int, int, list[int]]]  # start, end and tokens of each segment
    advance: int  # where the next window starts
    unfinished: list[int]  # the tokens after the last segment
    closed: bool  # text and one time came last: the model heard nothing after it


def cut(tokens: list[int], zero: int, size: int) -> Cut:
    """Segments end between two times. `zero` is the id of <|0.00|>, and the window has `size` frames."""
    timed = [token >= zero for token in tokens]
    closed = timed[-2:] == [False, True]
    edges = [i + 1 for i, pair in enumerate(pairwise(timed)) if all(pair)]
    if not edges:
        last = next((2 * (token - zero) for token in reversed(tokens) if token >= zero), 0)
        return Cut([(0, last or size, tokens)], size, [], closed)
    edges = [0, *edges, *[len(tokens)] * closed]
    pieces = [(2 * (tokens[a] - zero), 2 * (tokens[b - 1] - zero), tokens[a:b]) for a, b in pairwise(edges)]
    return Cut(pieces, size if closed else pieces[-1][1], tokens[edges[-1] :], closed)


def compression_ratio(text: str) -> float:
    data = text.strip().encode()
    return len(data) / len(zlib.compress(data))


@dataclass(frozen=True)
class Attempt:
    tokens: list[int]
    stopped: bool  # by itself, and not at the limit of tokens
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    def repeats(self, options: Options) -> bool:
        limit = options.compression_ratio_threshold
        return limit is not None and self.compression_ratio > limit

    def unsure(self, options: Options) -> bool:
        return options.logprob_threshold is not None and self.avg_logprob < options.logprob_threshold

    def silent(self, options: Options) -> bool:
        """Confident text outweighs the probability of no speech."""
        if options.no_speech_threshold is None or self.no_speech_prob <= options.no_speech_threshold:
            return False
        return options.logprob_threshold is None or self.avg_logprob <= options.logprob_threshold

    def stands(self, options: Options) -> bool:
        return self.silent(options) if self.unsure(options) else not self.repeats(options)

    def segment(self, seek: int, start: int, end: int, text: str, tokens: list[int]) -> Segment:
        scores = self.temperature, self.avg_logprob, self.compression_ratio, self.no_speech_prob
        return Segment(0, seek, (seek + start) / 100, (seek + end) / 100, text, tokens, *scores)


def without_loop(tokens: Sequence[int], eot: int) -> list[int]:
    """Tokens that ran on to the limit, up to the end of the first turn of the loop that they ended in."""
    places = [i for i, token in enumerate(tokens) if token < eot]
    text = [tokens[i] for i in places]
    keep = len(text)
    for period in range(1, len(text) // 2):
        end = len(text)
        while end > period and text[end - 1] == text[end - 1 - period]:
            end -= 1
        if len(text) - end >= 2 * period:
            keep = min(keep, end)
    return list(tokens[: places[keep - 1] + 1] if keep < len(text) else tokens)
