"""A table of intervals, as people type it or a spreadsheet saves it. One that is ambiguous is refused."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..errors import InputError
from ..output import cell as guarded

Line = tuple[str, list[str]]  # where it stands, for messages, and its cells
DELIMITERS = "\t;,| "
NAMES = {  # the earlier name wins
    "start": ("start", "onset", "begin", "tmin", "xmin", "from"),
    "end": ("end", "offset", "stop", "tmax", "xmax", "finish", "to"),
    "duration": ("duration", "dur"),
    "label": ("label", "word", "phone", "phoneme", "text", "trialtype", "name", "annotation"),
}
UNITS = dict.fromkeys(("s", "sec", "secs", "seconds", "ssmsec", "hhmmssms"), 1)  # the last two are ELAN's
UNITS |= dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1000)
HEADING = re.compile(
    rf"(?:word|phone|time|t)??({'|'.join(sum(NAMES.values(), ()))})(?:time)?(?:in)?({'|'.join(UNITS)})?"
)
TIME = re.compile(rf"((?:\d+:){{0,2}})([-+]?[\d.,]*\d[.,]?(?:e[-+]?\d+)?)({'|'.join(UNITS)})?")
GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 1,234 may be one thousand and more, or one and a bit
ADD_HEADER = "add a header that names start, end and label"


class Row(NamedTuple):
    where: str
    start: float
    end: float
    label: str | None = None


class Column(NamedTuple):
    place: int
    per_second: int = 1


def read_table(text: str, path: object) -> tuple[list[Row], bool]:
    """The rows, and whether they look like our own TSV, whose whole numbers are milliseconds."""
    splits = {delimiter: split(text, delimiter, path) for delimiter in DELIMITERS}
    delimiter = max(splits, key=lambda d: sum(is_header(c) or is_data(c) for _, c in splits[d][:200]))
    header, lines = below_titles(splits[delimiter], path)
    columns = named(header) if header else unnamed(lines)
    units = {place: UNITS.get(bare(cell)) for place, cell in enumerate(lines[0][1])}
    if units.get(columns["start"].place) and lines[1:]:  # a second header row
        columns = {role: Column(c.place, units.get(c.place) or c.per_second) for role, c in columns.items()}
        lines = lines[1:]
    width = len(header) or 3
    for where, cells in lines:
        if delimiter == " " and "label" in columns and columns["label"].place == width - 1:
            cells[width - 1 :] = [" ".join(cells[width - 1 :])]  # the label is the rest of the line
        if any(cells[width:]):
            advice = "is a quote missing?" if header else ADD_HEADER
            raise InputError(f"{where}: {len(cells)} cells, where at most {width} are expected; {advice}")
        cells += [""] * (width - len(cells))
    pair = columns["start"], columns.get("end") or columns["duration"]
    decimal = decimal_mark((cells[column.place] for _, cells in lines for column in pair), delimiter)
    worded = (i for i in range(width) if any(c[i] not in ("", "n/a") and not as_time(c[i]) for _, c in lines))
    place = columns["label"].place if "label" in columns else next(worded, None)
    is_ours = (delimiter, header) == ("\t", ["start", "end", "text"])
    rows = []
    for where, cells in lines:
        if "end" not in columns and cells[pair[1].place].lower() == "n/a":  # a BIDS event of unknown length
            cells[pair[1].place] = "0"
        start, end = (seconds(cells[c.place], c.per_second, decimal, where) for c in pair)
        label = None if place is None else cells[place]
        label = label[1:] if is_ours and label and guarded(label[1:]) == label else label
        rows.append(Row(where, start, end if "end" in columns else round(start + end, 9), label))
    return rows, is_ours and all((cells[0] + cells[1]).isdigit() for _, cells in lines)


def split(text: str, delimiter: str, path: object) -> list[Line]:
    """The lines that are neither empty nor comments.

    Audacity and Praat do not quote, so a label may open a quotation that no row, or a later row, closes.
    """
    records = [(n, line.split(delimiter)) for n, line in enumerate(text.split("\n"), 1)]
    with suppress(csv.Error):
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        quoted = [(reader.line_num, cells) for cells in reader]
        long = (cell.replace("\n", delimiter) for _, cells in quoted for cell in cells if "\n" in cell)
        records = records if any(is_data(cell.split(delimiter)) for cell in long) else quoted
    lines = ((n, [cell.strip() for cell in cells if cell or delimiter != " "]) for n, cells in records)
    # Audacity writes a label's frequency range on a line that starts with a backslash.
    lines = ((n, cells) for n, cells in lines if any(cells) and cells[0] != "\\")
    return [(f"{path}, line {n}", cells) for n, cells in lines if any(cells[1:]) or cells[0][0] != "#"]


def is_data(cells: Sequence[str]) -> bool:
    return sum(as_time(cell.strip()) is not None for cell in cells) >= 2


def is_header(cells: Sequence[str]) -> bool:
    roles = named(cells)
    return "start" in roles and ("end" in roles or "duration" in roles) and not is_data(cells)


def below_titles(lines: list[Line], path: object) -> tuple[list[str], list[Line]]:
    """The header, which is empty if there is none, and the lines of intervals."""
    for i, (_, header) in enumerate(lines):
        if is_header(header):
            if not (below := [line for line in lines[i:] if line[1] != header]):
                raise InputError(f"{path}: there are no intervals below the header")
            return header, below
    for i, (where, cells) in enumerate(lines):
        if is_data(cells) and cells[0] != "#":
            return [], lines[i:]
        is_title = cells[0] == "#" or not (any(cells[1:]) or as_time(cells[0]))
        if not is_title and any(is_data(cells) for _, cells in lines[i + 1 : i + 2]):
            raise InputError(f"{where}: expected two times, or columns named start and end")
    raise InputError(f"{path}: no intervals found; expected columns named start and end, in seconds")


def bare(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()


def named(header: Sequence[str]) -> dict[str, Column]:
    """The role of each heading such as "Start", "onset_ms" or "End Time (s)"."""
    found: dict[str, Column] = {}
    for place, cell in enumerate(header):
        if match := HEADING.fullmatch(bare(cell)):
            found.setdefault(match[1], Column(place, UNITS.get(match[2], 1)))
    return {role: found[name] for role, names in NAMES.items() for name in reversed(names) if name in found}


def unnamed(lines: Sequence[Line]) -> dict[str, Column]:
    """With no header, a row is a start and an end, with perhaps a label after them or before them."""
    where, cells = lines[0]
    if all(len(cells) > 2 and all(map(as_time, cells[:3])) for _, cells in lines):
        raise InputError(f"{where}: 3 columns hold numbers; {ADD_HEADER}")
    roles = ("start", "end", "label") if is_data(cells[:2]) else ("label", "start", "end")
    if not is_data(cells[:2]) and not is_data(cells[1:3]):
        raise InputError(f"{where}: it is not clear which cells are the times; {ADD_HEADER}")
    return {role: Column(i) for i, role in enumerate(roles) if any(any(c[i : i + 1]) for _, c in lines)}


def as_time(cell: str) -> re.Match[str] | None:
    """Hours and minutes, the number, and its unit."""
    cell = unicodedata.normalize("NFKC", cell).lower()
    return TIME.fullmatch(re.sub(r"(?<=\d)[\s'’](?=\d{3}\b|[a-z])", "", cell))


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The mark that the file's unambiguous numbers use; None if they use both."""
    numbers = [match[2] for cell in cells if (match := as_time(cell))]
    marks = {mark for n in numbers if not GROUPED.fullmatch(n) for mark in re.findall("[.,]", n)[-1:]}
    if not marks and not any("," in n for n in numbers):
        return "."
    marks = marks or ({","} if delimiter == ";" and not any("." in n for n in numbers) else set())
    return marks.pop() if len(marks) == 1 else None


def seconds(cell: str, per_second: int, decimal: str | None, where: str) -> float:
    bad = InputError(f"{where}: {cell!r} is not a time; write seconds, such as 12.5, or h:mm:ss")
    if not (match := as_time(cell)):
        raise bad
    clock, number, unit = match.groups()
    marks = re.findall("[.,]", number)
    if not clock and GROUPED.fullmatch(number) and marks != [decimal]:
        if decimal is None and marks == [","]:
            raise InputError(
                f"{where}: {cell!r} may be thousands or a decimal; write it with a point or none"
            )
        number = number if decimal is None else number.replace(marks[0], "")
    elif len(set(marks)) == 2:
        number = number.replace(marks[0], "")
    try:
        value = float(number.replace(",", "."))
    except ValueError:
        raise bad from None
    if clock:
        return value + sum(int(part) * 60**i for i, part in enumerate(reversed(clock.split(":")[:-1]), 1))
    return value / UNITS.get(unit, per_second)
