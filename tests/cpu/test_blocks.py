"""The cpu backend at sizes that are cut into pieces, which the published properties do not reach."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from scipy.special import ndtr

from refimpl.backend import Ops
from refimpl.engine.rows import FIELDS, unpack
from refimpl.reference.quantization import quantize
from refimpl.reference.sampling import Rules
from refimpl.reference.weights import KV, LayerNorm, Linear, RMSNorm
from refimpl_backends.cpu import CpuOps, buffers, elementwise, linear, threads

EXACT = Ops("float64")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def stored(weight, kind):
    values, scale = quantize(np, weight) if kind == "int8" else (weight.astype(kind), None)
    return Linear(values, normal(len(weight)), scale)


def assert_close(got, expected):
    assert (got.dtype, got.shape) == (np.float32, expected.shape)
    assert np.abs(got - expected).max() < 3e-6 * np.abs(expected).max()


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def ops(request, monkeypatch):
    monkeypatch.setattr(threads, "usable", lambda: request.param)
    with (ops := CpuOps()).active():
        yield ops


@pytest.mark.parametrize("kind", ["float32", "float16", ml_dtypes.bfloat16, "int8"])
@pytest.mark.parametrize(
    ("rows", "act"), [(1, "swiglu"), (3, "gelu"), (11, None), (40, "gelu"), (50, "silu"), (801, "swiglu")]
)
def test_linear(ops, rows, act, kind, monkeypatch):
    monkeypatch.setattr(linear, "TILE", 100_000)
    x, w = normal(1, rows, 290), stored(normal(1002, 290) / 17, kind)
    residual = normal(1, rows, 501 if act == "swiglu" else 1002)
    expected, inputs = EXACT.linear(x, w, act, residual), [x.copy(), residual.copy()]
    for small in (False, True):
        monkeypatch.setattr(linear, "has_small_kernels", lambda small=small: small)
        assert_close(ops.linear(x, w, act, residual), expected)
    assert np.array_equal(x, inputs[0]) and np.array_equal(residual, inputs[1])


@pytest.mark.parametrize("kind", ["float16", ml_dtypes.bfloat16, "int8"])
@pytest.mark.parametrize("rows", [1, 50])
def test_narrow_weights_are_never_widened_whole(ops, rows, kind):
    w = Linear(np.ones((16384, 1024), kind))
    tracemalloc.start()
    ops.linear(normal(rows, 1024), w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.5 * 4 * w.weight.size


@pytest.mark.parametrize(
    ("slots", "length", "causal", "group"),
    [
        (None, 700, False, 1),  # an encoder
        ([2], 600, True, 2),  # a long prompt
        ([4, 0, 1, 2], 1, True, 4),  # a step, after a row has left
        ([3, 3, 0, 3, 0, 1, 1], 1, False, 1),  # beams on their windows
        ([1, 1, 1], 150, False, 1),  # the beams' prompt
        ([0, 2, 0], 3, True, 2),  # a spare row that repeats another
    ],
)
def test_attention(ops, slots, length, causal, group):
    batch, cache = len(slots or [0]), ops.new_cache(1, 5 if slots else 1, 900, 3, 64)
    cache[...] = normal(*cache.shape)
    q, kv = 2 * normal(batch, length, 3 * group, 64), KV(*cache[0], slots and np.array(slots, np.int32))
    pos = (800 - length - 90 * np.arange(batch))[:, None] + np.arange(length) if causal else None
    expected = EXACT.attention(q, kv, pos)
    if causal:
        cache[:, :, :, 800:] = np.nan  # no row can see these, so they are not read
    assert_close(got := ops.attention(q, kv, pos), expected)
    assert np.array_equal(got, ops.attention(q, kv, pos))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("offset", [-200, -95, -55, 50, 85, 200])
def test_attention_whose_scores_are_all_far_from_zero(ops, offset):
    q, k, v = (np.round(normal(1, 300, 2, 64, seed=seed)) for seed in range(3))  # so that scores are exact
    q[..., 0], k[..., 0] = 0, 8
    q[0, 7, 1, 0] = offset
    for pos in (None, np.arange(300)[None]):
        assert_close(ops.attention(q, KV(k, 1e9 * v), pos), EXACT.attention(q, KV(k, 1e9 * v), pos))


def test_update_kv_cache(ops):
    k, v, pos = normal(2, 700, 4, 64), normal(2, 700, 4, 64, seed=1), np.arange(700) + np.array([[0], [9]])
    got, expected = (ops.new_cache(1, 3, 720, 4, 64) for _ in range(2))
    ops.update_kv_cache(KV(*got[0], np.array([2, 0])), k, v, pos)
    EXACT.update_kv_cache(KV(*expected[0], np.array([2, 0])), k, v, pos)
    assert np.array_equal(got, expected)


def test_norms(ops):
    x = 5 + normal(2, 700, 200)
    for w in (LayerNorm(normal(200), normal(200, seed=1)), RMSNorm(normal(200))):
        assert_close(ops.norm(x, w), EXACT.norm(x, w))


@pytest.mark.parametrize("kind", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value_widens_exactly(ops, kind):
    values = np.arange(1 << 16, dtype=np.uint16).view(kind)
    for x in (values, values[np.isfinite(values.astype(np.float32))]):
        x = np.tile(x, (5, 1))
        assert np.array_equal(ops.narrow(x).view(np.uint32), x.astype(np.float32).view(np.uint32))


@pytest.mark.filterwarnings("error")
def test_gelu_is_the_erf_form_to_within_rounding():
    large = np.geomspace(8, 1e38, 1000)
    x = np.concatenate([np.linspace(-8, 8, 400_001), large, -large]).astype(np.float32)
    exact = x * ndtr(x.astype(np.float64))
    assert (np.abs(elementwise.gelu(x.copy()) - exact) <= 2e-7 * np.maximum(np.abs(x), 1)).all()


@pytest.mark.parametrize("top_k", [None, 1, 50])
@pytest.mark.parametrize("top_p", [None, 0.0, 0.37, 0.95])
def test_draws_and_beam_candidates_are_the_references_even_among_ties(top_k, top_p):
    logits = np.round(2 * normal(60, 3000))
    logits[:, ::7], logits[0, 3:] = -np.inf, -np.inf
    rows, rules = unpack(np.zeros((FIELDS + 1, 60), np.int32)), Rules(top_k=top_k, top_p=top_p)
    rows.seed[:], rows.temperature[:] = np.arange(60), np.arange(60) % 4 / 2
    assert np.array_equal(CpuOps().sample(logits, rows, rules), Ops().sample(logits, rows, rules))
    assert np.array_equal(CpuOps().beam_candidates(logits, 6), Ops().beam_candidates(logits, 6))


def test_a_buffer_is_used_again_only_when_no_view_of_it_is_left():
    first = buffers.empty((600, 1000), np.float32)
    address, view = first.ctypes.data, first.T[5:].view(np.int32)
    del first
    second = buffers.empty((600, 1000), np.float32)
    assert address % 64 == 0 and second.flags.writeable and not np.shares_memory(view, second)
    del view
    assert buffers.empty((300, 1001), np.float64).ctypes.data == address
