"""Input that stays open, and recordings with two channels."""

import threading

import numpy as np
import pytest
from transcription.signals import band, clip, join, words

from refimpl.transcript import Progress


def pieces(samples):
    return np.array_split(samples, len(samples) // 1600)


def test_a_sentence_comes_out_while_the_source_is_blocked(whisper_tiny):
    go_on, names = threading.Semaphore(0), ["window", "garden"]

    def source():
        for name in names:
            yield from pieces(join(name, 0.6))
            assert go_on.acquire(timeout=120), "the sentence waited for more input"

    said, start = [], 0.0
    for segment in whisper_tiny.stream(source()):
        assert segment.start >= start
        said, start = said + words(segment.text), segment.end
        if said in (words("window"), words(*names)):
            go_on.release()
    assert said == words(*names)


def test_a_failing_source_gives_its_text_and_then_its_error(whisper_tiny):
    def source():
        yield from pieces(clip("window"))
        raise OSError("unplugged")

    said = []
    with pytest.raises(OSError, match="unplugged"):
        for segment in whisper_tiny.stream(source(), language="en"):
            said += words(segment.text)
    assert said == words("window")


def test_a_call_on_a_silent_source_can_be_abandoned(whisper_tiny):
    stop = threading.Event()
    events = whisper_tiny.events([(np.zeros(1600, "f") for _ in range(1) if stop.wait(60))])
    assert all(isinstance(next(events)[1], Progress) for _ in range(3))
    events.close()
    stop.set()
    assert not whisper_tiny.scheduler.clients


def test_a_list_of_arrays_is_a_stream(whisper_tiny):
    assert words(*(s.text for s in whisper_tiny.stream(pieces(clip("window"))))) == words("window")


def stereo(*sides):
    return np.stack([np.pad(x, (0, max(map(len, sides)) - len(x))) for x in sides], axis=1)


@pytest.mark.parametrize(("delay", "bleed"), [(2, 0), (5, 0.03)])
def test_different_speech_on_two_channels_is_transcribed_apart(whisper_tiny, delay, bleed):
    audio = stereo(join(delay, "window"), clip("garden"))
    segments = whisper_tiny.transcribe(audio + bleed * audio[:, ::-1], language="en").segments
    assert [(s.channel, words(s.text)) for s in segments] == [(1, words("garden")), (0, words("window"))]


@pytest.mark.parametrize("kind", ["delayed", "wide music", "one side"])
def test_the_same_speech_on_two_channels_comes_out_once_and_unlabelled(whisper_tiny, kind):
    x, music = join(1, "window", 1), band(14) / 4
    pairs = {
        "delayed": (x, 0.5 * np.roll(x, 150)),
        "wide music": (x + music[: len(x)], x + music[-len(x) - 1234 : -1234]),
        "one side": (x, 0 * x),
    }
    result = whisper_tiny.transcribe(stereo(*pairs[kind]), language="en")
    assert words(result.text) == words("window") and result.segments[0].channel is None
