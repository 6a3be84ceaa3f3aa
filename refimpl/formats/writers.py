"""Each writer yields its text piece by piece, so that it can be printed while segments still arrive."""

import html
import re
from collections.abc import Callable, Iterable, Iterator

from ..output import cell
from .cues import MARK, UNMARK, Layout, by_segment, displays, typeset
from .words import SegmentDict, label, text_of

# SubRip has no escapes. An invisible word joiner keeps players from taking text for an arrow or a tag.
SRT_SYNTAX = re.compile(r"--(?=>)|<(?=[A-Za-z/]|[^<]*>)|\{(?=\\|[A-Za-z]:)|\\(?=[Nnh])")


def clock(milliseconds: int, point: str = ".", always_hours: bool = False) -> str:
    minutes, rest = divmod(milliseconds, 60_000)
    hours = f"{minutes // 60:02}:" if always_hours or minutes >= 60 else ""
    return f"{hours}{minutes % 60:02}:{rest // 1000:02}{point}{rest % 1000:03}"


def spoken(segments: Iterable[SegmentDict]) -> Iterator[tuple[int, int, str]]:
    for segment in segments:
        if text := text_of(segment).strip():
            yield round(1000 * segment["start"]), round(1000 * segment["end"]), label(segment) + text


def shown(
    segments: Iterable[SegmentDict], layout: Layout, escape: Callable[[str], str]
) -> Iterator[tuple[int, int, str]]:
    """Valid cues: each has a length, and follows the one before it on its channel."""
    cues = (by_segment if layout.cue_per_segment else typeset)(segments, layout)
    parts = ((cue.label, part) for cue in cues for part in displays(cue, layout.highlight_words))
    start, ends = 0, dict[str, int]()
    for channel, part in parts if layout.cue_per_segment else sorted(parts, key=lambda pair: pair[1].start):
        start = max(round(1000 * part.start), start, ends.get(channel, 0))
        ends[channel] = max(round(1000 * part.end), start + 1)
        yield start, ends[channel], escape(part.text).replace(MARK, "<u>").replace(UNMARK, "</u>")


def txt(segments: Iterable[SegmentDict], layout: Layout) -> Iterator[str]:
    return (f"{text}\n" for _, _, text in spoken(segments))


def srt(segments: Iterable[SegmentDict], layout: Layout) -> Iterator[str]:
    timed = shown(segments, layout, lambda text: SRT_SYNTAX.sub("\\g<0>\u2060", text))
    for i, (start, end, text) in enumerate(timed, 1):
        yield f"{i}\n{clock(start, ',', True)} --> {clock(end, ',', True)}\n{text}\n\n"


def vtt(segments: Iterable[SegmentDict], layout: Layout) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for start, end, text in shown(segments, layout, lambda text: html.escape(text, quote=False)):
        yield f"{clock(start)} --> {clock(end)}\n{text}\n\n"


def tsv(segments: Iterable[SegmentDict], layout: Layout) -> Iterator[str]:
    yield "start\tend\ttext\n"
    for start, end, text in spoken(segments):
        if text.startswith('"'):  # a table reader would run on, over rows, to the next quote
            text = '"' + text.replace('"', '""') + '"'
        yield f"{start}\t{end}\t{cell(text)}\n"


WRITERS = {"txt": txt, "srt": srt, "vtt": vtt, "tsv": tsv}
