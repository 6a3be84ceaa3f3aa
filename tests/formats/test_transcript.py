"""The result as openai-whisper's dictionary, and `load_transcript`."""

import copy
import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import refimpl
from refimpl.transcript import Segment, Transcript, Word


@pytest.fixture
def result():
    words = [Word(word, i, i + np.float32(0.5), 1.0) for i, word in enumerate([" Ask", " Jon", " Smyth."])]
    segment = Segment(0, 0, 0.0, 2.5, " Ask Jon Smyth.", [1], 0.0, -0.1, 1.0, 0.0, words, "en")
    return Transcript(segment.text, [segment], "en", 3.0)


def test_the_result_is_a_dictionary(result):
    assert "segments" in result and "words" in result["segments"][0] and result.get("other", 1) == 1
    assert list(dict(result)) == ["text", "segments", "language", "duration"]
    assert json.loads(json.dumps(result)) == result.to_dict() == json.loads(result.render("json"))
    assert json.loads(json.dumps(result["segments"]))[0]["words"][1]["end"] == 1.5
    assert (
        copy.deepcopy(result) == pickle.loads(pickle.dumps(result)) == dataclasses.replace(result) == result
    )
    assert dataclasses.asdict(result)["segments"][0]["words"][0]["word"] == " Ask"
    result.segments[0].words = None
    assert "words" not in result["segments"][0] and result.segments[0].words is None
    with pytest.raises(AttributeError):
        _ = result.txet


def test_edits_last(result):
    result["segments"][0]["speaker"] = "A"
    result["segments"][0]["text"] = " Ask John Smith."
    result["segments"].append({"start": 5, "end": 6, "text": "Added."})
    assert result.segments[0].text == " Ask John Smith."
    assert result.render() == "Ask John Smith.\nAdded.\n" and '"speaker": "A"' in result.render("json")
    assert result.render("vtt").endswith("Ask John Smith.\n\n00:05.000 --> 00:06.000\nAdded.\n\n")
    result["segments"] = result["segments"][1:]
    assert result.render() == "Added.\n"


def test_json_comes_back_whole(result, tmp_path):
    result.segments[0]["speaker"] = "A"
    result.save(tmp_path / "a.json")
    loaded = refimpl.load_transcript(tmp_path / "a.json")
    assert loaded == result and loaded.segments[0].words[2].start == 2
    assert loaded.render("srt") == result.render("srt")


@pytest.mark.parametrize("per_segment", [False, True])
@pytest.mark.parametrize(
    "edits",
    [
        {'2.5, "text": " Ask Jon Smyth."': '2.5, "text": " Ask John Smith."'},
        {"Jon Smyth": "John Smith"},
        {'" Jon"': '" John"', '" Smyth."': '" Smith."'},
        {"Jon": "John", "Smyth": "Smith"},
    ],
    ids=["segment", "segment and whole text", "words", "everywhere"],
)
def test_a_name_corrected_anywhere_shows(edits, per_segment, result, tmp_path):
    text = result.render("json")
    for old, new in edits.items():
        text = text.replace(old, new)
    (tmp_path / "a.json").write_text(text, "utf-8-sig")
    loaded = refimpl.load_transcript(tmp_path / "a.json")
    assert loaded.render() == "Ask John Smith.\n"
    subtitles = loaded.render("vtt", highlight_words=True, cue_per_segment=per_segment)
    assert "00:01.000 --> 00:01.500\nAsk <u>John</u> Smith.\n" in subtitles


def test_the_json_of_release_0_1_1_which_has_openai_whispers_keys(tmp_path):
    stored = Path(__file__).with_name("transcript_0.1.1.json")
    loaded = refimpl.load_transcript(stored)
    assert (loaded.language, loaded.segments[0].channel) == ("en", None)
    assert loaded.to_dict()["segments"][0].items() >= json.loads(stored.read_text())["segments"][0].items()
    word = next(word for item in loaded.segments for word in item.words if word.word == " horses")
    word.word = " ponies"
    assert "ponies" in loaded.render("srt")
    (tmp_path / "a.json").write_text(stored.read_text().replace("heavy rain", "hail"))
    with pytest.warns(UserWarning, match="words differ from the text, which is used"):
        assert "hail" in refimpl.load_transcript(tmp_path / "a.json").render("srt")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        pytest.param("[" * 100_000, id="nested"),
        '{"text": "a"}',
        '{"segments": [1]}',
        '{"segments": [{"start": 0, "end": NaN, "text": "a"}]}',
        '{"segments": [{"start": "0", "end": 1, "text": "a"}]}',
        '{"segments": [{"start": 0, "end": 1, "text": "a", "words": [{"word": 1}]}]}',
        '{"segments": [{"start": 0, "end": 1, "text": "a", "channel": "x"}]}',
    ],
)
def test_what_is_no_transcript_is_named(text, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(refimpl.InputError, match=r"a\.json: not a transcript"):
        refimpl.load_transcript(tmp_path / "a.json")


def test_a_models_result_is_json(whisper_tiny):
    result = whisper_tiny.transcribe(Path(__file__).parents[1] / "clips" / "yes.ogg", word_timestamps=True)
    assert json.loads(json.dumps(result)) == result and result["segments"][0]["words"]
