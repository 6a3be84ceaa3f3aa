"""A lane's logic, with the model's answers scripted, so that its rare failures happen every time."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transcription.signals import SENTENCES, clip, join

from refimpl.audio import Recording
from refimpl.engine import Request
from refimpl.engine.requests import Hypothesis
from refimpl.transcription.attempts import Attempt
from refimpl.transcription.features import Window
from refimpl.whisper.checks import whisper_options
from refimpl.whisper.seek import follow
from refimpl.whisper.take import Take, divide

SPEECH = join(*(part for name in SENTENCES for part in (name, 0.3)))  # 28 s


def play(model, audio, script, **options):
    """`script(window, request)` gives times and text, and may end with an average log-probability."""
    chosen = {"language": "en", "no_speech_threshold": None} | options
    take, asked = Take(model.plan(whisper_options(**chosen)), Recording(audio)), []
    divide(take.plan, [take])
    for lane in take.lanes:
        work, answer = follow(take, lane), None
        while need := next_need(work, answer):
            answer = need  # a window stands for its own encoding
            if not isinstance(need, Window):
                assert isinstance(need, Request)
                asked.append(need)
                answer = job(model.tokenizer, need, script(need.audio, need))
    return [segment for lane in take.lanes for segment in lane.ready], asked


def next_need(work, answer):
    try:
        return work.send(answer)
    except StopIteration:
        return None


def job(tokenizer, request, parts):
    average, tokens = -0.2, []
    for part in parts:
        if isinstance(part, str | list):
            tokens += tokenizer.encode(part) if isinstance(part, str) else part
        elif part < 0:
            average = part
        else:
            tokens.append(tokenizer.controls.timestamp_begin + round(50 * part))
    stopped, tokens = len(tokens) < request.max_new_tokens, tokens[: request.max_new_tokens]
    return SimpleNamespace(best=Hypothesis(0, 0, tokens, average * (len(tokens) + 1), stopped), probed=0.0)


def test_a_loop_is_halved_retried_and_at_last_cut_to_one_turn(whisper_tiny):
    segments, asked = play(whisper_tiny, SPEECH, lambda *_: [0, " Well," + " and so on" * 200])
    assert {segment.text for segment in segments} == {" Well, and so on"}
    assert max(request.audio.size for request in asked if request.temperature) <= 800
    assert len({request.seed for request in asked if request.temperature}) == 5 * len(segments)


def test_when_every_retry_fails_the_best_stands(whisper_tiny):
    def script(window, request):
        return [0, f" Take {request.temperature}", 4, -1.1 - abs(request.temperature - 0.4)]

    assert [s.text for s in play(whisper_tiny, clip("garden"), script)[0]] == [" Take 0.4"]
    assert [s.text for s in play(whisper_tiny, clip("garden"), script, sequential=True)[0]] == [" Take 1.0"]


def test_speech_that_was_passed_over_is_decoded_again(whisper_tiny):
    def script(window, request):
        return (
            [0, " One.", 4.3, 14, " Three.", 19] if window.size > 2000 else [0, " More.", window.size / 100]
        )

    segments, _ = play(whisper_tiny, SPEECH, script)
    assert [segment.text for segment in segments] == [" One.", " More.", " Three.", " More."]
    assert np.all(np.diff([time for s in segments for time in (s.start, s.end)]) >= 0)


def test_an_unfinished_window_goes_on_from_a_pause(whisper_tiny):
    def script(window, request):
        return [0, " A.", 8.5, 8.5, " B", 14.9, 14.9] if window.seek == 0 else [0, " C.", window.size / 100]

    segments, _ = play(whisper_tiny, SPEECH, script)
    assert [segment.text for segment in segments] == [" A.", " C."]
    assert 8.3 < segments[1].seek / 100 < 8.8


@pytest.mark.parametrize("always", [False, True])
def test_a_window_with_impossible_times_is_decoded_again_without_the_text_before_it(whisper_tiny, always):
    rushed = " Nobody could say all these words in so short a time as one second."

    def script(window, request):
        prompted, end = len(request.prompt) > 3, window.size / 100
        if window.seek and (prompted or always):
            return [0, rushed, 1, 1, " Prompted." if prompted else " Fresh.", end]
        return [0, " Calm.", end]

    segments, asked = play(whisper_tiny, np.tile(SPEECH[: 20 * 16000], 2), script)
    assert [len(request.prompt) > 3 for request in asked] == [False, True, False]
    assert [s.text for s in segments[1:]] == ([rushed, " Prompted."] if always else [" Calm."])


def test_an_unsure_guess_at_silence_does_not_replace_hurried_text(whisper_tiny, monkeypatch):
    rushed = " Nobody could say all these words in so short a time as one second."
    monkeypatch.setattr(Attempt, "silent", Attempt.unsure)

    def script(window, request):
        if len(request.prompt) > 3:
            return [0, rushed, 1, 1, " More.", window.size / 100]
        return [0, " Thank you.", window.size / 100, -1.5 if window.seek else -0.2]

    segments, _ = play(whisper_tiny, np.tile(SPEECH[: 20 * 16000], 2), script)
    assert [segment.text for segment in segments[1:]] == [rushed, " More."]


def test_times_past_the_end_are_brought_back_with_their_words(whisper_tiny):
    [segment], _ = play(whisper_tiny, clip("garden"), lambda *_: [0, " One.", 9, 9, " Two.", 25])
    assert (segment.text, segment.end) == (" One. Two.", len(clip("garden")) // 160 / 100)


def test_a_time_inside_a_character_does_not_break_it(whisper_tiny):
    ids = whisper_tiny.tokenizer.encode("钙")
    assert len(ids) > 1
    segments, _ = play(
        whisper_tiny, clip("garden"), lambda *_: [0, "金", ids[:1], 2, 2, ids[1:], "属", ids[:1], 4]
    )
    assert [segment.text for segment in segments] == ["金钙属"]


def test_prompt_and_hotwords_last_the_whole_file_within_the_context(whisper_tiny):
    def script(window, request):
        return [0, "".join(f" {window.seek + 7 * i * i}" for i in range(45)), window.size / 100]

    options = {"initial_prompt": "Dr. Okonkwo spoke.", "hotwords": "CuPy, Voxtral", "task": "translate"}
    _, asked = play(whisper_tiny, np.tile(SPEECH, 6), script, compression_ratio_threshold=None, **options)
    ids = whisper_tiny.tokenizer.controls
    assert len(asked) >= 6 and max(len(request.prompt) for request in asked) == 227
    for request in asked:
        assert whisper_tiny.tokenizer.decode(request.prompt).startswith(" CuPy, Voxtral Dr. Okonkwo spoke.")
        assert request.prompt[-1] == ids.translate and len(request.prompt) + request.max_new_tokens <= 449


@given(st.integers(0, 10_000), st.sampled_from([0.3, 3, 20, 45, 70]))
def test_whatever_the_model_says_the_loop_ends_with_times_in_order(whisper_tiny, seed, seconds):
    rng, audio = np.random.default_rng(seed), np.resize(SPEECH, int(seconds * 16000))

    def script(window, request):
        times = [rng.integers(50), *np.sort(rng.choice(np.arange(50, 1501), rng.integers(5), replace=False))]
        parts = [part for time in times for part in (time / 50, time / 50, f" Word {time}.")][1:]
        return parts[: len(parts) - rng.integers(3) * (len(parts) > 2)]

    segments, _ = play(whisper_tiny, audio, script)
    times = [0, *(time for segment in segments for time in (segment.start, segment.end)), seconds]
    assert times == sorted(times) and segments and all(s.start < s.end for s in segments)
