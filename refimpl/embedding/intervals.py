"""Intervals to pool over: rows of (start, end[, label]), a transcript, subtitles, a TextGrid or a table."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ..arrayfiles import reading
from ..errors import InputError
from ..formats.words import text_of
from ..transcript import load_transcript
from .tables import Row, read_table

IntervalsInput: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Sequence[float | str]]
Tier: TypeAlias = tuple[str, list[tuple[float, float, str]]]  # its name, and its labelled intervals


class Intervals(NamedTuple):
    rows: list[Row]
    may_be_milliseconds: bool = False  # a table that is laid out like our own TSV


def as_intervals(given: Any, tier: str | None = None) -> Intervals:
    """`tier` is one of a TextGrid's tiers, or a transcript's "words" or "segments"."""
    name = os.fsdecode(given) if isinstance(given, str | os.PathLike) else "intervals"
    with reading(name, "damaged, or not intervals of a start and an end"):
        found = given if isinstance(given, Intervals) else parse(given, tier, name)
    if not found.rows:
        raise InputError(f"{name}: no intervals found")
    for where, start, end, _ in found.rows:
        if not 0 <= start <= end < math.inf:
            raise InputError(f"{where}: an interval needs 0 <= start <= end, not {start:g} to {end:g}")
    return found


def parse(given: Any, tier: str | None, name: str) -> Intervals:
    suffix = Path(name).suffix.lower()
    given = load_transcript(name) if suffix == ".json" else given
    if isinstance(given, Mapping) or suffix == ".textgrid":
        tiers = transcript_tiers(given) if isinstance(given, Mapping) else textgrid_tiers(read_text(name))
        tier = tier or (tiers[0][0] if len(tiers) == 1 else "words")
        if len(matches := [rows for own, rows in tiers if own == tier]) != 1:
            raise InputError(f"{name}: set tier to just one of {', '.join(repr(own) for own, _ in tiers)}")
        return numbered(matches[0], f"{name}: {tier}")
    if tier:
        raise InputError(f"{name}: tier is for intervals from a TextGrid or a transcript")
    if suffix == ".srt":
        return numbered(cues(read_text(name)), f"{name}: cues")
    is_file = isinstance(given, str | os.PathLike)
    return Intervals(*read_table(read_text(name), name)) if is_file else numbered(given, name)


def read_text(path: str) -> str:
    """Unicode only. A table's few letters cannot tell code pages apart, so a guess would garble labels."""
    try:
        return Path(path).read_text(json.detect_encoding(Path(path).read_bytes()))
    except UnicodeError as error:
        advice = 'save it as UTF-8 text (in a spreadsheet, as "CSV UTF-8")'
        raise InputError(f"{path}: not text in UTF-8 or UTF-16; {advice}") from error


def numbered(rows: Iterable[Any], name: str) -> Intervals:
    triples = ((float(start), float(end), str(rest[0]) if rest else None) for start, end, *rest in rows)
    return Intervals([Row(f"{name}[{i}]", *triple) for i, triple in enumerate(triples)])


def transcript_tiers(transcript: Mapping[str, Any]) -> list[Tier]:
    segments = transcript["segments"]
    words = [(w["start"], w["end"], w["word"].strip()) for s in segments for w in s.get("words") or ()]
    texts = [(s["start"], s["end"], text_of(s).strip()) for s in segments]
    return [("segments", texts), ("words", words)] if words else [("segments", texts)]


def textgrid_tiers(text: str) -> list[Tier]:
    """Intervals with no label are left out, and a point is an interval of no length."""
    from praatio.utilities.textgrid_io import parseTextgridStr

    tiers = parseTextgridStr(text + "\n")["tiers"]  # it would drop a last line that has no end
    return [(tier["name"], [(e[0], e[-2], e[-1]) for e in tier["entries"]]) for tier in tiers]


def cues(text: str) -> list[tuple[float, float, str]]:
    from pysubs2 import SSAFile

    events = SSAFile.from_string(text, "srt", keep_html_tags=True)
    if len(events) != len(re.findall(r"^\s*\d+:\d.*-->", text, re.MULTILINE)):  # it would take them for text
        raise ValueError("a cue's times cannot be read")
    # Line breaks become spaces, and the word joiners that guard our own subtitles' text are dropped.
    labels = (" ".join(e.text.replace("\\N", " ").replace("\u2060", "").split()) for e in events)
    return [(e.start / 1000, e.end / 1000, label) for e, label in zip(events, labels)]
