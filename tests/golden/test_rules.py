"""The logit rules and the token-to-segment step against openai-whisper's vectors."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from refimpl.engine.rows import FIELDS, unpack
from refimpl.reference import sampling
from refimpl.reference.sampling import Masks, Rows, Rules, Timestamps
from refimpl.registry import open_backend
from refimpl.testing import Plain
from refimpl.whisper.decoding import DecodingResult
from refimpl.whisper.options import whisper_options
from refimpl.whisper.sequential import Sequential, cut
from refimpl.whisper.tokenizer import PUBLISHED, Tokenizer
from refimpl_backends.cpu import sampling as cpu_sampling


@pytest.fixture(
    scope="module",
    params=[(name, times) for name in ("english", "multilingual", "v3") for times in (True, False)],
    ids=str,
)
def batch(request, golden):
    """The cases that share their rules, as one batch: (cases, allowed, logits, state, rules)."""
    vectors = json.loads((golden / "rules" / "logit_rules.json").read_text())
    cases = [case for case in vectors["cases"] if (case["vocabulary"], case["timestamps"]) == request.param]
    words = vectors["vocabularies"][request.param[0]]
    logits = np.full((len(cases), words["size"]), vectors["floor"], np.float32)
    allowed, state = np.zeros(logits.shape, bool), np.zeros((FIELDS + 9, len(cases)), np.int32)
    rows = unpack(state)
    for i, case in enumerate(cases):
        for start, stop, value in case["logits"]:
            logits[i, start:stop] = value
        for start, stop in vectors["masks"][case["allowed"]]:
            allowed[i, start:stop] = True
        rows.num_generated[i], rows.max_new_tokens[i] = len(case["history"]), 9
        rows.output_ids[i, : rows.num_generated[i]] = case["history"]
    controls = PUBLISHED[words["size"]]
    assert (controls.eot, controls.timestamp_begin) == (words["eot"], words["timestamp_zero"])
    at = Timestamps(controls.eot, controls.timestamp_begin) if request.param[1] else None
    rules = Rules((controls.eot,), tuple(words["suppressed"]), tuple(words["suppressed_first"]), at)
    return cases, allowed, logits, state, rules


@pytest.mark.parametrize(
    "constrain",
    [lambda *args: sampling.apply_rules(np, *args), cpu_sampling.apply_rules],
    ids=["numpy", "cpu"],
)
def test_the_same_tokens_are_allowed(batch, constrain):
    cases, allowed, logits, state, rules = batch
    masks = Masks(*(np.isin(np.arange(logits.shape[1]), getattr(rules, name)) for name in Masks._fields))
    got = constrain(logits, unpack(state), rules, masks) > -np.inf
    assert [case["name"] for case, same in zip(cases, (got == allowed).all(axis=1)) if not same] == []


def test_the_same_token_is_chosen_with_the_same_score(batch, backend):
    cases, _, logits, state, rules = batch
    rows = Rows(**Plain(open_backend(backend, "float32")).next_token(logits, state, rules, 0))
    assert rows.output_ids[np.arange(len(cases)), rows.num_generated - 1].tolist() == [
        case["token"] for case in cases
    ]
    assert rows.sum_logprob.tolist() == pytest.approx([case["logprob"] for case in cases], abs=1e-5)


def test_tokens_are_cut_into_the_same_segments(golden):
    vectors = json.loads((golden / "rules" / "segments.json").read_text())
    assert len(vectors["cases"]) == 61
    for case in vectors["cases"]:
        seek, (pieces, advance, _) = (
            case["seek"],
            cut(case["tokens"], vectors["timestamp_zero"], case["frames"]),
        )
        assert seek + advance == case["next_seek"], case["name"]
        for (start, end, tokens), segment in zip(pieces, case["segments"], strict=True):
            assert ((seek + start) / 100, (seek + end) / 100) == (segment["start"], segment["end"]), case[
                "name"
            ]
            assert tokens == segment["tokens"] or not segment["text"], case["name"]


def test_the_sequential_mode_settles_each_window_the_same_way(golden):
    """With blank and empty segments cleared, which takes the tokenizer."""
    options = whisper_options(sequential=True)
    mode = Sequential(SimpleNamespace(tokenizer=Tokenizer(None, 51865), options=options, language="en"))
    for case in json.loads((golden / "rules" / "segments.json").read_text())["cases"]:
        result = DecodingResult(case["tokens"], True, "en", 0.0, 0.0, 1.0, 0.0)
        with pytest.raises(StopIteration) as finished:
            next(mode.settle(None, case["seek"], case["frames"], result))
        settled, resume = finished.value.value
        got = [  # rounded as the generator rounds upstream's
            {"start": round(s.start, 3), "end": round(s.end, 3), "text": s.text, "tokens": s.tokens}
            for s in settled
        ]
        assert (got, resume) == (case["segments"], case["next_seek"]), case["name"]
