"""The decoding loop, through `generate` and directly."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import refimpl
from refimpl import BackendError, InputError
from refimpl.engine import Request
from refimpl.reference.ops import log_softmax

IDS = [1, 50, 60]


@pytest.fixture(scope="module")
def gpt(golden):
    return refimpl.load(golden / "auristream" / "checkpoint", "numpy")


def test_stop_and_suppressed_tokens(model, encoded):
    free = model.generate(IDS, encoded, 8, 2.0, seed=1, stop_tokens=())
    assert (len(free.tokens), free.finish_reason) == (8, "length")
    stopped = model.generate(IDS, encoded, 8, 2.0, seed=1, stop_tokens={free.tokens[3]}, return_logits=True)
    assert (stopped.tokens, stopped.finish_reason, len(stopped.logits)) == (free.tokens[:3], "stop", 4)
    other = model.generate(IDS, encoded, 8, 2.0, seed=1, stop_tokens=(), suppress_tokens=free.tokens)
    assert not set(other.tokens) & set(free.tokens)
    assert model.generate(IDS, encoded, 0).tokens == []


def test_seeds(model, encoded):
    def draw(seed):
        return model.generate(IDS, encoded, 8, 3.0, seed=seed, stop_tokens=()).tokens

    assert draw(5) == draw(5) != draw(6)
    assert draw(None) != draw(None)


def test_generation_ends_with_the_context(model, encoded):
    result = model.generate([7] * (model.net.context - 2), encoded, 100, stop_tokens=())
    assert (len(result.tokens), result.finish_reason) == (2, "length")


def test_the_cache_grows_without_losing_anything(gpt):
    result = gpt.generate([1, 2], max_new_tokens=660, temperature=1.0, seed=0, return_logits=True)
    expected = gpt.logits([1, 2, *result.tokens[:-1]])[1:]
    assert np.abs(result.logits - expected).max() < 1e-4 * np.abs(expected).max()


def test_a_wide_enough_beam_finds_the_best_pair(gpt):
    first = log_softmax(np, gpt.logits([1, 2])[-1])
    pairs = np.stack([first[t] + log_softmax(np, gpt.logits([1, 2, t])[-1]) for t in range(len(first))])
    (job,) = gpt.run([Request([1, 2], 2, beams=len(first))], 1)
    assert tuple(job.best.tokens) == np.unravel_index(pairs.argmax(), pairs.shape)


def test_every_beam_keeps_its_own_history(gpt):
    jobs = gpt.run([Request([1, 2], 9, beams=4), Request([5, 6, 7], 6, beams=3)], 2)
    for job in jobs:
        assert len({tuple(beam.tokens) for beam in job.ended}) == job.request.beams
        for beam in job.ended:
            logits = gpt.logits([*job.request.prompt, *beam.tokens[:-1]])[-len(beam.tokens) :]
            assert beam.score == pytest.approx(
                log_softmax(np, logits)[range(len(logits)), beam.tokens].sum(), abs=1e-3
            )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokens": [1, 401]}, "id 401 at index 1"),
        ({"tokens": [-1]}, "out of range"),
        ({"tokens": [1.5]}, "whole numbers"),
        ({"tokens": "hello"}, "whole numbers"),
        ({"tokens": []}, "empty"),
        ({"tokens": [1] * 449}, "context"),
        ({"audio": None}, "needs audio"),
        ({"audio": np.array([0, np.nan, 0] * 99)}, "NaN"),
        ({"audio": np.zeros(31 * 16000)}, "30 s"),
        ({"audio": "missing.wav"}, "missing.wav"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
        ({"seed": -1}, "seed"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"stop_tokens": [999]}, "stop_tokens"),
        ({"suppress_tokens": range(401)}, "no token"),
        ({"tokens": [IDS, IDS], "audio": [np.zeros(9)]}, "2 prompts"),
    ],
)
def test_bad_input_is_named(model, encoded, change, cause):
    with pytest.raises(InputError, match=cause):
        model.generate(**{"tokens": IDS, "audio": encoded} | change)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("beams", [None, 2])
def test_logits_that_are_not_finite_are_an_error_not_a_token(folder, encoded, beams, backend):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.decoder.layer_norm.bias"][3] = np.nan
    save_file(tensors, folder / "model.safetensors")
    spoilt = refimpl.load(folder, backend)
    request = Request(IDS, 3, *spoilt.encode_audio([IDS], [encoded], 16000), beams=beams)
    with pytest.raises(BackendError, match="not finite"):
        spoilt.run([request], 1)


@pytest.mark.parametrize("kind", [{"samples": 3, "temperature": 1.0}, {"beams": 3}], ids=["samples", "beams"])
def test_every_row_of_a_job_hears_the_prompt_that_one_of_them_read(model, encoded, kind):
    prompts = [[1, 50, 60, 70], [1, 9, 8, 7]]
    requests = (Request(prompt, 5, encoded, seed=i, **kind) for i, prompt in enumerate(prompts))
    jobs = model.run(requests, 2)
    for prompt, job in zip(prompts, jobs):
        assert len({tuple(row.tokens) for row in job.ended}) == 3
        for row in job.ended:
            logprobs = log_softmax(np, model.logits(prompt + row.tokens, encoded))[3:-1]
            assert row.score == pytest.approx(logprobs[np.arange(5), row.tokens].sum(), abs=1e-3)
