"""Nothing is invented where there is no speech, and no speech is lost."""

import numpy as np
import pytest
from transcription.signals import CHANGING, STEADY, band, clip, hiss, join, melody, mix, words

from refimpl.audio import Recording
from refimpl.backend import Ops
from refimpl.whisper import surveying, take
from refimpl.whisper.passes import Reread
from refimpl.whisper.surveying import surveys


def spans(samples):
    frames = len(samples) // 160
    return surveys(Ops(), [(Recording(samples), [(0, frames)])])[0].spans(0, frames)


def test_recordings_that_share_a_pass_are_measured_as_they_are_alone(monkeypatch):
    audios = [clip("yes"), hiss(1)[:300], 1e-4 * clip("garden"), melody(70), clip("river"), hiss(1)[:700]]
    inputs = [(Recording(x), [(0, len(x) // 160)]) for x in audios]
    inputs.append((Recording(clip("letter")), [(10, 90), (200, 300)]))
    ops, passes, measure = Ops(), [], surveying.measure
    alone = [surveys(ops, [item])[0] for item in inputs]
    ops.encoder_batch_size = 8
    monkeypatch.setattr(surveying, "measure", lambda *given: passes.append(1) or measure(*given))
    for together, expected in zip(surveys(ops, inputs), alone, strict=True):
        assert np.allclose(together, expected, atol=1e-4)
    assert len(passes) == 1


@pytest.mark.parametrize("name", ["silence", "offset", "dither", "hiss", "pink", "hum", "buzz", "tone"])
def test_steady_sound_never_reaches_the_model(name):
    assert spans(STEADY[name](12)) == []


@pytest.mark.parametrize("name", sorted({*STEADY, *CHANGING} - {"silence"}))
def test_speech_under_any_sound_reaches_the_model(name):
    speech = join(7, "letter", 7)
    covered = np.zeros(len(speech) // 160, bool)
    for start, stop in spans(mix(speech, (STEADY | CHANGING)[name], snr=-3)):
        covered[start:stop] = True
    assert covered[710:1080].all()


@pytest.mark.parametrize("gain", [1, 1e-3, 1e-5])
def test_spans_do_not_depend_on_loudness(gain):
    [(start, stop)] = spans(gain * mix(join(20, "garden", 20), hiss, snr=20))
    assert 1900 < start < 2000 and 2410 < stop < 2520


@pytest.mark.parametrize("name", ["band", "siren", "wind"])
def test_no_words_over_sound_that_changes(whisper_tiny, monkeypatch, name):
    """The no-speech probability is zeroed, as it is on turbo."""
    attempt = take.Attempt
    monkeypatch.setattr(take, "Attempt", lambda *fields: attempt(*fields[:-1], 0.0))
    result = whisper_tiny.transcribe(CHANGING[name](6), temperature=0)
    assert (result.text, result.segments, result.language) == ("", [], None)


def test_fluent_speech_is_spared_the_reversal_test_whatever_its_no_speech_probability(
    whisper_tiny, monkeypatch
):
    attempt, rereads = take.Attempt, []
    monkeypatch.setattr(take, "Attempt", lambda *fields: attempt(*fields[:-1], 0.7))
    monkeypatch.setattr(take, "Reread", lambda *fields: rereads.append(fields) or Reread(*fields))
    assert len(words(whisper_tiny.transcribe(join("garden", "library", "window")).text)) > 30
    assert not rereads
    assert words(whisper_tiny.transcribe(clip("thanks")).text) == ["thank", "you"] and rereads


def test_the_gate_can_be_turned_off(whisper_tiny):
    assert whisper_tiny.transcribe(melody(6), language="en", temperature=0, no_speech_threshold=None).text


def test_hard_speech_is_kept(whisper_tiny):
    audios = [1e-4 * clip("window"), mix(clip("window"), hiss, 3), mix(clip("window"), band, 3)]
    for result in whisper_tiny.transcribe_many(audios, language="en"):
        assert len(set(words(result.text)) & set(words("window"))) >= 9, result.text


def test_a_lone_phrase_is_kept_though_it_is_the_one_that_whisper_invents(whisper_tiny):
    [segment] = whisper_tiny.transcribe(mix(join(9, "thanks", 9), hiss, 25), language="en").segments
    assert words(segment.text) == ["thank", "you"]
    assert 8.3 < segment.start < 9.3 and 9.6 < segment.end < 10.6


def test_speech_after_music_keeps_its_time_and_the_music_does_not_vote(whisper_tiny):
    result = whisper_tiny.transcribe(join(melody(14), "river"))
    assert result.language == "en"
    assert words(result.text)[-6:] == words("river")[-6:] and len(words(result.text)) == len(words("river"))
    assert result.segments[0].start == pytest.approx(14, abs=0.5)
