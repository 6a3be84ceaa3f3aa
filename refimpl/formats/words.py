"""A segment's text, cut wherever a line may break, with a time for each piece."""

import re
import zlib
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any, NamedTuple, TypeAlias

SegmentDict: TypeAlias = Mapping[str, Any]  # a `Segment`, or a plain dictionary that a user put in its place
CONTROLS = r"\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff"
# Scripts with no spaces between words: Thai to Burmese, Khmer, Chinese and Japanese.
UNSPACED = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uff00-\uffef\U00020000-\U0003ffff]")
# ICU's rules. The first keeps whole the words of those scripts, and a Japanese word with its particles.
PHRASES, CHARACTERS = "ja@lb=strict;lw=phrase", "ja@lb=strict"
MAX_SECONDS = 7.0  # of a cue
SLOWEST = 0.3  # seconds for each character, where times must be estimated


class Timed(NamedTuple):
    start: float
    end: float
    text: str


def one_line(text: str) -> str:
    return re.sub(f"(?<! ) *[{CONTROLS}][ {CONTROLS}]*", " ", text)


def checksum(text: str) -> int:
    return zlib.crc32("".join(one_line(text).split()).encode())


def joined_words(segment: SegmentDict) -> str:
    return "".join(word["word"] for word in segment.get("words") or [])


def text_of(segment: SegmentDict) -> str:
    """The segment's text, unless its checksum shows that only its words can have been corrected."""
    text, words = segment["text"], joined_words(segment)
    return one_line(words if words and checksum(text) == segment.get("checksum") != checksum(words) else text)


def label(segment: SegmentDict) -> str:
    return "" if segment.get("channel") is None else f"[ch{int(segment['channel'])}] "


def timed_pieces(segment: SegmentDict, width: int) -> Iterator[Timed]:
    """Like Whisper's words, each piece starts with the space before it."""
    text = " ".join(filter(None, text_of(segment).split(" "))).strip()
    times, done = character_times(segment, "".join(text.split())), 0
    for piece in split(text, width):
        if count := len("".join(piece.split())):
            spaced = not done and (segment["text"].startswith(" ") or not UNSPACED.search(piece))
            yield Timed(times[done][0], times[done + count - 1][1], " " * spaced + piece)
            done += count


def split(text: str, width: int) -> list[str]:
    """What belongs together stays together, unless it is wider than a line. A word is never cut."""
    from icu4py.breakers import LineBreaker
    from wcwidth import wcswidth

    pieces = [""]
    for phrase in LineBreaker(text, PHRASES):
        for part in LineBreaker(phrase, CHARACTERS) if wcswidth(phrase) > width else [phrase]:
            if pieces[-1].endswith(" "):
                pieces[-1:] = pieces[-1][:-1], " " + part
            elif UNSPACED.search(pieces[-1][-2:] + part[:2]):
                pieces.append(part)
            else:  # Unicode would allow a break after a hyphen or a slash, or between Korean syllables
                pieces[-1] += part
    return [part for p in pieces for part in (re.findall(" ?[^ ]+", p) if wcswidth(p) > width else [p])]


def character_times(segment: SegmentDict, characters: str) -> list[tuple[float, float]]:
    """The start and end of each character, from the times of the words or else at an even pace."""
    words = segment.get("words")
    if not one_line(joined_words(segment)).strip():
        end = min(segment["end"], segment["start"] + max(MAX_SECONDS, SLOWEST * len(characters)))
        words = [{"word": characters, "start": segment["start"], "end": end}]
    spoken, times = "", []
    for word in words or []:
        letters = "".join(one_line(word["word"]).split())
        pace = (word["end"] - word["start"]) / max(len(letters), 1)
        times += [(word["start"] + i * pace, word["start"] + (i + 1) * pace) for i in range(len(letters))]
        spoken += letters
    if spoken == characters:
        return times
    # The text was corrected: new characters take the times of those that they replace.
    changes = SequenceMatcher(None, spoken, characters, autojunk=False).get_opcodes()
    places = (a + i * (b - a) // (d - c) for _, a, b, c, d in changes for i in range(d - c))
    return [times[min(place, len(times) - 1)] for place in places]
