"""Real recordings, with whisper-tiny."""

import pytest
from transcription.signals import words


def test_german_after_silence_is_found_and_translated(whisper_tiny, speech):
    result = whisper_tiny.transcribe(speech / "cases" / "silence_then_german.flac", task="translate")
    assert result.language == "de" and {"you", "the"} <= set(words(result.text))
    assert 39 < result.segments[0].start < 41.5 and result.segments[-1].end <= result.duration


def test_chinese_words_are_whole_characters(whisper_tiny, speech):
    result = whisper_tiny.transcribe(speech / "languages" / "zh_fleurs_2.wav", word_timestamps=True)
    pieces = [word.word for segment in result.segments for word in segment.words]
    assert result.language == "zh" and "元素" in result.text
    assert "".join(pieces) == result.text and len(pieces) > 10 and "\ufffd" not in result.text


def test_german_within_english_stays_german(whisper_tiny, speech):
    result = whisper_tiny.transcribe(speech / "conversation" / "english_german.opus")
    assert [s.language for s in result.segments] == [
        "de" if 7 < s.start < 19 else "en" for s in result.segments
    ]
    assert result.language == "en" and "schatzkarte" in words(result.text)


def test_spanish_and_english_by_turns(whisper_tiny, speech):
    segments = whisper_tiny.transcribe(speech / "conversation" / "english_spanish.opus").segments
    assert [s.language for s in segments] == [
        "es" if 12 < s.start < 28 or s.start > 37 else "en" for s in segments
    ]


def test_a_call_after_room_sound_has_each_phrase_at_its_time(whisper_tiny, speech):
    result = whisper_tiny.transcribe(speech / "conversation" / "call.wav", word_timestamps=True)
    found = [word for segment in result.segments for word in segment.words]
    for first, times in {"hello": [9], "thank": [11, 15.4], "please": [12.1], "call": [23.9]}.items():
        assert [word.start for word in found if words(word.word) == [first]] == pytest.approx(times, abs=0.4)
