"""The default mode with whisper-tiny, on audio built from the clips."""

from itertools import pairwise

import numpy as np
import pytest
import soundfile
from transcription.signals import CLIPS, SENTENCES, band, clip, hiss, join, melody, mix, words

from refimpl import InputError
from refimpl.audio import ahead, worker
from refimpl.transcript import Progress, Segment, Transcript
from refimpl.vad import VoiceDetector
from refimpl.whisper.passes import Passes

ORDER = [*SENTENCES[:5], "library", "letter", "window", "garden"]
LONG = join(*(part for name in ORDER for part in (name, 0.4)))  # 42 s


def spoken(text):
    return words(text.replace("3", "three"))


def assert_in_order(result):
    parts = [part for segment in result.segments for part in segment.words or [segment]]
    times = [0, *(time for part in parts for time in (part.start, part.end)), result.duration]
    assert all(a <= b for a, b in pairwise(times)), times
    assert [segment.id for segment in result.segments] == list(range(len(result.segments)))


@pytest.fixture
def encoded(monkeypatch):
    """The windows that go through the encoder."""
    windows, encode = [], Passes.encode
    monkeypatch.setattr(Passes, "encode", lambda self, batch: windows.extend(batch) or encode(self, batch))
    return windows


def test_every_word_once_in_order_and_streamed_before_the_end(whisper_tiny, encoded):
    events = []
    for _, event in whisper_tiny.events([LONG], word_timestamps=True, language="English", batch_size=1):
        events.append((event, len(encoded)))
    result, passes = events[-1]
    assert spoken(result.text) == words(*ORDER)
    assert_in_order(result)
    assert all("".join(word.word for word in segment.words) == segment.text for segment in result.segments)
    assert [event for event, _ in events if isinstance(event, Segment)] == result.segments
    assert next(count for event, count in events if isinstance(event, Segment)) < passes
    done = [event.done for event, _ in events if isinstance(event, Progress)]
    assert done == sorted(done) and (done[0], done[-1]) == (0, result.duration)


def test_a_short_clip_takes_one_encoder_pass_with_its_language(whisper_tiny, encoded):
    result = whisper_tiny.transcribe(clip("window"))
    assert (result.language, words(result.text), len(encoded)) == ("en", words("window"), 1)


def test_language_comes_from_the_speech_and_not_the_opening(whisper_tiny, encoded):
    odds = whisper_tiny.detect_language(np.concatenate([hiss(40) / 30, clip("garden")]))
    assert next(iter(odds)) == "en" and odds["en"] > 0.9 and sum(odds.values()) == pytest.approx(1)
    assert [len(window.samples) < 7 * 16000 for window in encoded] == [True]
    assert whisper_tiny.detect_language(hiss(5)) == {}


def test_a_long_chunks_language_comes_from_every_state(whisper_tiny, monkeypatch):
    """tiny does not need them all, but turbo takes French for English without them."""
    items, detect = [], Passes.detect_language
    monkeypatch.setattr(Passes, "detect_language", lambda self, new: items.extend(new) or detect(self, new))
    whisper_tiny.detect_language(LONG[: 25 * 16000])
    assert [rows.tolist() for _, rows in items] == [[list(range(1500))]]


def test_speech_that_really_repeats_is_all_kept(whisper_tiny):
    result = whisper_tiny.transcribe(join(*["window", 0.5] * 4), language="en")
    assert words(result.text) == 4 * words("window")
    assert_in_order(result)


def test_files_share_batches_and_a_bad_one_fails_alone(whisper_tiny):
    audios = [clip("garden"), "missing.wav", np.zeros(0, np.float32), clip("library"), clip("window")]
    results = whisper_tiny.transcribe_many(iter(audios), language="en", batch_size=2, padding="mel")
    assert isinstance(results[1], InputError) and results[2] == Transcript("", [], "en", 0.0)
    assert [words(results[i].text) for i in (0, 3, 4)] == [words(n) for n in ("garden", "library", "window")]


@pytest.mark.parametrize("sequential", [False, True])
def test_clip_ranges_may_run_past_the_end(whisper_tiny, sequential):
    audio, options = join("garden", 1, "window"), {"language": "en", "sequential": sequential}
    result = whisper_tiny.transcribe(audio, clip_timestamps="5,500,600,700", **options)
    assert words(result.text) == words("window") and result.segments[0].start >= 5
    assert whisper_tiny.transcribe(audio, clip_timestamps=[60], **options).segments == []


def test_sampling_repeats_itself_and_follows_the_seed(whisper_tiny):
    options = {"language": "en", "temperature": 1.3, "best_of": 2, "no_speech_threshold": None}
    first, again = whisper_tiny.transcribe_many([clip("letter")] * 2, batch_size=1, **options)
    other = whisper_tiny.transcribe(clip("letter"), seed=1, **options)
    assert first == again != other


def test_a_prompt_too_long_for_the_context_is_cut_and_stays_text(whisper_tiny):
    prompt = "Notes <|endoftext|> on housework. " * 200
    with pytest.warns(UserWarning, match="only the last"):
        result = whisper_tiny.transcribe(
            clip("window"), initial_prompt=prompt, hotwords=["kitchen"], beam_size=2
        )
    assert " ".join(words("window")) in " ".join(words(result.text))


@pytest.mark.parametrize(("length", "vad"), [(0, True), (200, True), (0, False), (1, False), (500, False)])
def test_a_few_samples_give_nothing(whisper_tiny, length, vad):
    options = {"language": "en", "temperature": 0, "word_timestamps": True, "vad": vad}
    assert whisper_tiny.transcribe(hiss(1)[:length], **options).segments == []


def test_a_gpus_schedule_gives_the_same_transcripts(whisper_tiny, monkeypatch, tmp_path):
    soundfile.write(silent := tmp_path / "silent.wav", np.zeros(48000), 16000)
    paths = [CLIPS / "garden.ogg", silent, "missing.wav", CLIPS / "library.ogg", CLIPS / "window.ogg"]
    started, start = [], worker.Worker
    monkeypatch.setattr(worker, "Worker", lambda: started.append(1) or start())
    monkeypatch.setattr(ahead, "WORTH_A_PROCESS", 0)
    monkeypatch.setattr(whisper_tiny.ops, "on_gpu", True)
    monkeypatch.setattr(whisper_tiny.ops, "encoder_batch_size", 8)
    results = whisper_tiny.transcribe_many(paths)
    assert started and isinstance(results.pop(2), InputError)
    assert [words(r.text) for r in results] == [words("garden"), [], words("library"), words("window")]


@pytest.mark.parametrize("vad", [True, False])
def test_silence_noise_and_music_give_no_text(whisper_tiny, vad):
    results = whisper_tiny.transcribe_many([join(6), hiss(6), band(6)], vad=vad, temperature=0)
    assert results == [Transcript("", [], None, 6.0)] * 3


def test_hard_speech_is_kept(whisper_tiny):
    audios = [1e-4 * clip("window"), mix(clip("window"), hiss, 3), mix(clip("window"), band, 3)]
    for result in whisper_tiny.transcribe_many(audios, language="en"):
        assert len(set(words(result.text)) & set(words("window"))) >= 9, result.text


def test_phrases_between_music_share_a_pass_and_keep_their_times(whisper_tiny, encoded):
    first, second = whisper_tiny.transcribe(join(melody(14), "thanks", melody(25), "window")).segments
    assert (words(first.text), words(second.text), len(encoded)) == (words("thanks"), words("window"), 1)
    assert (first.start, second.start) == pytest.approx((14, 39 + len(clip("thanks")) / 16000), abs=0.3)


def test_openai_whispers_decoding_options(whisper_tiny, capsys):
    given = {"fp16": False, "suppress_blank": False, "max_initial_timestamp": None, "language": "en"}
    [segment] = whisper_tiny.transcribe(clip("window"), verbose=True, patience=1, **given).segments
    assert capsys.readouterr().out.endswith(f"]{segment.text}\n") and words(segment.text) == words("window")
    options = {"prefix": " ".join(segment.text.split()[:2]), "sample_len": 3, "without_timestamps": True}
    [rest] = whisper_tiny.transcribe(clip("window"), sequential=True, **options, **given).segments
    assert rest.tokens == segment.tokens[2:5]


def test_an_input_that_fails_with_a_full_batch_does_not_end_the_call(whisper_tiny, monkeypatch):
    encode = Passes.encode

    def failing(self, batch):
        if len(batch[0].samples) > 10 * 16000:
            raise InputError("too long")
        return encode(self, batch)

    monkeypatch.setattr(Passes, "encode", failing)
    bad, good = whisper_tiny.transcribe_many([np.tile(LONG, 4), clip("window")], batch_size=1, vad=False)
    assert isinstance(bad, InputError) and words(good.text) == words("window")


def test_digital_silence_is_not_speech_whatever_the_detector_says(whisper_tiny, monkeypatch):
    """What it says there depends on how the machine's BLAS rounds."""
    monkeypatch.setattr(VoiceDetector, "probabilities", lambda _, x: np.zeros((len(x), 589, 7), np.float32))
    assert whisper_tiny.transcribe(np.zeros(12 * 16000, np.float32)).segments == []
