import json
import os
from itertools import pairwise

import numpy as np
import pytest
import soundfile
from transcription.signals import join

import refimpl
from refimpl.cli import main

cut_short = pytest.mark.filterwarnings("ignore:.*was cut at the limit")


def bursts(seconds):
    """Noise, with a pause in the last half second of every seven."""
    t = np.arange(seconds * 16000) / 16000
    return (0.1 * np.random.default_rng(0).standard_normal(len(t)) * np.where(t % 7 < 6.5, 1, 1e-3)).astype(
        "f"
    )


@pytest.mark.parametrize(("language", "code"), [(None, None), ("nl", "nl"), ("German", "de")])
def test_it_is_the_raw_model_on_the_transcription_prompt(model, inputs, language, code):
    audio = inputs.clips("loud_then_quiet")[0]
    prompt = [1, 3, 25, *[24] * 750, 4, *(model.tokenizer.encode(f"lang:{code}") if code else []), 34]
    with pytest.warns(UserWarning, match="from 0.0 to 41.0 s was cut at the limit of 8 tokens"):
        result = model.transcribe(audio, language=language, max_new_tokens=8, vad=False)
    (segment,) = result.segments
    assert segment.tokens == model.generate(prompt, audio, 8).tokens
    assert result.text == model.tokenizer.decode(segment.tokens).strip()
    assert (segment.start, segment.end, result.duration, result.language) == (0, 41, 41, code)


def assert_covers(result, seconds, longest):
    edges = [0, *(segment.end for segment in result.segments)]
    assert [(segment.start, segment.end) for segment in result.segments] == list(pairwise(edges))
    assert [segment.id for segment in result.segments] == list(range(len(edges) - 1))
    assert edges[-1] == seconds and max(np.diff(edges)) <= longest
    assert all(edge % 7 >= 6.5 for edge in edges[1:-1])


def test_a_recording_beyond_the_context_is_cut_at_pauses(edited, script):
    model = refimpl.load(edited({"max_position_embeddings": 1100}), "cpu")
    script(model, [*model.tokenizer.encode("so."), 2])
    result = model.transcribe(bursts(150), vad=False)
    assert_covers(result, 150, 60)
    assert result.text == "so. so. so."


@cut_short
def test_each_piece_hears_its_own_samples_in_any_batch(model):
    audio, options = bursts(50), {"piece_seconds": 20, "max_new_tokens": 6, "vad": False}
    first, missing, empty, last = model.transcribe_many(
        [audio, "absent.wav", audio[:0], audio[:9000]], **options
    )
    assert_covers(first, 50, 20)
    for segment in first.segments:
        piece = audio[round(segment.start * 16000) : round(segment.end * 16000)]
        (alone,) = model.transcribe(piece, **options).segments
        assert (alone.tokens, alone.avg_logprob) == (
            segment.tokens,
            pytest.approx(segment.avg_logprob, abs=1e-5),
        )
    assert "absent.wav" in str(missing) and "empty" in str(empty)
    assert last.text == model.transcribe(audio[:9000], **options).text
    assert [s.tokens for s in model.stream(audio, batch_size=1, **options)] == [
        s.tokens for s in first.segments
    ]


@pytest.mark.filterwarnings("error")
def test_a_piece_whose_text_does_not_fit_is_heard_again_in_parts(edited, script):
    model = refimpl.load(edited({"max_position_embeddings": 1100}), "cpu")
    script(model, lambda prompt: [197] if prompt > 750 else [198, 2])
    result = model.transcribe(bursts(75), vad=False)
    assert_covers(result, 75, 30)
    assert result.text == "b b b"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"word_timestamps": True}, "word_timestamps is not an option of Voxtral"),
        ({"task": "translate"}, "ask for it in chat"),
        ({"language": "[TRANSCRIBE]"}, "unknown language"),
        ({"piece_seconds": 3600}, "from 1 to 1830"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_bad_options_are_refused_at_once(model, options, cause):
    with pytest.raises(refimpl.InputError, match=cause):
        model.stream("absent.wav", **options)


@cut_short
def test_only_speech_is_heard(model):
    assert model.transcribe(bursts(20), max_new_tokens=2).segments == []
    [segment] = model.transcribe(join(20, "window", 20), max_new_tokens=2).segments
    assert 19.5 < segment.start < 20.1 and 23 < segment.end < 24.5


@cut_short
def test_the_command(model, folder, tmp_path, capsys):
    soundfile.write(path := tmp_path / "a.wav", bursts(25), 16000)
    options = ["--language", "en", "--piece-seconds", "20", "--max-new-tokens", "6", "-f", "json", "--no-vad"]
    assert main(["transcribe", str(path), "-m", str(folder), "--backend", "cpu", *options]) == 0
    written = json.loads(capsys.readouterr().out)
    assert (
        written["text"]
        == model.transcribe(path, language="en", piece_seconds=20, max_new_tokens=6, vad=False).text
    )
    assert len(written["segments"]) == 2


@pytest.mark.skipif(
    not os.environ.get("REFIMPL_VOXTRAL"), reason="set REFIMPL_VOXTRAL to Mini's name or folder"
)
def test_the_published_ids_for_the_jfk_clip(speech):
    """They are from the tests of tekken-rs."""
    published = "4998 1878 1044 2036 20574 20999 1044 4237 1605 2549 2143 6816 1710 1653 1394 1636 1044 4237 "
    published += "2549 1636 1710 1653 1394 2143 6816 1046"
    result = refimpl.load(os.environ["REFIMPL_VOXTRAL"]).transcribe(speech / "jfk.wav", language="en")
    assert result.segments[0].tokens == list(map(int, published.split()))
