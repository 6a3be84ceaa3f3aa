"""How many subtitle cues meet the limits, for transcripts in JSON: with their word times, and without.

refimpl transcribe talk.mp3 --word-timestamps -o talk.json
python benchmarks/subtitles.py talk.json

With no argument, it measures the five texts of the tests, with simulated times.
"""

import json
import random
import re
import sys
import time
import unicodedata
from itertools import accumulate
from pathlib import Path

import refimpl
from refimpl.transcript import Segment, Transcript, Word

# Sentences and words are found here by other means than the typesetter's own.
SENTENCE_END = re.compile(r"(?<!\bMr)(?<!\bMrs)(?<!\bDr)(?<!\bM)[.!?。！？][\s»”」]*")
WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\W_][^\s\u3040-\u9fff]*")  # two wide characters count as a word


def recited(text, seed=0):
    """A transcript of `text` at 12 to 20 columns a second, in words and segments like Whisper's."""
    rng, now, words, segments = random.Random(seed), 0.0, [], []
    tokens = re.findall(
        r"[\u3040-\u9fff]{1,2}[、。，？」”]*|\s?[^\s\u3040-\u9fff][^\s'\u3040-\u9fff-]*", text
    )
    for i, token in enumerate(tokens, 1):
        end = round(now + columns(token) / rng.uniform(12, 20), 2)
        words.append(Word(token, now, end, 1.0))
        mark = token[-1] in ".,!?。、，？"
        now = round(end + rng.uniform(0, 0.6) * (mark or rng.random() < 0.05), 2)
        follows = tokens[i] if i < len(tokens) else ""
        if not follows or (end - words[0].start > 5 and (mark or re.match(r" \w", follows))):
            said = "".join(word.word for word in words)
            segments.append(Segment(len(segments), 0, words[0].start, end, said, [], 0, 0, 1, 0, words))
            words = []
    return Transcript(text, segments)


def parse(srt):
    for block in srt.split("\n\n")[:-1]:
        _, times, *lines = block.split("\n")
        start, end = (
            3600 * int(t[:2]) + 60 * int(t[3:5]) + int(t[6:].replace(",", "")) / 1000
            for t in times.split(" --> ")
        )
        yield round(end - start, 3), lines


def columns(line):
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in line)


def measure(srt):
    """The number of cues, and how many of them have each property."""
    cues = list(parse(srt))
    texts = [" ".join(lines) + " " for _, lines in cues]
    whole, stranded = "".join(texts), 0
    for at in list(accumulate(map(len, texts)))[:-1]:
        before, after = SENTENCE_END.split(whole[:at])[-1], SENTENCE_END.split(whole[at:])[0]
        counts = len(WORD.findall(before)), len(WORD.findall(after))
        stranded += counts[0] > 0 and min(counts) <= 2
    return {
        "cues": len(cues),
        "fit": sum(
            seconds <= 7 and len(lines) <= 2 and max(map(columns, lines)) <= 42 for seconds, lines in cues
        ),
        "5/6 s": sum(seconds >= 5 / 6 for seconds, _ in cues),
        "20 a second": sum(len(" ".join(lines)) <= 20 * seconds + 0.05 for seconds, lines in cues),
        "end at a mark": sum(not lines[-1][-1].isalnum() for _, lines in cues),
        "stranded": stranded,
    }


def report(name, result, **layout):
    start = time.process_time()
    srt = result.render("srt", **layout)
    spent = time.process_time() - start
    figures = ", ".join(f"{key} {count}" for key, count in measure(srt).items())
    print(f"  {name:<20} {figures}; {1000 * spent:.0f} ms of CPU time")


if __name__ == "__main__":
    texts = json.loads((Path(__file__).parents[1] / "tests/formats/texts.json").read_text("utf-8"))
    results = {path: refimpl.load_transcript(path) for path in sys.argv[1:]}
    for name, result in (results or {name: recited(text) for name, text in texts.items()}).items():
        print(name)
        report("default", result)
        report("a cue per segment", result, cue_per_segment=True)
        report("filled to 2 x 42", result, cue_per_segment=True, max_line_width=42, max_line_count=2)
        for segment in result.segments:
            segment.words = None
        report("no word times", result)
