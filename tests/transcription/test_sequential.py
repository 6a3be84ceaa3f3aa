"""Against openai-whisper's results, which make_expected.py recorded."""

import json
from pathlib import Path

import pytest
from transcription.signals import join

from refimpl.whisper.tokenizer import Tokenizer

EXPECTED = json.loads((Path(__file__).parent / "expected.json").read_text())


@pytest.mark.parametrize("case", EXPECTED["cases"])
def test_same_as_openai_whisper(whisper_tiny, case):
    options, theirs = EXPECTED["cases"][case]
    ours = whisper_tiny.transcribe(join(*EXPECTED["parts"]), sequential=True, temperature=0, **options)
    assert (ours.text, ours.language) == (theirs["text"], theirs["language"])
    for a, b in zip(ours.segments, theirs["segments"], strict=True):
        assert (a.id, a.seek, a.tokens) == (b["id"], b["seek"], b["tokens"])
        for key in ("start", "end", "avg_logprob", "no_speech_prob", "compression_ratio"):
            assert getattr(a, key) == pytest.approx(b[key], abs=1e-3)
        for word, other in zip(a.words or [], b.get("words", []), strict=True):
            assert word.word == other["word"]
            assert (word.start, word.end) == pytest.approx((other["start"], other["end"]), abs=0.04)
            assert word.probability == pytest.approx(other["probability"], abs=1e-3)


def test_tokenizer_matches_and_control_tokens_stay_text(whisper_tiny):
    text, ids = EXPECTED["encoded"]
    assert whisper_tiny.tokenizer.encode(text) == ids
    assert whisper_tiny.tokenizer.decode([50258, *ids, 50364]) == text


@pytest.mark.parametrize(("kind", "size"), [("tiny", 51865), ("tiny.en", 51864), ("tiny", 51866)])
def test_a_folder_without_a_vocabulary_gets_its_base_models(tmp_path, kind, size):
    assert Tokenizer(tmp_path, size).symbols == EXPECTED["symbols"][kind]
