"""Typeset subtitles. texts.json holds one talk, written for these tests, in five languages."""

import html
import json
import re
import runpy
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from wcwidth import wcswidth

from refimpl.transcript import Segment, Transcript, Word

TEXTS = json.loads(Path(__file__).with_name("texts.json").read_text("utf-8"))
BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "subtitles.py"))


def segment(start, end, text, words=None, channel=None):
    return Segment(0, 0, start, end, text, [], 0.0, 0.0, 1.0, 0.0, words, channel=channel)


def cues(*segments, duration=0.0, **layout):
    text = Transcript("", list(segments), duration=duration).render("vtt", **layout)
    blocks = [block.split("\n", 1) for block in text.split("\n\n")[1:-1]]
    found = [(*map(seconds, times.split(" --> ")), html.unescape(text)) for times, text in blocks]
    return found


def seconds(clock):
    return round(60 * int(clock[:2]) + float(clock[3:]), 3)


@pytest.mark.parametrize("timed", [True, False], ids=["word times", "no word times"])
@pytest.mark.parametrize("language", TEXTS)
def test_a_talk_is_ready_to_publish(language, timed):
    result = BENCHMARK["recited"](TEXTS[language])
    for item in result.segments:
        item.words = item.words if timed else None
    figures, found = BENCHMARK["measure"](result.render("srt")), cues(*result.segments)
    assert figures["fit"] == figures["5/6 s"] == figures["cues"] > 9
    assert figures["stranded"] == 0 and figures["20 a second"] >= 0.9 * figures["cues"]
    assert all(b[0] - a[1] > 0.08 for a, b in pairwise(found))
    lines = [line for *_, text in found for line in text.split("\n")]
    assert ("" if language in ("ja", "zh") else " ").join(lines) == TEXTS[language]
    assert not [line for line in lines if re.match("[ーっゃゅょッャュョェ、。，？」”?!:»]", line)]
    assert not [line for line in lines if line.endswith(("「", "“", "«", "Dr.", "M."))]


@pytest.mark.parametrize(
    ("text", "width", "lines"),
    [
        ("c'est peut-être vrai", 8, ["c'est", "peut-être", "vrai"]),
        ("新しいコンピューターを買った", 20, ["新しい", "コンピューターを", "買った"]),
        ("我们需要传感器", 6, ["我们", "需要", "传感器"]),
        ("한국어는 띄어쓰기를 합니다", 12, ["한국어는", "띄어쓰기를", "합니다"]),
        ("ภาษาไทยเป็นภาษา", 4, ["ภาษา", "ไทย", "เป็น", "ภาษา"]),
    ],
)
def test_a_word_is_never_cut(text, width, lines):
    assert [
        line for *_, cue in cues(segment(0, 6, text), max_line_width=width) for line in cue.split("\n")
    ] == lines


def test_sentences_and_clauses_come_before_full_lines():
    text = " We left at dawn and walked all day. When we came to the river, the ferry had already gone."
    assert [cue for *_, cue in cues(segment(0, 6.5, text))] == [
        "We left at dawn and walked all day.",
        "When we came to the river,\nthe ferry had already gone.",
    ]


def test_a_cue_takes_the_time_that_silence_allows():
    brief, fast = segment(1, 1.2, " Yes."), segment(10, 11, " Thirty characters, read fast.")
    assert cues(brief) == [(1, 1.834, "Yes.")]
    assert cues(fast)[0][:2] == (10, 11.5)
    assert cues(fast, duration=11.25)[0][:2] == (9.75, 11.25)
    assert cues(segment(0, 30, " Thank you.")) == [(0, 7, "Thank you.")]
    assert cues(segment(0, 0.3, " Yes."), segment(0.3, 0.6, "No.")) == [(0, 0.834, "Yes. No.")]


def test_the_options_change_the_limits():
    talk = segment(0, 6, " one two three four five six")
    assert [text for *_, text in cues(talk, max_line_width=14, max_line_count=1)] == [
        "one two three",
        "four five six",
    ]
    assert [text for *_, text in cues(talk, max_words_per_line=3)] == ["one two three", "four five six"]
    assert cues(talk, max_words_per_line=3, max_line_count=2) == [(0, 6, "one two three\nfour five six")]


def test_channels_are_labelled_and_overlap_only_while_both_speak():
    talk = segment(0, 4, " I was saying", channel=0), segment(1, 1.2, " Oh!", channel=1)
    talk += segment(4.1, 4.3, " Go on.", channel=1), segment(4.9, 6, " Well.", channel=0)
    assert cues(*talk) == [
        (0, 4, "[ch0] I was saying"),
        (1, 1.834, "[ch1] Oh!"),
        (4.084, 4.816, "[ch1] Go on."),
        (4.9, 6, "[ch0] Well."),
    ]
    assert cues(*talk, cue_per_segment=True)[1] == (1, 1.2, "[ch1] Oh!")
    assert Transcript("", list(talk)).render("txt").splitlines()[:2] == ["[ch0] I was saying", "[ch1] Oh!"]
    assert "1000\t1200\t[ch1] Oh!" in Transcript("", list(talk)).render("tsv")


PARTS = st.sampled_from([*"ab語のー。.,!?)«-' <&\t\n\x01\u00a0\u3000😀\u0301ก", " word", " Dr.", "x" * 50])
TIMES = st.floats(0, 40)
WORDS = st.lists(
    st.builds(Word, st.lists(PARTS, max_size=5).map("".join), TIMES, TIMES, st.just(1)), max_size=12
)


@st.composite
def any_segment(draw):
    words = draw(WORDS)
    text = draw(st.just("".join(word.word for word in words)) | st.text(max_size=60))
    return segment(
        draw(TIMES), draw(TIMES), text, draw(st.sampled_from([words, None])), draw(st.integers(0, 1))
    )


def letters(text):
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]", "", text)


@given(st.lists(any_segment(), max_size=5), st.integers(7, 42), st.integers(1, 3), st.booleans())
def test_no_text_is_lost_or_reordered_whatever_the_times(segments, width, count, per_segment):
    found = cues(*segments, max_line_width=width, max_line_count=count, cue_per_segment=per_segment)
    assert [start for start, *_ in found] == sorted(start for start, *_ in found)
    for channel in (0, 1):
        own = [cue for cue in found if cue[2].startswith(f"[ch{channel}] ")]
        wanted = "".join(item.text for item in segments if item.channel == channel)
        assert letters("".join(text[6:] for *_, text in own)) == letters(wanted)
        assert all(a[1] <= b[0] for a, b in pairwise(own))
    for start, end, text in found:
        lines = text[6:].split("\n")
        assert start < end and len(lines) <= count and all(line.strip() for line in lines)
        assert per_segment or end - start < 7.0005
        assert per_segment or all(wcswidth(line) <= width - 6 or " " not in line for line in lines)


@pytest.mark.parametrize("width", [None, 30])
@pytest.mark.parametrize("count", [None, 2])
@pytest.mark.parametrize("words", [None, 4])
@pytest.mark.parametrize("highlight", [False, True])
def test_a_sequential_transcript_is_written_as_openai_whisper_writes_it(
    width, count, words, highlight, tmp_path
):
    utils = pytest.importorskip("whisper.utils")
    layout = {"max_line_width": width, "max_line_count": count, "max_words_per_line": words}
    layout["highlight_words"] = highlight
    result = BENCHMARK["recited"](TEXTS["fr"])
    result.sequential = True
    utils.get_writer("all", str(tmp_path))(result, "talk.wav", layout)
    for kind in ("txt", "srt", "vtt", "tsv"):
        assert (tmp_path / f"talk.{kind}").read_text("utf-8") == result.render(kind, **layout)
    assert json.loads((tmp_path / "talk.json").read_text()) == result
