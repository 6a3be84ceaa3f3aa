"""A chunk's checks, with the model's answers scripted, so that its rare failures happen every time."""

import weakref
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transcription.signals import chunk_of

from refimpl.dtw import token_frames
from refimpl.engine import Request
from refimpl.engine.requests import Hypothesis
from refimpl.transcription.chunks import Chunk
from refimpl.whisper.chunked import Chunked, repetitions
from refimpl.whisper.decoding import DecodingResult
from refimpl.whisper.options import whisper_options


def play(model, chunk, script, gain=0.0, repeat=1, **options):
    """`script(start, end, request)` gives (word, second) pairs, and may end with a mean log-probability."""
    decoding = model.decoding(whisper_options(**{"language": "en", "word_timestamps": True} | options))
    mode, segments, asked, said = Chunked(decoding, True, False), deque(), [], []

    def encode(part):
        return (yield part)  # a chunk stands for its own encoding

    def answer(need):
        if isinstance(need, Chunk):
            return need
        if isinstance(need, Request):
            asked.append(need)
            parts = script(*need.audio.times(0, len(need.audio)), need)
            average = parts.pop() if isinstance(parts[-1], float) else -0.2
            said[:] = [(token, time) for word, time in parts for token in model.tokenizer.encode(word)]
            tokens = [token for token, _ in said][: need.max_new_tokens]
            best = Hypothesis(0, 0, tokens, average * (len(tokens) + 1), len(tokens) < need.max_new_tokens)
            return SimpleNamespace(best=best, probed=[0.0])
        forced = need.item
        if forced.encoded is None:  # silence
            return np.full(len(forced.text), -gain), None
        times = [*(time for _, time in said[: len(forced.text)]), 99]
        frames = forced.encoded.frames[: max(forced.frames // 2, 1) * 2 : 2]
        centres = np.minimum(100 * np.array(times)[:, None] + 10, frames[-1])
        return np.zeros(len(forced.text)), token_frames(1e-6 + np.exp(-np.abs(frames - centres) / 4))

    decoding.encode, decoding.silence = encode, lambda: iter(())
    for _ in range(repeat):
        work, reply = mode.transcribe(chunk, segments), None
        with pytest.raises(StopIteration):
            while True:
                reply = answer(work.send(reply))
    return list(segments), asked


def texts(segments):
    return [segment.text for segment in segments]


THREE = chunk_of((0.2, 1.2), (2, 3), (4, 5))


def test_skipped_speech_is_decoded_again_and_put_in_its_place(whisper_tiny):
    def script(start, end, request):
        return [(" One.", 0.3), (" Three.", 4.1)] if end - start > 4 else [(" Two.", 2.1)]

    segments, asked = play(whisper_tiny, THREE, script)
    assert texts(segments) == [" One.", " Two.", " Three."] and len(asked) == 2
    assert [(s.start, s.end) for s in segments] == [
        pytest.approx(t, abs=0.1) for t in ((0.2, 1.2), (2, 3), (4, 5))
    ]


def test_a_stray_token_does_not_hide_a_skipped_phrase(whisper_tiny):
    def script(start, end, request):
        return [(" So", 0.3), (" we", 3.1), (" go.", 3.5)] if end > 3 else [(" I", 0.3), (" wonder.", 1)]

    assert texts(play(whisper_tiny, chunk_of((0.2, 2), (3, 4)), script)[0]) == [" I wonder.", " we go."]


@pytest.mark.parametrize("count", [1, 2, 5, 300])
def test_a_phrase_comes_out_as_often_as_it_was_said_however_the_model_counts(whisper_tiny, count):
    def script(start, end, request):
        times = [time for time in (0.3, 2.1, 4.1) if start < time < end]
        return [(" Seven.", times[min(i, len(times) - 1)]) for i in range(count if len(times) > 1 else 1)]

    assert texts(play(whisper_tiny, THREE, script)[0]) == [" Seven."] * 3


def test_a_faint_sound_between_two_copies_is_all_that_is_decoded_again(whisper_tiny):
    chunk = chunk_of((0.2, 1.2), (2, 3), (4, 5))
    chunk.speech[200:300] = 0.8

    def script(start, end, request):
        return [(" Seven.", 0.3), (" Seven.", 4.1)] if end - start > 4 else [(" you", 2.1)]

    segments, asked = play(whisper_tiny, chunk, script)
    assert texts(segments) == [" Seven."] * 2 and len(asked) == 2


def test_a_loop_with_no_pause_to_cut_at_is_retried_and_at_last_cut_to_one_turn(whisper_tiny):
    loop = [(" Well,", 0.2), *[(" and", 1), (" so", 2), (" on", 3)] * 200]
    segments, asked = play(whisper_tiny, chunk_of((0.1, 4)), lambda *_: loop[:])
    assert texts(segments) == [" Well, and so on"] and len({request.seed for request in asked}) == 6


def test_when_every_temperature_fails_the_best_stands(whisper_tiny):
    def script(start, end, request):
        return [(f" Take {request.temperature}", 1), -1.1 - abs(request.temperature - 0.4)]

    assert texts(play(whisper_tiny, chunk_of((0.1, 4)), script)[0]) == [" Take 0.4"]


@pytest.mark.parametrize(
    ("p", "gain", "options", "kept"),
    [
        (0.8, 0.5, {}, False),
        (0.8, 5, {}, True),
        (1, 0, {}, True),
        (0.8, 0, {"no_speech_threshold": None}, True),
    ],
)
def test_doubtful_text_must_gain_by_its_audio(whisper_tiny, p, gain, options, kept):
    words = [(" Thank", 0.3), (" you.", 0.6)]
    segments, asked = play(whisper_tiny, chunk_of((0.2, 1), p=p), lambda *_: words[:], gain, **options)
    assert texts(segments) == [" Thank you."] * kept and len(asked) == 1


def test_music_gets_no_fallback(whisper_tiny):
    segments, asked = play(whisper_tiny, chunk_of((0, 9), (10, 20), p=0.8), lambda *_: [(" la", 3)] * 300)
    assert not segments and len(asked) == 1


@pytest.mark.parametrize("junk", [[(" Oo", 5), -2.0], [(" Music", 5)] * 300])
def test_music_that_passes_for_speech_and_was_skipped_brings_no_text(whisper_tiny, junk):
    chunk = chunk_of((0.2, 3), (4, 9))
    chunk.speech[400:900] = 0.95

    def script(start, end, request):
        return [(" One", 0.3), (" two", 1), (" three", 2), (" four.", 2.5)] if start < 1 else junk[:]

    segments, asked = play(whisper_tiny, chunk, script, gain=9)
    assert texts(segments) == [" One two three four."] and len(asked) == 2


def test_segments_are_sentences(whisper_tiny):
    words = [" Mr.", " Li", " paid", " 3.5", " euros.", " Why", " not?"]
    timed = [(word, 0.2 + 0.4 * i) for i, word in enumerate(words)]
    chunk = chunk_of((0.1, 3))
    assert texts(play(whisper_tiny, chunk, lambda *_: timed[:])[0]) == [
        " Mr. Li paid 3.5 euros.",
        " Why not?",
    ]
    assert texts(play(whisper_tiny, chunk, lambda *_: timed[:], without_timestamps=True)[0]) == [
        "".join(words)
    ]


def test_prompt_and_hotwords_last_the_whole_file_within_the_context(whisper_tiny):
    words = [(f" {7 * i * i}", 0.2 + i / 10) for i in range(45)]
    options = {"initial_prompt": "Dr. Okonkwo spoke.", "hotwords": "CuPy, Voxtral", "task": "translate"}
    options |= {"condition_on_previous_text": True, "compression_ratio_threshold": None}
    _, asked = play(whisper_tiny, chunk_of((0.1, 5)), lambda *_: words[:], repeat=5, **options)
    assert len(asked) == 5 and max(len(request.prompt) for request in asked) == 228
    for request in asked:
        assert whisper_tiny.tokenizer.decode(request.prompt).startswith(" CuPy, Voxtral Dr. Okonkwo spoke.")
        assert request.prompt[-2] == whisper_tiny.tokenizer.controls.translate
        assert len(request.prompt) + request.max_new_tokens <= 449


def test_a_chunk_learns_the_usual_language_from_those_beside_it_in_the_first_batch(whisper_tiny):
    mode = Chunked(whisper_tiny.decoding(whisper_options()), True, False)
    mode.heard = np.zeros(2, int)

    def decode(chunk, encoded, code, history):
        yield code
        return DecodingResult([1], True, code, 0.0, -0.5, 1.0, 0.0)

    mode.decode = decode
    short = mode.decode_likeliest(chunk_of((0, 2)), None, np.array([0.1, 0.9]), ())
    long = mode.decode_likeliest(chunk_of((0, 28)), None, np.array([0.99, 0.01]), ())
    assert (next(short), next(long), next(short)) == ("zh", "en", "en")
    with pytest.raises(StopIteration) as finished:
        next(short)
    assert finished.value.value.language == "en" and not mode.heard[1]


@given(st.integers(0, 10_000))
def test_whatever_the_model_says_the_words_have_lengths_and_are_in_order(whisper_tiny, seed):
    rng = np.random.default_rng(seed)
    edges = np.cumsum(rng.choice([0.03, 0.3, 1.5, 3], 2 * rng.integers(1, 4))).reshape(-1, 2)
    chunk = chunk_of(*edges).without_long_pauses().trimmed()

    def script(start, end, request):
        times = np.sort(rng.uniform(start - 1, end + 1, rng.choice([1, 3, 20, 250])))
        return [(rng.choice([" a", " b.", " c,", "!", " 钙"]), time) for time in times]

    words = [word for segment in play(whisper_tiny, chunk, script, 9)[0] for word in segment.words]
    times = [0, *(time for word in words for time in (word.start, word.end)), edges.max() + 0.21]
    assert times == sorted(times) and all(word.start < word.end for word in words)


def test_a_chunk_is_freed_without_the_garbage_collector():
    chunk = chunk_of((0, 20))
    alive = weakref.ref(chunk)
    assert len(chunk.phrases) > 3
    del chunk
    assert alive() is None


def test_repetitions_are_numbered():
    assert repetitions(b"so no no no we can we can go".split()).tolist() == [0, 1, 2, 3, 1, 1, 2, 2, 0]


@pytest.mark.parametrize(
    ("seconds", "p", "logprobs", "chosen"),
    [
        (1, [0.01, 0.99], [-0.9, -0.1], "en"),  # too short to tell
        (20, [0.05, 0.9], [-0.4, -1.2], "en"),  # an accent or noise, since the other text is poor
        (4, [0.07, 0.89], [-0.5, -0.6], "en"),
        (20, [0.05, 0.9], [-0.2, -0.25], "zh"),  # a fluent translation does not win
        (4, [0.002, 0.98], [-0.4, -0.3], "zh"),
        (4, [0.02, 0.3], [-0.9, -0.3], "en"),  # the detector is guessing
        (20, [0.001, 0.5], [-0.4, -0.4], "zh"),  # it hesitates between new languages only
    ],
)
def test_a_new_language_needs_enough_speech_and_good_text(whisper_tiny, seconds, p, logprobs, chosen):
    mode = Chunked(whisper_tiny.decoding(whisper_options()), True, False)
    mode.heard = np.array([3000, 0])

    def decode(chunk, encoded, code, history):
        yield from ()
        return DecodingResult([1], True, code, 0.0, logprobs[code == "zh"], 1.0, 0.0)

    mode.decode = decode
    with pytest.raises(StopIteration) as finished:
        next(mode.decode_likeliest(chunk_of((0, seconds)), None, np.array(p), ()))
    assert finished.value.value.language == chosen


def test_repeated_text_leaves_the_language_to_the_detection(whisper_tiny):
    mode = Chunked(whisper_tiny.decoding(whisper_options()), True, False)
    mode.heard = np.zeros(2, int)

    def decode(chunk, encoded, code, history):
        yield from ()
        count, logprob, ratio = (224, -0.5, 35.0) if code == "en" else (12, -0.1, 1.9)
        return DecodingResult([1614] * count, code != "en", code, 0.0, logprob, ratio, 0.0)

    mode.decode = decode
    with pytest.raises(StopIteration) as finished:
        next(mode.decode_likeliest(chunk_of((0, 20)), None, np.array([0.7, 0.3]), ()))
    assert finished.value.value.language == "en"
