"""Intervals to pool over: rows of (start, end[, label]), a transcript, subtitles, a TextGrid or a table."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ..errors import InputError
from ..formats.words import text_of
from ..transcript import load_transcript
from .tables import Row, read_table

IntervalsInput: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Sequence[float | str]]


class Intervals(NamedTuple):
    rows: list[Row]
    may_be_milliseconds: bool = False  # a table that is laid out like our own TSV


def as_intervals(given: Any, tier: str | None = None) -> Intervals:
    """`tier` is one of a TextGrid's tiers, or a transcript's "words" or "segments"."""
    if isinstance(given, Intervals):
        return given
    is_file = isinstance(given, str | os.PathLike)
    name, suffix = (given, Path(given).suffix.lower()) if is_file else ("intervals", None)
    try:
        if suffix == ".textgrid":
            found = Intervals(one_tier(textgrid_tiers(read_text(given)), tier, name))
        elif suffix == ".json" or isinstance(given, Mapping):
            found = Intervals(
                one_tier(transcript_tiers(load_transcript(given) if is_file else given), tier, name)
            )
        elif tier is not None:
            raise InputError(f"{name}: tier is for intervals from a TextGrid or a transcript")
        elif is_file and suffix != ".srt":
            found = Intervals(*read_table(read_text(given), name))
        else:
            found = Intervals(
                numbered(cues(read_text(given)), f"{name}, cue") if is_file else numbered(given, name)
            )
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from error
    except Exception as error:  # the parsers raise many types
        kind = (
            f"a whole {suffix} file" if is_file else "a file, a transcript, or rows of (start, end[, label])"
        )
        raise InputError(f"{name}: expected {kind} ({error})") from error
    if not found.rows:
        raise InputError(f"{name}: no intervals found")
    for where, start, end, _ in found.rows:
        if not 0 <= start <= end < math.inf:
            raise InputError(f"{where}: an interval needs 0 <= start <= end, not {start:g} to {end:g}")
    return found


def read_text(path: str | os.PathLike[str]) -> str:
    """Unicode only. A table's few letters cannot tell code pages apart, so a guess would garble labels."""
    try:
        return Path(path).read_text(json.detect_encoding(Path(path).read_bytes()))
    except UnicodeError as error:
        advice = 'save it as UTF-8 text (in a spreadsheet, as "CSV UTF-8")'
        raise InputError(f"{path}: not text in UTF-8 or UTF-16; {advice}") from error


def numbered(rows: Iterable[Any], name: str) -> list[Row]:
    return [
        Row(f"{name}[{i}]", float(a), float(b), *map(str, rest[:1])) for i, (a, b, *rest) in enumerate(rows)
    ]


def one_tier(tiers: list[tuple[str, list[Any]]], tier: str | None, name: str) -> list[Row]:
    """By default the only tier, or else the one named words."""
    tier = (tiers[0][0] if len(tiers) == 1 else "words") if tier is None else tier
    if len(matches := [rows for own, rows in tiers if own == tier]) != 1:
        raise InputError(f"{name}: set tier to just one of {', '.join(repr(own) for own, _ in tiers)}")
    return numbered(matches[0], f"{name}: {tier}")


def transcript_tiers(transcript: Mapping[str, Any]) -> list[tuple[str, list[Any]]]:
    segments = [(s["start"], s["end"], text_of(s).strip()) for s in transcript["segments"]]
    words = [
        (w["start"], w["end"], w["word"].strip())
        for s in transcript["segments"]
        for w in s.get("words") or ()
    ]
    return [("segments", segments), ("words", words)] if words else [("segments", segments)]


def textgrid_tiers(text: str) -> list[tuple[str, list[Any]]]:
    """Intervals with no label are left out, and a point is an interval of no length."""
    from praatio.utilities.textgrid_io import parseTextgridStr

    tiers = parseTextgridStr(text + "\n")["tiers"]  # it would drop a last line that has no end
    return [(tier["name"], [(e[0], e[-2], e[-1]) for e in tier["entries"]]) for tier in tiers]


def cues(text: str) -> list[tuple[float, float, str]]:
    from pysubs2 import SSAFile

    events = SSAFile.from_string(text, "srt", keep_html_tags=True)
    # Our subtitles guard their text with word joiners.
    return [(e.start / 1000, e.end / 1000, e.text.replace("\\N", " ").replace("\u2060", "")) for e in events]
