import csv
import html
import io
import json
import re

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refimpl import InputError
from refimpl.formats.cues import Layout
from refimpl.formats.writers import srt
from refimpl.transcript import Segment, Transcript, Word

AWKWARD = [
    '"Open quote',
    "a --> b ---> c",
    "<b>x</b> & y < z, &lt;",
    "tab\there",
    "two\n\nlines",
    r"{\an8}\N",
]


def segment(start, end, text, words=None):
    return Segment(0, 0, start, end, text, [1], 0.0, -0.1, 1.0, 0.0, words)


def said(start, *words):
    """Each word takes 0.4 s of its half second."""
    timed = [Word(word, start + i / 2, start + i / 2 + 0.4, 1.0) for i, word in enumerate(words)]
    return segment(start, timed[-1].end, "".join(words), timed)


def transcript(*segments):
    return Transcript("".join(s.text for s in segments), list(segments), "en")


def cues(result, **layout):
    layout = {"cue_per_segment": True} | layout
    blocks = [block.split("\n", 1) for block in result.render("vtt", **layout).split("\n\n")[1:-1]]
    return [(*(float(time[3:]) for time in times.split(" --> ")), text) for times, text in blocks]


def played(text):
    """The text of each cue, as FFmpeg's subtitle reader understands it."""
    with av.open(io.BytesIO(text.encode())) as container:
        packets = [packet for packet in container.demux() if packet.size]
        return [packet.decode()[0].ass.decode().split(",", 8)[8] for packet in packets]


PLAIN = transcript(segment(0, 1.5, " Hello."), segment(2, 2, ""), segment(3599.9996, 3661.25, " 你好。"))
TWO = transcript(said(0, " one", " two", " three"), said(1.5, " four", " five"), said(9, " six"))


def test_the_five_formats():
    assert PLAIN.render("txt") == "Hello.\n你好。\n"
    assert PLAIN.render("tsv") == "start\tend\ttext\n0\t1500\tHello.\n3600000\t3661250\t你好。\n"
    assert PLAIN.render("srt", cue_per_segment=True) == (
        "1\n00:00:00,000 --> 00:00:01,500\nHello.\n\n2\n01:00:00,000 --> 01:01:01,250\n你好。\n\n"
    )
    assert PLAIN.render("vtt", cue_per_segment=True) == (
        "WEBVTT\n\n00:00.000 --> 00:01.500\nHello.\n\n01:00:00.000 --> 01:01:01.250\n你好。\n\n"
    )
    result = json.loads(PLAIN.render("json"))
    assert list(result) == ["text", "segments", "language", "duration"] and "你好" in PLAIN.render("json")
    assert " ".join(result["segments"][0]) == (
        "id seek start end text tokens temperature avg_logprob compression_ratio no_speech_prob"
        " language channel"
    )
    assert TWO["segments"][2]["words"] == [{"word": " six", "start": 9, "end": 9.4, "probability": 1}]


def test_an_empty_transcript():
    texts = [Transcript("").render(format) for format in ("txt", "srt", "vtt", "tsv")]
    assert texts == ["", "", "WEBVTT\n\n", "start\tend\ttext\n"]


def test_json_is_strict():
    odd = segment(np.float32(1), 2, "a")
    odd.avg_logprob = -np.inf
    assert '"start": 1.0' in transcript(odd).render("json")
    assert '"avg_logprob": null' in transcript(odd).render("json")


def test_text_stays_text():
    result = transcript(*(segment(i, i + 1, text) for i, text in enumerate(AWKWARD)))
    result.sequential = True
    expected = [" ".join(text.split()) for text in AWKWARD]
    assert result.render("txt").splitlines() == expected
    assert [row[2] for row in csv.reader(io.StringIO(result.render("tsv")), "excel-tab")][1:] == expected
    assert [html.unescape(text) for *_, text in cues(result)] == expected
    assert [text.replace("\u2060", "") for text in played(result.render("srt"))] == expected
    assert played(result.render("vtt"))[:5] == expected[:5]
    assert result.render("srt").count("-->") == result.render("vtt").count("-->") == len(AWKWARD)


def test_no_cell_is_a_formula():
    texts = ["=1+1", "+x", "- Yes.", "@home", "-2+3", "-5", "+3.25", "a=b"]
    table = transcript(*(segment(0, 1, text) for text in texts)).render("tsv")
    cells = [row.split("\t")[2] for row in table.splitlines()[1:]]
    assert cells == ["'=1+1", "'+x", "'- Yes.", "'@home", "'-2+3", "-5", "+3.25", "a=b"]


def test_width_wraps_within_segments():
    assert cues(TWO, max_line_width=8) == [
        (0, 1.4, "one two\nthree"),
        (1.5, 2.4, "four\nfive"),
        (9, 9.4, "six"),
    ]


def test_width_and_count_fill_cues_but_not_across_a_pause():
    expected = [(0, 1.9, "one two\nthree four"), (2, 2.4, "five"), (9, 9.4, "six")]
    assert cues(TWO, max_line_width=10, max_line_count=2) == expected


def test_words_per_line():
    assert [text for *_, text in cues(TWO, max_words_per_line=2)] == ["one two", "three", "four five", "six"]


def test_highlighting():
    assert cues(transcript(said(1, " a<b", " c")), highlight_words=True, max_line_width=3) == [
        (1, 1.4, "<u>a&lt;b</u>\nc"),
        (1.4, 1.5, "a&lt;b\nc"),
        (1.5, 1.9, "a&lt;b\n<u>c</u>"),
    ]
    assert played(transcript(said(0, " a")).render("srt", highlight_words=True))[:1] == [r"{\u1}a{\u0}"]


def test_lines_without_word_times():
    assert cues(transcript(segment(0, 6, " abc def")), max_words_per_line=1) == [(0, 3, "abc"), (3, 6, "def")]
    japanese = transcript(segment(0, 6, "今日は、「晴れ」です。OK"))
    assert cues(japanese, max_line_width=4) == [(0, 6, "今日は、\n「晴れ」\nです。\nOK")]


@given(
    st.lists(st.lists(st.text("ab語 <>&-\t\n\x01", max_size=6), min_size=1, max_size=8), max_size=4),
    st.integers(6, 20),
    st.integers(1, 3),
    st.booleans(),
)
def test_any_words_are_kept_within_the_limits(texts, width, count, timed):
    segments = [said(4 * i, *words) for i, words in enumerate(texts)]
    if not timed:
        segments = [segment(s.start, s.end, s.text) for s in segments]
    result = transcript(*segments)
    found = cues(result, max_line_width=width, max_line_count=count)
    lines = [html.unescape(text).split("\n") for *_, text in found]
    assert all(len(cue) <= count and all(line.strip() for line in cue) for cue in lines)
    assert not timed or all(len(line) <= width for cue in lines for line in cue)
    assert re.sub(r"\s", "", "".join(map("".join, lines))) == re.sub(r"[\s\x01]", "", result.text)
    times = [time for start, end, _ in found for time in (start, end)]
    assert times == sorted(times)


def test_a_cue_comes_before_the_next_segment_is_asked_for():
    segments = iter(TWO.segments)
    assert "one two three" in next(srt(segments, Layout(cue_per_segment=True)))
    assert len(list(segments)) == 2


def test_save_goes_by_suffix_in_utf8(tmp_path):
    PLAIN.save(tmp_path / "a.SRT", max_line_width=40)
    assert (tmp_path / "a.SRT").read_bytes() == PLAIN.render("srt").encode()


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("a.doc", {}),
        ("a.srt", {"max_line_width": 0}),
        ("a.srt", {"highlight_words": True}),
    ],
)
def test_refusals_leave_no_file(name, layout, tmp_path):
    with pytest.raises(InputError):
        PLAIN.save(tmp_path / name, **layout)
    assert not list(tmp_path.iterdir())
