"""Real recordings, with whisper-tiny."""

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
