"""Chooses all the breaks of a passage together, by dynamic programming, and then times its cues."""

import math
import re
from collections.abc import Container, Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from .words import MAX_SECONDS, UNSPACED, Timed

MIN_SECONDS = 0.834  # five sixths, to the next millisecond
READING_SPEED = 20  # characters a second
GAP = 0.084  # seconds between cues: two frames of film
MAX_LEAD = 0.5  # seconds by which a cue may come before its speech, if it needs the time
SENTENCE_END = re.compile(r"[.!?。！？؟।]\W{0,4}$")
CLAUSE_END = re.compile(r"[,;:…—–،؛、，；：]\W{0,4}$")
ABBREVIATION = re.compile(r"\W*([A-HJ-Z]|Mrs?|Ms|Mme|Dr|Prof|St|Sra?|Nr|vs|e\.g|i\.e|z\.B)\.")

# Costs. A break between sentences is free, and a break of lines costs half as much as a break of cues.
AFTER_CLAUSE, AFTER_SEGMENT = 3, 5
# In most languages articles, prepositions and conjunctions are short, and belong with what follows.
BEFORE_SHORT_WORD, MID_PHRASE, AFTER_SHORT_WORD = 10, 13, 18
STRANDED = 24  # more, for cutting off a sentence's first or last word or two
EACH_CUE, SHARED_CUE, UNEVEN_LINES = 2, 3, 8  # SHARED_CUE is for each further sentence
TOO_BRIEF, EACH_SECOND_SHORT, EACH_SECOND_SILENT = 30, 8, 10


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[list[Timed]]
    label: str  # of its channel


def break_costs(words: Sequence[Timed], segment_starts: Container[int]) -> list[float]:
    """The cost of a break before each word, and after the last."""
    texts, costs = [word.text.strip() for word in words], [0.0] * (len(words) + 1)
    stops = [i for i, t in enumerate(texts, 1) if SENTENCE_END.search(t) and not ABBREVIATION.fullmatch(t)]
    for first, last in pairwise([0, *stops, len(words)]):
        for i in range(first + 1, last):
            if CLAUSE_END.search(texts[i - 1]):
                cost = AFTER_CLAUSE
            elif UNSPACED.search(texts[i]):  # a Chinese particle belongs with what comes before it
                cost = AFTER_SHORT_WORD if len(texts[i]) == 1 else MID_PHRASE
            elif len(texts[i - 1].rstrip(".")) <= 3:
                cost = AFTER_SHORT_WORD
            else:
                cost = BEFORE_SHORT_WORD if len(texts[i]) <= 3 else MID_PHRASE
            cost = min(cost, AFTER_SEGMENT) if i in segment_starts else cost
            pause = max(words[i].start - words[i - 1].end, 0)
            costs[i] = cost / (1 + 3 * pause) + STRANDED * (min(i - first, last - i) <= 2)
    return costs


def choose_breaks(
    segments: Sequence[Sequence[Timed]], width: int, line_count: int, line_words: int
) -> list[list[list[Timed]]]:
    """The lines of each cue. A word that is wider than a line gets a line to itself."""
    from wcwidth import wcswidth

    words = [word for segment in segments for word in segment]
    costs = break_costs(words, set(accumulate(map(len, segments))))
    columns = list(accumulate((wcswidth(word.text) for word in words), initial=0))
    characters = list(accumulate((len(word.text) for word in words), initial=0))
    # What it costs for a cue to run on from each word into the next.
    joins: list[float] = [SHARED_CUE * (not cost) for cost in costs[1:]]
    for i, (word, following) in enumerate(pairwise(words)):
        joins[i] += EACH_SECOND_SILENT * max(following.start - word.end - 0.5, 0)

    def span(i: int, j: int) -> int:
        return columns[j] - columns[i] - words[i].text.startswith(" ")

    def fits(i: int, j: int) -> bool:
        return j == i + 1 or (span(i, j) <= width and j - i <= line_words)

    @cache
    def lines(i: int, j: int, count: int) -> tuple[float, tuple[int, ...]]:
        """The least cost of setting words[i:j] in at most `count` lines, and where those end."""
        if fits(i, j):
            return 0, (j,)
        best: tuple[float, tuple[int, ...]] = math.inf, ()
        for k in range(i + 1, j if count > 1 else 0):
            if not fits(i, k):
                break
            cost, ends = lines(k, j, count - 1)
            uneven = abs(span(i, k) - span(i, j) / (1 + len(ends))) / width
            best = min(best, (cost + costs[k] / 2 + UNEVEN_LINES * uneven, (k, *ends)))
        return best

    # For each j: the least cost of words[:j], and the start and the line ends of its last cue.
    best: list[tuple[float, tuple[int, ...]]] = [(0, ())]
    for j in range(1, len(words) + 1):
        best.append((math.inf, ()))
        lines.cache_clear()
        deadline, joined = words[j].start - GAP if j < len(words) else math.inf, 0.0
        for i in reversed(range(j)):
            too_much = (
                words[j - 1].end - words[i].start > MAX_SECONDS or span(i, j) > (width + 1) * line_count
            )
            if too_much and i < j - 1:
                break
            seconds = deadline - words[i].start
            short = max((characters[j] - characters[i]) / READING_SPEED - seconds, 0)
            cost = best[i][0] + EACH_CUE + costs[j] + joined
            cost += TOO_BRIEF * (seconds < MIN_SECONDS) + EACH_SECOND_SHORT * short
            if cost < best[j][0]:
                line_cost, ends = lines(i, j, line_count)
                best[j] = min(best[j], (cost + line_cost, (i, *ends)))
            joined += joins[i - 1]
    cues, j = [], len(words)
    while j:
        cues.append([words[a:b] for a, b in pairwise(best[j][1])])
        j = best[j][1][0]
    return cues[::-1]


def make_readable(cues: Sequence[Cue], duration: float) -> Iterator[Cue]:
    """Stretches each cue into the silence around it. Two overlap only if two channels speak at once."""
    free = 0.0  # when all earlier cues are gone
    for i, cue in enumerate(cues):
        length = len(cue.label) + sum(len(word.text) for line in cue.lines for word in line)
        needed = min(max(length / READING_SPEED, MIN_SECONDS), MAX_SECONDS)
        later = (cues[k] for k in range(i + 1, len(cues)))
        limits = (other.start - GAP for other in later if other.label == cue.label or other.start >= cue.end)
        limit = next(limits, duration if duration >= cue.end else math.inf)
        end = min(max(cue.end, cue.start + needed), cue.start + MAX_SECONDS, limit)
        start = min(cue.start, max(end - needed, cue.start - MAX_LEAD, free))
        free = max(free, end + GAP)
        yield cue._replace(start=start, end=end)
