"""Whisper's methods, its options, and checkpoints that lack files or abilities."""

import json

import numpy as np
import pytest
from pages import ROOT, blocks, run
from transcription.signals import clip, silence, words

import refimpl
from refimpl import CheckpointError, InputError
from refimpl.families import load_random
from refimpl.reference import mel
from refimpl.whisper import bench as whisper_bench
from refimpl.whisper.checkpoint import alignment_heads
from refimpl.whisper.options import whisper_options
from refimpl.whisper.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def toy(golden):
    return refimpl.load(golden / "whisper" / "checkpoint", "cpu")


def copy_of(model, folder, *names):
    for name in ("config.json", "model.safetensors", *names):
        (folder / name).symlink_to(model.folder / name)
    return folder


def test_encode_from_audio_or_features_can_stand_for_the_audio(toy):
    audio = clip("yes")
    encoded = toy.encode(audio)
    features = mel.log_mel(toy.ops, np.pad(audio, (0, 480_000 - len(audio)))[None], 80).swapaxes(1, 2)
    assert encoded.shape == (1500, 128) and toy.encode(features=features).shape == (1, 1500, 128)
    np.testing.assert_allclose(toy.encode(features=features[0]), encoded, atol=1e-5)
    np.testing.assert_allclose(toy.logits([1, 5], encoded), toy.logits([1, 5], audio), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.logits([1], silence(30.01)), "30.01 s is more than the 30 s"),
        (lambda m: m.generate([1]), "needs audio"),
        (lambda m: m.encode(), "either audio or features"),
        (lambda m: m.encode(features=np.zeros((3000, 80))), r"shape \[80, 3000\]"),
        (lambda m: m.logits([1], np.full((1500, 128), np.nan)), "finite"),
    ],
)
def test_raw_calls_refuse_what_they_cannot_use(toy, call, message):
    with pytest.raises(InputError, match=message):
        call(toy)


def test_generate_stops_by_default(whisper_tiny):
    result = whisper_tiny.generate([50258, 50259, 50359, 50363], clip("window"))
    assert result.finish_reason == "stop"
    assert words(whisper_tiny.tokenizer.decode(result.tokens)) == words("window")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beamsize": 5}, "did you mean beam_size"),
        ({"language": "germn"}, "did you mean german"),
        ({"task": "summarise"}, "transcribe or translate"),
        ({"temperature": [0, -1]}, "temperature"),
        ({"patience": 1e308}, "patience must be a finite number from"),
        ({"beam_size": 10**9}, "at most 100"),
        ({"best_of": 10**400}, "at most 100"),
        ({"initial_prompt": " " * 2_000_000}, "the limit is 100000"),
        ({"clip_timestamps": "10,5"}, "never go back"),
        ({"clip_timestamps": "a,b"}, "numbers"),
        ({"word_timestamps": "False"}, "True or False"),
        ({"suppress_tokens": [60000]}, "out of range"),
        ({"language": "yue"}, "no token for"),
    ],
)
def test_bad_options_are_refused_before_any_work(whisper_tiny, options, message):
    with pytest.raises(InputError, match=message):
        whisper_tiny.stream("missing.wav", **options)


def test_languages_by_name_and_locale():
    given = ["German", "pt-BR", "zh_CN", "Haitian Creole", "auto"]
    assert [whisper_options(language=name).language for name in given] == ["de", "pt", "zh", "ht", None]


def test_a_fine_tune_with_only_its_weights_gives_words(whisper_tiny, tmp_path):
    model = refimpl.load(copy_of(whisper_tiny, tmp_path), "cpu")
    [segment] = model.transcribe(clip("window"), word_timestamps=True).segments
    assert [word.word.strip(" ?").lower() for word in segment.words] == words("window")
    assert 1.5 < segment.words[7].start < 2.5


@pytest.mark.parametrize("listed", [[[2, 2], [31, 0]], [[2, 6]], [], "heads", [[1]]])
def test_invalid_alignment_heads_give_way_to_the_upper_half(whisper_tiny, tmp_path, listed):
    (tmp_path / "generation_config.json").write_text(json.dumps({"alignment_heads": listed}))
    assert alignment_heads(tmp_path, whisper_tiny.weights.decoder) == {2: [*range(6)], 3: [*range(6)]}


def test_tokenizer_json_alone_serves_even_a_longer_vocabulary(whisper_tiny, tmp_path):
    tokenizer = Tokenizer(copy_of(whisper_tiny, tmp_path, "tokenizer.json"), 51870)
    assert (tokenizer.ids, tokenizer.controls) == (
        whisper_tiny.tokenizer.ids,
        whisper_tiny.tokenizer.controls,
    )


def test_a_model_that_is_not_whispers_size_cannot_transcribe(toy):
    with pytest.raises(CheckpointError, match="vocabulary of 401"):
        toy.transcribe(clip("yes"))


def test_english_only_models():
    model = refimpl.load("tiny.en", "cpu")
    result = model.transcribe(clip("window"), word_timestamps=True)
    assert (result.language, words(result.text)) == ("en", words("window"))
    for options in ({"language": "de"}, {"task": "translate"}):
        with pytest.raises(InputError, match="only English"):
            model.transcribe(clip("window"), **options)


def test_turbo_is_not_left_to_translate_unremarked(monkeypatch):
    monkeypatch.setitem(whisper_bench.SIZES, "narrow turbo", (whisper_bench.config(64, 1, 4, v3=True), 4e6))
    with pytest.warns(UserWarning, match="not trained to translate"):
        load_random("narrow turbo", "cpu").transcribe(silence(0), task="translate")


def test_a_missing_vocabulary_is_downloaded_to_cache_dir(whisper_tiny, tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(whisper_tiny.folder / name)
    tokenizer = refimpl.load(folder, "cpu", cache_dir=str(tmp_path / "cache")).tokenizer
    assert tokenizer.encode(" Hello") == whisper_tiny.tokenizer.encode(" Hello")
    assert list((tmp_path / "cache").rglob("vocab.json"))


def test_transcription_runs_on_any_array_module():
    model = refimpl.load("tiny", pytest.importorskip("array_api_strict"))
    [segment] = model.transcribe(clip("window"), word_timestamps=True, sample_len=4).segments
    assert words(segment.text) == words("window")[:4] and segment.words[1].probability > 0.5


def test_without_the_detectors_weights_it_says_so_and_goes_on(monkeypatch):
    def offline(*_):
        raise CheckpointError("offline")

    monkeypatch.setattr("refimpl.vad.fetch", offline)
    with pytest.warns(UserWarning, match="without the voice detector"):
        assert words(refimpl.load("tiny").transcribe(clip("window")).text) == words("window")


def test_the_examples_of_the_pages(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    run(*blocks("docs/migrating.md", "python"))
    assert capsys.readouterr().out.count("morning train") == 2
