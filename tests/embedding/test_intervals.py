import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refimpl
from refimpl import InputError
from refimpl.embedding.intervals import as_intervals
from refimpl.transcript import Segment, Transcript, Word

TIMES, LABELS = [(0.5, 1.25), (61.5, 1234.5)], ["café", "yes, well"]
TRIP = "we flew from Paris to Rome"
FORMS = {
    "plain": 'start,end,label\n0.5,1.25,café\n61.5,1234.5,"yes, well"\n',
    "decimal commas": "Start;End;Word\r\n0,5;1,25;café\r\n61,5;1.234,5;yes, well\r\n",
    "quoted commas": 'start,end,text\n"0,5","1,25",café\n"61,5","1 234,5","yes, well"',
    "thousands": 'start,end,text\r0.5,1.25,café\r61.5,"1,234.5","yes, well"\r',
    "title and gaps": "sep=;\nStory 1;;\n;;\nstart;end;word;\n\n0.5;1.25;café;\n;;\n61.5;1234.5;yes, well;\n",
    "index first": ',speaker,phoneme,t_start,t_end\n0,a,café,0.5,1.25\n1,a,"yes, well",61.5,1234.5\n',
    "other order": "word\tword_offset\tword_onset\ncafé\t1.25\t0.5\nyes, well\t1234.5\t61.5\n",
    "BIDS": "onset\tduration\trt\ttrial_type\n0.5\t0.75\tn/a\tcafé\n61.5\t1173\t0.3\tyes, well\n",
    "milliseconds": "Start (ms)\tend_ms\tlabel\n500\t1250\tcafé\n61500\t1.2345E+06\tyes, well\n",
    "row of units": "start\tend\tlabel\n[ms]\t[s]\n500\t1.25\tcafé\n61500\t1234.5\tyes, well\n",
    "clock": "Begin Time;End Time;tier\n00:00:00,500;0:01.25;café\n1:01.5;00:20:34.500;yes, well\n",
    "stray note": "start;end;word;;\n0.5;1.25;café;;check this\n61.5;1234.5;yes, well;;\n",
    "Audacity": "0.5\t1.25\tcafé\n\\\t100.0\t900.0\n61.5\t1234.5\tyes, well\n",
    "label first": 'café, 0.5 s, 1250 ms\n"yes, well", 61.5, 1234.5\n',
    "spaces": '# words\n0.5  1.25 café\n61.5 1234.5 "yes, well"\n',
}


def read(tmp_path, text, encoding="utf-8", name="t.csv", tier=None):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return found(tmp_path / name, tier)


def found(given, tier=None):
    rows = as_intervals(given, tier).rows
    labels = [row.label for row in rows]
    return [(row.start, row.end) for row in rows], None if set(labels) == {None} else labels


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_as_saved(tmp_path, form, encoding):
    assert read(tmp_path, FORMS[form], encoding) == (TIMES, LABELS)


@pytest.mark.parametrize(
    ("text", "times", "labels"),
    [
        ("0,1\n1,2", [(0, 1), (1, 2)], None),
        ("start;end\n1,234;2,345", [(1.234, 2.345)], None),
        ("start,end\n1.234,2.345", [(1.234, 2.345)], None),
        ("start;end\n0,5;1.234", [(0.5, 1234)], None),
        ('start,end\n0.5,"1,234"', [(0.5, 1234)], None),
        ("start,end,label\n0,1,007\n1,2\n2,2,NA", [(0, 1), (1, 2), (2, 2)], ["007", "", "NA"]),
        ('0\t1\t"so\n1\t2\tʃ 你', [(0, 1), (1, 2)], ['"so', "ʃ 你"]),
        ('start,end,text\n0,1,"two\nlines"', [(0, 1)], ["two\nlines"]),
        ('0\t1\t"so\n1\t2\twe\n2\t3\twent"', [(0, 1), (1, 2), (2, 3)], ['"so', "we", 'went"']),
        ('start,word,end\n0,"so,1\n1,we",2', [(0, 1), (1, 2)], ['"so', 'we"']),
        ('0 1 "so we\n1  2 went"', [(0, 1), (1, 2)], ['"so we', 'went"']),
        ("0.2 2.0 and so my fellow\n2 3 ask", [(0.2, 2), (2, 3)], ["and so my fellow", "ask"]),
        ("start end text\n0 1 yes, 1, 2", [(0, 1)], ["yes, 1, 2"]),
        (f"0 1 {TRIP}\n1 2 by air", [(0, 1), (1, 2)], [TRIP, "by air"]),
        (f"0\t1\t{TRIP}\n1\t2\tby air", [(0, 1), (1, 2)], [TRIP, "by air"]),
        (f"{TRIP},0,1\nby air,1,2", [(0, 1), (1, 2)], [TRIP, "by air"]),
        ("onset\tduration\trt\tstim\n1\tn/a\tn/a\tbeep\n2\t1\t0.3\tn/a", [(1, 1), (2, 3)], ["beep", "n/a"]),
        ("0\t1\t7\n1\t2\tdays", [(0, 1), (1, 2)], ["7", "days"]),
    ],
)
def test_values(tmp_path, text, times, labels):
    assert read(tmp_path, text) == (times, labels)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no intervals found"),
        ("start,end\n", "no intervals below the header"),
        ("start,end\n0,1\n2,n/a", "line 3: 'n/a' is not a time"),
        ("start,end\n0,1\n2", "line 3: '' is not a time"),
        ("start,end\n0,1.2.3", "'1.2.3' is not a time"),
        ("start,end\n2,1", "line 2: an interval needs 0 <= start <= end"),
        ("start,end\n-1,1", "line 2: an interval needs"),
        ("start,end\n0,5,1,5", "line 2: 4 cells, where at most 2 .* quote"),
        ("start\tend\n1,234\t2,345", "'1,234' may be thousands or a decimal"),
        ("1,0.5,0.9\n2,0.9,1.4", "3 columns hold numbers"),
        ("start (min),end (min)\n0,1", "line 1: expected two times, or columns named"),
        ("0.1,,a\n0.5,0.9,b", "line 1: expected two times"),
        ("0,1,yes, well", "4 cells.*add a header"),
        ("tier\t0.5\t0.9\tword", "4 cells.*add a header"),
        ("0,5 1,5", "not clear which cells are the times"),
        ("and so 0.2 2.0", "not clear which cells are the times"),
        ("start end word speaker\n0 1 and so A", "5 cells, where at most 4"),
        ("onset\tduration\nn/a\t1", "'n/a' is not a time"),
    ],
)
def test_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_rows():
    assert found(np.array(TIMES)) == (TIMES, None)
    assert found([(0, 1, "a"), (1, 2)])[1] == ["a", None]
    for bad in ([], [0, 1], [(0, np.nan)], [("a", "b")], 3, "missing.csv"):
        with pytest.raises(InputError):
            as_intervals(bad)


@settings(max_examples=100)
@given(st.lists(st.text("aɛəʃŋθɪðæʊɔéя電", min_size=1, max_size=3), min_size=1, max_size=4))
def test_utf_8_is_never_garbled(tmp_path, labels):
    assert read(tmp_path, "".join(f"0\t1\t{label}\n" for label in labels))[1] == labels


@pytest.mark.parametrize(("encoding", "label"), [("cp1252", "café"), ("cp1251", "утро"), ("cp932", "電車")])
@pytest.mark.parametrize("name", ["t.csv", "t.srt", "t.TextGrid"])
def test_a_code_page_is_not_guessed(tmp_path, name, encoding, label):
    with pytest.raises(InputError, match=r"not text in UTF-8 or UTF-16; save it .*CSV UTF-8"):
        read(tmp_path, f"0,1,{label}\n", encoding, name)


def textgrid(*tiers):
    """In Praat's long format."""
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", "xmin = 0", "xmax = 3"]
    lines += ["tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for i, (name, entries) in enumerate(tiers, 1):
        is_points = len(entries[0]) == 2
        kind, items = ("TextTier", "points") if is_points else ("IntervalTier", "intervals")
        lines += [f"item [{i}]:", f'class = "{kind}"', f'name = "{name}"', "xmin = 0", "xmax = 3"]
        lines += [f"{items}: size = {len(entries)}"]
        for j, (*times, label) in enumerate(entries, 1):
            keys = ["number", "mark"] if is_points else ["xmin", "xmax", "text"]
            lines += [f"{items} [{j}]:", *(f"{k} = {v}" for k, v in zip(keys, [*times, f'"{label}"']))]
    return "\r\n".join(lines)


WORDS, PHONES = [(0, 0.5, ""), (0.5, 3, 'say ""so""')], [(0, 1, "ɛ"), (1, 3, "ʃ")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_textgrid(tmp_path, encoding):
    text, name = textgrid(("phones", PHONES), ("words", WORDS), ("tones", [(1.5, "H*")])), "t.TextGrid"
    assert read(tmp_path, text, encoding, name) == ([(0.5, 3)], ['say "so"'])
    assert read(tmp_path, text, encoding, name, "phones") == ([(0, 1), (1, 3)], ["ɛ", "ʃ"])
    assert read(tmp_path, text, encoding, name, "tones") == ([(1.5, 1.5)], ["H*"])
    assert read(tmp_path, textgrid(("only", PHONES)), encoding, name)[1] == ["ɛ", "ʃ"]


def test_a_short_textgrid(speech):
    times, labels = found(speech / "conversation" / "spontaneous.TextGrid")
    assert (times[0], labels[:3]) == ((1.05, 1.2), ["this", "is", "the"])


@pytest.mark.parametrize(
    ("name", "text", "tier", "message"),
    [
        ("t.TextGrid", textgrid(("a", WORDS), ("b", PHONES)), None, "set tier to just one of 'a', 'b'"),
        ("t.TextGrid", textgrid(("a", WORDS), ("a", PHONES)), "a", "just one of 'a', 'a'"),
        ("t.TextGrid", textgrid(("a", WORDS)), "words", "just one of 'a'"),
        ("t.TextGrid", textgrid(("a", WORDS))[:-25], None, "damaged"),
        ("t.TextGrid", "0,1", None, "damaged"),
        ("t.TextGrid", "[" * 100_000, None, "damaged"),
        ("t.TextGrid", "[]", None, "damaged"),
        ("t.json", "[" * 100_000, None, "not a transcript"),
        ("t.srt", "1\n00:00:01,000 --> 00:00:02,000\na\n\n2\n00:00:03,000 --> 00:0", None, "a cue's times"),
        ("t.srt", "hello", None, "no intervals found"),
        ("t.csv", "0,1", "words", "tier is for"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_other_files_are_refused_with_the_cause(tmp_path, name, text, tier, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text, name=name, tier=tier)


SPOKEN = [(0.02, 0.1, '"Well, <b> {so}'), (0.1, 0.3, "- Hello"), (0.32, 0.5, 'then"')]


def transcript(words=None):
    rest = [], 0.0, 0.0, 1.0, None, words
    return Transcript("", [Segment(i, 0, a, b, f" {text}", *rest) for i, (a, b, text) in enumerate(SPOKEN)])


@pytest.mark.parametrize("suffix", [None, "json", "srt", "tsv"])
def test_our_own_transcripts_give_their_segments(golden, tmp_path, suffix):
    model, intervals = refimpl.load(golden / "auristream" / "checkpoint", "cpu"), transcript()
    if suffix:
        intervals.save(intervals := tmp_path / f"t.{suffix}", cue_per_segment=True)
    model.save_embeddings(np.arange(100) % 64, tmp_path / "e.npz", intervals=intervals)
    stored = refimpl.load_embeddings(tmp_path / "e.npz")
    assert list(zip(stored.start, stored.end, stored.labels)) == SPOKEN


def test_whole_seconds_under_our_own_header_stay_seconds(golden, tmp_path):
    model, ids = refimpl.load(golden / "auristream" / "checkpoint", "cpu"), np.arange(400) % 64
    (tmp_path / "t.tsv").write_text("start\tend\ttext\n0\t1\ta\n1\t2\tb\n")
    assert np.array_equal(model.embed(ids, intervals=tmp_path / "t.tsv"), model.embed(ids, bins=1))


def test_a_transcript_gives_its_words_if_it_has_them():
    timed = transcript([Word(" so", 0.1, 0.2, 1.0)])
    assert found(timed) == ([(0.1, 0.2)] * 3, ["so"] * 3)
    assert found(timed, "segments") == found(transcript())
    with pytest.raises(InputError, match="one of 'segments'"):
        found(transcript(), "words")
