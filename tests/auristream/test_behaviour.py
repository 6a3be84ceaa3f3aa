import io
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refimpl import BackendError, InputError
from refimpl.reference import auristream

close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
IDS = np.random.default_rng(0).integers(64, size=60)
windows = st.integers(1, 12).flatmap(
    lambda window: st.fixed_dictionaries({"window": st.just(window), "hop": st.integers(1, window)})
)


@given(st.integers(1, 30), windows)
def test_each_position_comes_from_the_first_window_that_holds_it(model, length, cut):
    states, logits = model.embed(IDS[:length], **cut), model.logits(IDS[:length], **cut)
    assert len(states) == len(logits) == length
    for t in range(length):
        start = next(start for start in range(0, length, cut["hop"]) if t < start + cut["window"])
        close(states[t], model.embed(IDS[start : t + 1])[-1])  # which has no future to see
        close(logits[t], model.logits(IDS[start : t + 1])[-1])


@given(st.integers(1, 30), st.integers(0, 25), windows)
def test_generation_draws_from_the_logits_of_the_whole(model, length, new, cut):
    result = model.generate(IDS[:length], None, new, 1.0, seed=0, return_logits=True, **cut)
    assert (len(result.tokens), result.finish_reason) == (new, "length")
    close(result.logits, model.logits([*IDS[:length], *result.tokens], **cut)[length - 1 : -1])


def test_generation_crosses_the_real_context(model, expected):
    prompt = expected["far.tokens"][:4094]
    result = model.generate(prompt, max_new_tokens=5, return_logits=True)
    close(result.logits, model.logits([*prompt, *result.tokens])[4093:-1], atol=1e-3)


@pytest.mark.parametrize("chunk", [2, 3, 7])  # upstream's cache fails for all but 1, and silently for 2 heads
def test_the_cache_takes_any_number_of_new_tokens(model, chunk):
    from refimpl.engine.network import layer_views
    from refimpl.reference.layers import final, positions

    ops, caches = model.ops, layer_views(model.ops, model.net.new_cache(model.ops, 1, 42))
    parts = [
        final(
            auristream.states(
                ops, model.weights, IDS[None, at : at + chunk], positions(ops, 1, chunk, at), caches
            )
        )
        for at in range(0, 42, chunk)
    ]
    close(np.concatenate(parts, axis=1)[0], model.embed(IDS[:42]))


def test_unequal_batches_equal_their_rows(model):
    rows, cut = [IDS[:3], IDS[5:45].tolist(), IDS[9:10]], {"window": 16, "hop": 5}
    options = {"max_new_tokens": 30, "temperature": 1.0, "top_k": 20, "top_p": 0.9, "stop_tokens": [7], **cut}
    for i, result in enumerate(model.generate(rows, seed=4, batch_size=2, **options)):
        assert result == model.generate(rows[i], seed=4 + i, **options)
    for method in (model.logits, model.embed):
        for row, result in zip(rows, method(rows, **cut), strict=True):
            close(result, method(row, **cut))
    for row, scores in zip(rows, model.score(rows, **cut), strict=True):
        close(scores.surprisal, model.score(row, **cut).surprisal)


@pytest.mark.parametrize(
    "options", [{}, {"layers": "all", "normalize": "learned"}, {"bins": 0.02, "window": 16}]
)
def test_short_rows_share_a_pass_and_equal_their_own(model, monkeypatch, options):
    rows = [IDS[:9], IDS[3:17], IDS[9:10], IDS[:80], IDS[40:52], IDS[20:32], IDS[7:8], IDS[1:5]]
    alone = [model.embed(row, **options) for row in rows]
    shapes, states = [], auristream.states
    monkeypatch.setattr(auristream, "states", lambda *given: shapes.append(given[2].shape) or states(*given))
    for result, expected in zip(model.embed(rows, **options), alone, strict=True):
        close(result, expected)
    assert shapes[0] == ((4, 16) if "window" in options else (3, 14)) and shapes[-1] == (4, 12)
    for row, scores in zip(rows, model.score(rows), strict=True):
        close(scores.entropy, model.score(row).entropy)


def test_each_window_draws_afresh(model):
    tokens = model.generate([1], None, 200, temperature=1e6, seed=0, window=2, hop=1).tokens
    assert len(set(tokens)) > 50


def test_a_stop_token_ends_a_later_window(model):
    options = {"max_new_tokens": 40, "temperature": 2.0, "seed": 1, "window": 8}
    free = model.generate(IDS[:4], **options).tokens
    at = next(i for i in range(20, 40) if free[i] not in free[:i])
    result = model.generate(IDS[:4], stop_tokens=[free[at]], return_logits=True, **options)
    assert (result.tokens, result.finish_reason, len(result.logits)) == (free[:at], "stop", at + 1)


@pytest.mark.parametrize(("length", "new"), [(3, 13), (16, 8), (27, 5)])
def test_generation_fills_the_window_by_default(model, length, new):
    assert len(model.generate(IDS[:length], window=16).tokens) == new


def test_scores_and_loss_across_windows(model):
    logits = model.logits(IDS, heads="all", window=16).astype(np.float64)
    logprobs = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    each = [-logprobs[j, np.arange(59 - j), IDS[1 + j :]] for j in range(3)]
    close(model.score(IDS, window=16).surprisal[1:], each[0])
    close(model.loss(IDS, window=16), sum(values.mean() for values in each))


def test_loss_is_finite_on_short_sequences(model):
    assert model.loss([5]) == model.loss([5, 6], [-100, -100]) == 0
    close(model.loss([5, 6]), model.score([5, 6]).surprisal[1])
    close(model.loss([5], [6]), model.loss([5, 6]))


def test_no_block_runs_after_the_last_layer_asked_for(model, monkeypatch):
    ran, block = [], auristream.block
    monkeypatch.setattr(auristream, "block", lambda *args: ran.append(args[1].name) or block(*args))
    chosen = model.embed(IDS, [1, 0])
    assert ran == ["h.0"]
    close(chosen, model.embed(IDS, "all")[[1, 0]])


def test_token_files(model, tmp_path):
    np.save(tmp_path / "one.npy", IDS[None].astype(">u2"))
    np.save(tmp_path / "two.npy", np.asfortranarray(IDS.reshape(2, 30)))
    close(model.logits(tmp_path / "one.npy"), model.logits(IDS))
    close(model.logits(str(tmp_path / "two.npy"))[1], model.logits(IDS[30:]))
    close(model.embed(tmp_path / "two.npy")[1], model.embed(IDS[30:]))


def test_token_files_are_never_unpickled(model, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    np.save(tmp_path / "objects.npy", np.array([Marker()]))
    with pytest.raises(InputError, match=r"objects\.npy: not a whole \.npy array of plain numbers"):
        model.score(tmp_path / "objects.npy")
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("keep", [0, 8, 40, 200])
def test_a_truncated_token_file(model, tmp_path, keep):
    np.save(path := tmp_path / "cut.npy", IDS)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"cut\.npy: not a"):
        model.embed(path)


@pytest.mark.parametrize("method", ["logits", "embed", "score", "loss", "generate", "attention_maps"])
def test_bad_tokens(model, golden, method):
    cases = [
        ([1, 64], "id 64 at index 1 is out of range"),
        ([-1], "out of range"),
        ([], "empty"),
        ([[1], []], "empty"),
        (np.zeros((0, 4), int), "empty|one sequence"),
        (np.zeros((2, 2, 2), int), "one sequence"),
        ([1.5], "whole numbers"),
        (None, "whole numbers"),
        ("missing.npy", "missing.npy: No such file"),
        (np.zeros(16000, np.float32), "not audio.*WavCoch"),
        (np.full(16000, -900, np.int16), "out of range"),
        (io.BytesIO(b"RIFF"), "not audio.*WavCoch"),
        (golden.parent / "examples" / "sample.flac", "not audio.*docs/auristream.md"),
    ]
    for tokens, message in cases:
        with pytest.raises(InputError, match=message):
            getattr(model, method)(tokens)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("embed", {"layers": 3}, "3 is unknown; choose from 0 to 2"),
        ("embed", {"layers": []}, "unknown"),
        ("embed", {"layers": "last"}, "unknown"),
        ("embed", {"normalize": "L2"}, "normalize must be"),
        ("embed", {"overlap": 1}, "unknown option 'overlap'"),
        ("embed", {"pool": "max"}, "pool must be"),
        ("embed", {"pool": "mean", "bins": 1}, "only one of"),
        ("embed", {"bins": 0}, "bins must be"),
        ("score", {"hop": 0}, "hop must be"),
        ("score", {"hop": 4097}, "hop <= window <= 4096"),
        ("logits", {"window": 5000}, "hop <= window <= 4096"),
        ("logits", {"heads": 3}, "heads: 3 is unknown"),
        ("logits", {"audio": np.zeros(9)}, "not audio"),
        ("loss", {"labels": [1, 2]}, "shape of the tokens"),
        ("loss", {"labels": [1, 2, -1]}, "labels: id -1"),
        ("attention_maps", {"layers": 2}, "choose from 0 to 1"),
        ("generate", {"temp": 1}, "unknown option 'temp'"),
        ("generate", {"temperature": -1}, "temperature"),
        ("generate", {"top_k": 0}, "top_k"),
        ("generate", {"max_new_tokens": -1}, "max_new_tokens"),
    ],
)
def test_bad_options(model, method, options, message):
    with pytest.raises(InputError, match=message):
        getattr(model, method)([1, 2, 3], **options)


@pytest.mark.parametrize("method", ["logits", "embed", "score", "loss", "attention_maps"])
def test_a_column_of_tokens_is_not_taken_for_a_batch(model, method):
    with pytest.raises(InputError, match=r"shape \[60, 1\] means 60 sequences of one token.*flatten"):
        getattr(model, method)(IDS[:, None])


def test_prompts_may_be_of_one_token(model):
    assert model.generate(IDS[:2, None], None, 3) == [model.generate([i], None, 3) for i in IDS[:2]]


def test_attention_maps_stop_at_the_context(model):
    with pytest.raises(InputError, match="4097 tokens do not fit"):
        model.attention_maps(np.zeros(4097, int))


def test_states_that_are_not_finite_are_refused(edited):
    model = edited(lambda tensors: tensors | {"h.1.norm1.weight": np.full(160, np.nan, np.float16)})
    for method in (model.embed, model.score, model.logits, partial(model.embed, pool="mean")):
        with pytest.raises(BackendError, match="not finite"):
            method(IDS)
