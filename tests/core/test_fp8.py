"""The reference's E4M3, against ml_dtypes', and which parts of a model use it."""

import ml_dtypes
import numpy as np
import pytest

import refimpl
from refimpl.backend import Ops
from refimpl.reference.quantization import from_e4m3, quantize, to_e4m3
from refimpl.reference.weights import Linear
from refimpl.registry import open_backend

E4M3 = ml_dtypes.float8_e4m3fn
BITS = np.array([bits for bits in range(256) if bits % 128 != 127], np.uint8)  # all but the two NaNs
AUDIO = 0.1 * np.random.default_rng(0).standard_normal(24000, np.float32)


def rounded(x):
    return np.clip(x, -448, 448).astype(E4M3).astype(np.float32)


@pytest.mark.parametrize("module", ["numpy", "array_api_strict", "jax.numpy", "torch", "mlx.core"])
def test_every_number_tie_and_neighbour_of_a_tie(module):
    ops, values = Ops(xp=pytest.importorskip(module)), BITS.view(E4M3).astype(np.float32)
    assert np.array_equal(ops.to_numpy(from_e4m3(ops.xp, ops.asarray(BITS))), values)
    values = np.sort(values)
    x = np.concatenate([values, (values[1:] + values[:-1]) / 2, np.float32([1e-30, 470, -1e30])])
    x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])
    assert np.array_equal(ops.to_numpy(to_e4m3(ops.xp, ops.asarray(x))).view(E4M3).astype("f"), rounded(x))


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize("rows", [1, 7, 300])
def test_a_matmul_rounds_each_row_of_both_sides_on_its_own_scale(backend, rows):
    rng = np.random.default_rng(0)
    x, weight = (
        rng.standard_normal((n, 96), "f") * rng.lognormal(0, 3, (n, 1)).astype("f") for n in (rows, 40)
    )
    x[1:2] = 0

    def fake_quantized(a):
        scale = np.maximum(np.abs(a).max(axis=1, keepdims=True), 1e-30) / 448
        return rounded(a / scale).astype(np.float64) * scale

    bits, scale = quantize(np, weight, "fp8")
    got, left, right = (
        open_backend(backend).linear(x, Linear(bits, None, scale)),
        *map(fake_quantized, (x, weight)),
    )
    assert (np.abs(got - left @ right.T) <= 1e-6 * (np.abs(left) @ np.abs(right).T)).all()


def test_the_encoder_is_fp8_and_the_decoder_int8(golden):
    model, exact = (refimpl.load(golden / "whisper" / "checkpoint", "cpu", kind) for kind in ("fp8", None))
    encoder, decoder = model.weights
    assert model.dtype == "fp8" and encoder.conv2.weight.dtype == np.float32
    assert encoder.blocks[0].mlp.up.weight.dtype == np.uint8
    assert decoder.blocks[0].mlp.up.weight.dtype == np.int8
    encoded, expected = model.encode(AUDIO), exact.encode(AUDIO)
    assert np.array_equal(encoded, rounded(encoded))
    assert 0.02 < np.linalg.norm(encoded - expected) / np.linalg.norm(expected) < 0.15
