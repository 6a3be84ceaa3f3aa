"""From segments to subtitle cues: typeset by default, or as openai-whisper lays them out."""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby

from ..checks import whole
from .typeset import Cue, choose_breaks, make_readable
from .words import SegmentDict, Timed, checksum, joined_words, label, one_line, text_of, timed_pieces

LONG_PAUSE = 3.0  # seconds between the starts of two words that openai-whisper's cues never bridge
MARK, UNMARK = "\x01", "\x02"  # around the word being spoken; `one_line` keeps both out of the text


@dataclass(frozen=True)
class Layout:
    """How srt and vtt are laid out. docs/subtitles.md describes the options."""

    max_line_width: int | None = None
    max_line_count: int | None = None
    max_words_per_line: int | None = None
    highlight_words: bool = False
    cue_per_segment: bool = False
    duration: float = 0.0  # of the recording, if it is known: no cue is stretched beyond it

    def __post_init__(self) -> None:
        for name in ("max_line_width", "max_line_count", "max_words_per_line"):
            if (value := getattr(self, name)) is not None:
                whole(name, value, 1)


def typeset(segments: Iterable[SegmentDict], layout: Layout) -> Iterator[Cue]:
    """No cue holds words of two channels, and each channel keeps its order even if its times do not."""
    cues, latest = [], dict[str, float]()
    size = layout.max_words_per_line or sys.maxsize
    count = layout.max_line_count or (1 if layout.max_words_per_line else 2)
    for name, run in groupby(segments, label):
        width = max((layout.max_line_width or 42) - len(name), 1)
        words = [list(timed_pieces(segment, width)) for segment in run]
        for lines in choose_breaks(words, width, count, size):
            latest[name] = max(round(lines[0][0].start, 3), latest.get(name, 0))
            cues.append(Cue(latest[name], round(lines[-1][-1].end, 3), lines, name))
    return make_readable(sorted(cues, key=lambda cue: cue.start), layout.duration)


def by_segment(segments: Iterable[SegmentDict], layout: Layout) -> Iterator[Cue]:
    """openai-whisper's cues, each as soon as the segments so far settle it."""
    width, size = layout.max_line_width, layout.max_words_per_line or sys.maxsize
    for name, run in groupby(segments, label):
        each = (words_of(segment, layout) for segment in run)
        passages: Iterable[Iterable[Timed]] = (w[i : i + size] for w in each for i in range(0, len(w), size))
        if count := width and layout.max_line_count:  # then cues are filled across segments
            passages = [chain.from_iterable(each)]
        for lines in chain.from_iterable(fill(passage, width, count) for passage in passages):
            yield Cue(lines[0][0].start, lines[-1][-1].end, lines, name)


def words_of(segment: SegmentDict, layout: Layout) -> list[Timed]:
    text = text_of(segment).strip()
    if segment.get("words") and checksum(text) == checksum(joined_words(segment)):
        words = (Timed(word["start"], word["end"], one_line(word["word"])) for word in segment["words"])
        return [word for word in words if word.text.strip()]
    if layout.max_line_width or layout.max_words_per_line or layout.highlight_words or not text:
        return list(timed_pieces(segment, layout.max_line_width or 42))
    return [Timed(segment["start"], segment["end"], text)]


def fill(words: Iterable[Timed], width: int | None, count: int | None) -> Iterator[list[list[Timed]]]:
    """Fills each line with as many words as fit, and each cue with `count` lines."""
    lines: list[list[Timed]] = []
    for word in words:
        line = lines[-1] if lines else []
        too_wide = width and len("".join(w.text for w in (*line, word)).lstrip()) > width
        paused = line and count and word.start - line[-1].start > LONG_PAUSE
        if line and not (too_wide or paused):
            line.append(word)
            continue
        if paused or len(lines) == count:
            yield lines
            lines = []
        lines.append([word])
    if lines:
        yield lines


def displays(cue: Cue, highlight: bool) -> Iterator[Timed]:
    """The cue's text. To highlight, it comes again for each word, marked, and plain between words."""
    words = [word for line in cue.lines for word in line]
    texts = [w.text if i else "\n" + w.text.lstrip() for line in cue.lines for i, w in enumerate(line)]
    texts[0], shown = texts[0].lstrip(), cue.start
    for i, word in enumerate(words if highlight else []):
        start, end = max(word.start, shown), min(word.end, cue.end)
        if end - start < 0.001:
            continue
        if start - shown >= 0.001:
            yield Timed(shown, start, cue.label + "".join(texts))
        marked = re.sub(r"^(\s*)(.*)", rf"\1{MARK}\2{UNMARK}", texts[i])
        yield Timed(start, end, "".join([cue.label, *texts[:i], marked, *texts[i + 1 :]]))
        shown = end
    if cue.end - shown >= 0.001 or shown == cue.start:
        yield Timed(shown, cue.end, cue.label + "".join(texts))
