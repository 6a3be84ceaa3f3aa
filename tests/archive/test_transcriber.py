from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from refimpl import InputError
from refimpl.audio import read

CLIPS = [Path(__file__).parents[1] / "clips" / f"{name}.ogg" for name in ("river", "garden", "letter")]


@pytest.fixture(scope="module")
def alone(whisper_tiny):
    return [whisper_tiny.transcribe(clip, language="en") for clip in CLIPS]


def test_many_keeps_order_and_goes_on_after_a_failure(whisper_tiny, alone):
    audios = iter([CLIPS[0], "gone.wav", read(CLIPS[1]), np.zeros(0)])
    first, missing, second, empty = whisper_tiny.transcribe_many(audios, language="en")
    assert (first.text, second.text) == (alone[0].text, alone[1].text)
    assert isinstance(missing, InputError) and "gone.wav" in str(missing)
    assert (empty.text, empty.segments) == ("", [])


def test_stream_gives_the_same_segments_and_a_bar_if_asked(whisper_tiny, alone, capsys):
    assert list(whisper_tiny.stream(CLIPS[0], language="en", progress=True)) == alone[0].segments
    assert "100%|" in capsys.readouterr().err


def test_failures_are_raised(whisper_tiny):
    with pytest.raises(InputError, match="no such file"):
        whisper_tiny.transcribe("gone.wav")
    with pytest.raises(InputError, match="no such file"):
        list(whisper_tiny.stream("gone.wav"))
    with pytest.raises(InputError, match="beam_size"):
        whisper_tiny.stream(CLIPS[0], beam_size=0)


@pytest.mark.parametrize("audios", ["a.wav", Path("a.wav"), np.zeros(16000), np.zeros((16000, 2))])
def test_one_input_is_not_taken_for_many(whisper_tiny, audios):
    with pytest.raises(InputError, match="use transcribe"):
        whisper_tiny.transcribe_many(audios)


def test_threads_share_one_model(whisper_tiny, alone):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda clip: whisper_tiny.transcribe(clip, language="en"), CLIPS * 2))
    for result, expected in zip(results, alone * 2, strict=True):
        for a, b in zip(result.segments, expected.segments, strict=True):
            # Threads share batches, whose size changes the last bits of the scores.
            scores = {key: pytest.approx(b[key], abs=1e-5) for key in ("avg_logprob", "no_speech_prob")}
            assert a == b | scores
