"""`testing.check` passes sound ports, and fails each known mistake on the property that explains it."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import erf

from refimpl import InputError, testing
from refimpl.backend import Ops


def gelu(x, tanh=False):
    inner = np.tanh(0.7978845608 * (x + 0.044715 * x**3)) if tanh else erf(x * 0.5**0.5)
    return 0.5 * x * (1 + inner)


def softmax(x, shift=True):
    e = np.exp(x - x.max(-1, keepdims=True) if shift else x)
    return e / e.sum(-1, keepdims=True)


def linear(x, weight, bias):
    """The plainest loop, whose running sum gathers the most rounding."""
    return np.cumsum(x[..., None, :] * weight, axis=-1, dtype="float32")[..., -1] + bias


def conv1d(x, weight, bias, stride, edge="constant"):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (0, 0)], edge), 3, axis=1)
    windows = windows[:, ::stride]
    return linear(windows.reshape(*windows.shape[:2], -1), weight.reshape(len(weight), -1), bias)


def rms_norm(x, gain, eps, wide="float32"):
    x = x.astype(wide)
    return (x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)).astype(gain.dtype) * gain


def layer_norm(x, gain, bias, eps):
    return rms_norm(x - x.mean(-1, keepdims=True, dtype="float32"), gain, eps) + bias


def rope(x, freqs, pos, neighbours=False, sign=-1):
    angle, y = pos[..., None, None].astype("float32") * freqs, np.empty_like(x)
    a, b = np.s_[0::2, 1::2] if neighbours else np.s_[: len(freqs), len(freqs) :]
    y[..., a] = x[..., a] * np.cos(angle) + sign * x[..., b] * np.sin(angle)
    y[..., b] = x[..., b] * np.cos(angle) + x[..., a] * np.sin(angle)
    return y


def attention(q, k, v, pos, power=-0.5, cycle=False):
    heads = np.arange(q.shape[2])
    group = heads % k.shape[2] if cycle else heads // (q.shape[2] // k.shape[2])
    q, k, v = (x.astype("float32").swapaxes(1, 2) for x in (q, k[:, :, group], v[:, :, group]))
    scores = q @ k.swapaxes(2, 3) * q.shape[-1] ** power
    if pos is not None:
        scores = np.where(np.arange(k.shape[2]) <= pos[:, None, :, None], scores, -np.inf)
    return (softmax(scores) @ v).swapaxes(1, 2).reshape(len(q), q.shape[2], -1)


def sample(logits, temperature, top_k, top_p, seed, crossing=True):
    order = np.argsort(-logits[0])[:top_k]
    p = softmax(logits[0, order].astype(float) / temperature)
    if top_p is not None:
        p[1:] *= (p.cumsum() - p * crossing <= top_p)[1:]
    return np.random.default_rng(seed).choice(order, len(logits), p=p / p.sum())


def swapped_swiglu(x):
    up, gate = np.split(x, 2, axis=-1)
    return up * gate / (1 + np.exp(-gate))


SOUND = [gelu, softmax, linear, conv1d, rms_norm, layer_norm, rope, attention, sample]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("function", SOUND)
def test_a_sound_port_passes(function, dtype):
    testing.check(function.__name__, function, dtype, examples=10)


DEFINITION = "agrees with float64"
MISTAKES = {
    "tanh GELU": ("gelu", lambda x: gelu(x, tanh=True), DEFINITION),
    "gate and up swapped": ("swiglu", swapped_swiglu, DEFINITION),
    "no maximum subtracted": ("softmax", lambda x: softmax(x, shift=False), "ignores a shift"),
    "no bias": ("linear", lambda x, w, b: x @ w.T, DEFINITION),
    "transposed": ("linear", lambda x, w, b: x @ (w if len(w) == x.shape[-1] else w.T) + b, DEFINITION),
    "flipped kernel": ("conv1d", lambda x, w, b, s: conv1d(x, w[..., ::-1], b, s), DEFINITION),
    "edge padding": ("conv1d", lambda *args: conv1d(*args, edge="edge"), DEFINITION),
    "wrong epsilon": ("layer_norm", lambda x, g, b, eps: layer_norm(x, g, b, 10 * eps), DEFINITION),
    "LayerNorm for RMSNorm": ("rms_norm", lambda x, g, eps: layer_norm(x, g, 0, eps), DEFINITION),
    "RoPE pairing": ("rope", lambda *args: rope(*args, neighbours=True), DEFINITION),
    "RoPE sign": ("rope", lambda x, freqs, pos: rope(x, -freqs, pos), DEFINITION),
    "RoPE offset": ("rope", lambda x, freqs, pos: rope(x, freqs, pos + 1), "leaves position zero alone"),
    "RoPE that shears": ("rope", lambda *args: rope(*args, sign=1), "keeps length"),
    "RoPE that wraps": (
        "rope",
        lambda x, freqs, pos: rope(x, freqs, pos % 2),
        "relative position",
    ),
    "no scale": ("attention", lambda *args: attention(*args, power=0), DEFINITION),
    "doubled scale": ("attention", lambda *args: attention(*args, power=-1), DEFINITION),
    "no mask": ("attention", lambda q, k, v, pos: attention(q, k, v, None), "is causal"),
    "key heads cycle": ("attention", lambda *args: attention(*args, cycle=True), "grouped equals repeated"),
    "magnitude for power": ("spectrum", lambda frames: np.abs(np.fft.rfft(frames)), DEFINITION),
    "no temperature": ("sample", lambda x, t, *rest: sample(x, 1, *rest), "right frequencies"),
    "nucleus one short": ("sample", lambda *args: sample(*args, crossing=False), "right frequencies"),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("op", "function", "claim"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_caught(op, function, claim):
    with pytest.raises(AssertionError, match=claim):
        testing.check(op, function)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_statistics_in_float16_are_caught():
    with pytest.raises(AssertionError, match="ignores the scale"):
        testing.check("rms_norm", lambda *args: rms_norm(*args, wide="float16"), "float16")


def test_a_backend_that_ignores_slots_is_caught():
    class Careless(Ops):
        def attention(self, q, kv, pos=None):
            return super().attention(q, replace(kv, slot=np.zeros(len(q), int)), pos)

    with pytest.raises(AssertionError, match="cross_attention in float32"):
        testing.check_backend(Careless(), "linear", "cross_attention")


def test_a_failure_shows_shapes_and_not_whole_arrays():
    with pytest.raises(AssertionError, match="the shape is") as failure:
        testing.check("silu", lambda x: x[0])
    assert re.search(r"Case\(x=float32\[\d+, \d+, \d+\]\)", "".join(failure.value.__notes__))


def test_unknown_names_are_refused():
    with pytest.raises(InputError, match="unknown op 'layernorm'"):
        testing.check("layernorm", layer_norm)
    with pytest.raises(InputError, match="unknown dtype 'int8'"):
        testing.check("linear", linear, "int8")
