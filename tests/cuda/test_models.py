"""Whole tiny models through the cuda backend's own Python and kernels."""

import threading

import numpy as np
import pytest

from refimpl.engine import Job, Request
from refimpl.reference.sampling import Rules, Timestamps
from refimpl.transcription.features import Window
from refimpl.whisper.passes import Passes, first_logits

AUDIO = 0.1 * np.random.default_rng(0).standard_normal(24000, np.float32)
IDS = [1, *np.random.default_rng(1).integers(40, 60, 40).tolist()]
FAMILIES = ["whisper", "voxtral", "auristream"]


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def encoded(golden):
    import refimpl

    return refimpl.load(golden / "whisper" / "checkpoint", "cpu").encode(AUDIO)


@pytest.mark.parametrize(
    ("family", "dtype"), [("whisper", "float16"), ("voxtral", "bfloat16"), ("auristream", "float16")]
)
def test_logits_are_as_close_as_rounding_each_op_allows(tiny, family, dtype):
    """The yardstick is the reference with every op's result rounded to 16 bits."""
    tokens = {"voxtral": [1, *[24] * 375, *IDS]}.get(family, IDS)
    audio = None if family == "auristream" else AUDIO
    exact, rounded = (tiny(family, *choice).logits(tokens, audio) for choice in [["cpu"], ["cupy", dtype]])
    assert error(tiny(family, "cuda", dtype).logits(tokens, audio), exact) <= 1.5 * error(rounded, exact)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_cached_steps_match_the_reference_pass(tiny, family, dtype, encoded):
    audio = encoded if family == "whisper" else None
    model = tiny(family, "cuda", dtype)
    result = model.generate(IDS[:9], audio, 5, stop_tokens=(), suppress_tokens=[24], return_logits=True)
    expected = tiny(family, "numpy", dtype).logits(IDS[:9] + result.tokens[:-1], audio)[8:]
    assert error(result.logits, expected) < (0.004 if model.ops.dtype == np.float16 else 0.032)
    assert (
        result.tokens
        == np.delete(np.arange(model.net.vocabulary), 24)[np.delete(result.logits, 24, 1).argmax(1)].tolist()
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_replay_equals_eager_on_a_second_request_too(tiny, family, encoded):
    recorded, eager = tiny(family), tiny(family)
    eager.ops.capture_graph = lambda step: step
    graphs = []
    recorded.ops.device.capture_graph = lambda step, record=recorded.ops.device.capture_graph: (
        graphs.append(record(step)) or graphs[-1]
    )
    for seed, prompts in enumerate([[IDS[:3], IDS[:7], IDS[:3]], [IDS[5:11], IDS[2:4], IDS[9:12]]]):
        audio = encoded * (1 + seed) if family == "whisper" else None
        first, second = (
            model.generate(prompts, audio, 11, 1.0, top_p=0.9, seed=seed, stop_tokens=())
            for model in (recorded, eager)
        )
        assert first == second
        assert all(len(row.tokens) == 11 for row in first)
    assert graphs


@pytest.mark.parametrize("family", ["whisper", "voxtral"])
def test_recorded_encoder_and_prefill_follow_their_inputs(tiny, family):
    """The first request runs eagerly and the second is recorded. The third repeats the first."""
    model = tiny(family)
    audio_rows = [24] * 375 * (family == "voxtral")
    requests = [([1, *audio_rows, *IDS[1:4]], AUDIO), ([*IDS[5:8], *audio_rows, 1], AUDIO[::3])]
    first, second, third = (model.generate(*requests[i], 1, return_logits=True).logits for i in (0, 1, 0))
    assert all(replay for _, _, replay in model.ops.passes.values()) and model.ops.passes
    assert np.array_equal(first, third) and not np.array_equal(first, second)


def test_rows_refill_and_match_single_runs(tiny):
    model = tiny("auristream")
    prompts = [IDS[i : i + 6] for i in range(4)]
    options = {"max_new_tokens": 12, "temperature": 1.0, "stop_tokens": range(0, model.net.vocabulary, 5)}
    batched = model.generate(prompts, seed=3, batch_size=2, **options)
    assert batched == [model.generate(prompt, seed=3 + i, **options) for i, prompt in enumerate(prompts)]
    assert len({len(row.tokens) for row in batched}) > 1


@pytest.mark.parametrize("dtype", ["float16", "int8", "fp8"])
def test_a_batch_without_cross_attention_keys_and_values(tiny, dtype, encoded):
    """A short and a long prefill, then steps from a graph, against the reference's one pass."""
    if dtype == "fp8" and tiny("whisper").ops.device.arch < 89:
        pytest.skip("this card has no fp8")
    model, exact = tiny("whisper", "cuda", dtype), tiny("whisper", "numpy", dtype)
    model.ops.cross_kv_layer_bytes = 0
    audio = [exact.ops.round_to_fp8(x) for x in (encoded, encoded[::-1] / 2)]
    for prompt in (IDS[:3], IDS[:20]):
        results = model.generate([prompt] * 2, audio, 3, stop_tokens=(), return_logits=True)
        for result, x in zip(results, audio):
            assert error(result.logits, exact.logits(prompt + result.tokens[:-1], x)[-3:]) < 0.004
    caches = model.scheduler.batches.all[0].cache.arrays
    assert caches.cross is None and caches.encoded.itemsize == (1 if dtype == "fp8" else 2)


def test_an_fp8_encoder_is_as_close_to_float32_as_the_references(tiny, encoded):
    """A last bit can change a rounding to fp8, so two correct encoders differ by a part of its error."""
    if tiny("whisper").ops.device.arch < 89:
        pytest.skip("this card has no fp8")
    got, expected = (tiny("whisper", backend, "fp8").encode(AUDIO) for backend in ("cuda", "cpu"))
    assert error(got, expected) < error(got, encoded) < 1.05 * error(expected, encoded)


@pytest.mark.parametrize("cross_kv_layer_bytes", [None, 0])
def test_beams_and_samples_share_a_batch(tiny, encoded, cross_kv_layer_bytes):
    def search(model):
        model.ops.cross_kv_layer_bytes = cross_kv_layer_bytes
        with model.ops.active():
            audio = model.ops.narrow(model.ops.asarray(encoded))
        rules = Rules((300,), timestamps=Timestamps(300, 310))
        requests = [
            Request(IDS[:3], 6, audio, rules=rules, beams=3, probe=0, probe_tokens=range(7, 9)),
            Request(IDS[:4], 6, audio, 0.5, rules=rules, samples=2),
            Request(IDS[:2], 6, audio, 0.5, rules=Rules(top_k=2)),
        ]
        return model.run(requests, 3)

    got, expected = search(tiny("whisper")), search(tiny("whisper", "numpy"))
    assert [job.best.tokens for job in got] == [job.best.tokens for job in expected]
    assert [job.best.score for job in got] == pytest.approx([job.best.score for job in expected], abs=0.05)
    assert got[0].probed == pytest.approx(expected[0].probed, rel=0.02)


@pytest.mark.parametrize("timestamps", [None, Timestamps(30, 40)])
def test_beams_ranked_on_the_card_are_those_that_the_host_ranks(tiny, timestamps, emulated):
    """One search ends the batch, before its padding, and others end at stop tokens along the way."""
    rules, length = Rules(tuple(range(5, 30, 8)), timestamps=timestamps), 10 if emulated else 70
    requests = [
        Request(IDS[:3], length, rules=rules, beams=5, patience=4),
        Request(IDS[:4], length, None, 0.7, rules=rules),
        Request(IDS[4:6], 8, rules=rules, beams=1),
        Request(IDS[7:9], length, rules=rules, beams=4, patience=9),
    ]

    def search(steps):
        model, taken = tiny("auristream", dtype="float16"), []
        model.ops.beam_steps_per_sync, model.ops.bucket = steps, lambda rows: 16
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Job, "beam_step", lambda *a, step=Job.beam_step: taken.append(1) or step(*a))
            return [[(h.tokens, h.score) for h in job.ended] for job in model.run(requests, 4)], len(taken)

    (got, fewer), (expected, on_host) = search(6), search(1)
    assert got == expected and fewer < 0.7 * on_host


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.embed(IDS, layers="all", window=32),
        lambda model: model.embed(IDS, bins=0.05),
        lambda model: np.concatenate(model.embed([IDS, IDS[:7], IDS[9:]], normalize="learned")),
        lambda model: np.concatenate(model.logits([IDS[:2], IDS[:30], IDS[5:6]])),
        lambda model: model.logits(IDS, heads="all", window=32),
        lambda model: model.attention_maps(IDS, "all"),
        lambda model: model.score(IDS).surprisal[1:],
        lambda model: np.array(model.loss(IDS)),
    ],
)
def test_results_reach_the_host_whole(tiny, call):
    assert error(call(tiny("auristream", dtype="float16")), call(tiny("auristream", "numpy"))) < 1e-2


@pytest.mark.parametrize("options", [{"window": 2, "hop": 1, "bins": 1}, {"overlap": 4, "normalize": "l2"}])
def test_windows_of_audio_share_a_batch(tiny, options):
    models = tiny("voxtral", dtype="float16"), tiny("voxtral", "numpy")
    got, expected = (np.concatenate(model.embed([AUDIO, AUDIO[:900]], 0, **options)) for model in models)
    assert error(got, expected) < 1e-2


def test_threads_share_a_model(tiny):
    model, results = tiny("auristream"), {}

    def work(i):
        results[i] = model.generate(IDS[i : i + 5], max_new_tokens=10, seed=i)

    threads = [threading.Thread(target=work, args=[i]) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {i: model.generate(IDS[i : i + 5], max_new_tokens=10, seed=i) for i in range(3)}


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_phrases_in_short_windows(tiny, dtype):
    """The encoder at another length, and the decoder's first step on those states."""

    def logits(model):
        ops, passes = model.ops, Passes(model.ops, model.scheduler, model.weights, None, {})
        [states] = passes.encode_phrases([[Window(AUDIO, "audio"), Window(AUDIO[::3], "mel")]])
        with ops.active():
            audio, tokens = states.reshape(2, 300, -1), ops.asarray(np.ones((2, 1), np.int32))
            return ops.to_numpy(first_logits(ops, model.weights.decoder, audio, tokens))

    got, expected = (logits(tiny("whisper", backend, dtype)) for backend in ("cuda", "numpy"))
    assert error(got, expected) < 0.004 < error(got[::-1], expected)
