"""A backend's ops as functions from numpy arrays to a numpy array: the form that `check` takes."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from ..backend import Ops
from ..engine.rows import FIELDS, unpack
from ..reference import mel
from ..reference.arrays import Array
from ..reference.sampling import Masks, Rules
from ..reference.weights import KV, Activation, LayerNorm, Linear, Norm, RMSNorm


def on_backend(method: Callable[..., Array]) -> Callable[..., Array]:
    @wraps(method)
    def run(self: "Plain", *args: Any, **kwargs: Any) -> Array:
        with self.ops.active():
            return self.ops.to_numpy(self.ops.widen(method(self, *args, **kwargs)))

    return run


class Plain:
    def __init__(self, ops: Ops) -> None:
        self.ops = ops

    def exact(self, x: Array | None) -> Any:
        """Integers, and floats that stay in the type of sums."""
        if x is None:
            return None
        return self.ops.asarray(x if x.dtype.kind == "i" else x.astype(self.ops.wide))

    def put(self, x: Array | None) -> Any:
        return None if x is None else self.ops.narrow(self.exact(x))

    def matrix(self, weight: Array, bias: Array | None = None, scale: Array | None = None) -> Linear:
        stays = weight.itemsize < self.ops.dtype.itemsize
        return Linear(
            self.ops.asarray(weight) if stays else self.put(weight), self.put(bias), self.exact(scale)
        )

    def norm(self, gain: Array, bias: Array | None, eps: float = 1e-5) -> Norm:
        return (
            RMSNorm(self.put(gain), eps) if bias is None else LayerNorm(self.put(gain), self.put(bias), eps)
        )

    def cache(self, k: Array, v: Array, slot: Array | None) -> KV:
        cache = self.ops.new_cache(1, *k.shape)
        cache[0, 0], cache[0, 1] = self.put(k), self.put(v)
        return KV(cache[0, 0], cache[0, 1], self.exact(slot))

    @on_backend
    def activate(self, x: Array, act: Activation) -> Array:
        """Backends apply activations only after a matmul, so this one's matrix is the identity."""
        return self.ops.linear(self.put(x), Linear(self.put(np.eye(x.shape[-1]))), act)

    # The single steps, which any port has.

    def gelu(self, x: Array) -> Array:
        return self.activate(x, "gelu")

    def silu(self, x: Array) -> Array:
        return self.activate(x, "silu")

    def swiglu(self, x: Array) -> Array:
        return self.activate(x, "swiglu")

    def softmax(self, x: Array) -> Array:
        """Backends have it only inside attention: the scores are x, and the values the identity."""
        eye = np.eye(x.shape[1])[None, :, None]
        return self.attention(x[None, :, None], eye * math.sqrt(x.shape[1]), eye, None)[0]

    @on_backend
    def linear(self, x: Array, weight: Array, bias: Array) -> Array:
        return self.ops.linear(self.put(x), self.matrix(weight, bias))

    @on_backend
    def conv1d(self, x: Array, weight: Array, bias: Array, stride: int) -> Array:
        taps_first = weight.swapaxes(1, 2).reshape(len(weight), -1)
        return self.ops.conv1d(self.put(x), self.matrix(taps_first, bias), stride)

    @on_backend
    def layer_norm(self, x: Array, gain: Array, bias: Array, eps: float) -> Array:
        return self.ops.norm(self.put(x), self.norm(gain, bias, eps))

    @on_backend
    def rms_norm(self, x: Array, gain: Array, eps: float) -> Array:
        return self.ops.norm(self.put(x), self.norm(gain, None, eps))

    @on_backend
    def rope(self, x: Array, freqs: Array, pos: Array) -> Array:
        return self.ops.rope(self.put(x), self.exact(freqs), self.exact(pos))

    @on_backend
    def attention(self, q: Array, k: Array, v: Array, pos: Array | None) -> Array:
        return self.ops.attention(self.put(q), KV(self.put(k), self.put(v)), self.exact(pos))

    @on_backend
    def spectrum(self, frames: Array) -> Array:
        return self.ops.spectrum(self.exact(frames), self.exact(mel.fourier()))

    def sample(
        self, logits: Array, temperature: float, top_k: int | None, top_p: float | None, seed: int
    ) -> Array:
        state = np.zeros((FIELDS + 1, len(logits)), np.int32)
        rows = unpack(state)
        rows.temperature[:], rows.seed[:] = temperature, seed + np.arange(len(logits))
        with self.ops.active():
            rules = Rules(top_k=top_k, top_p=top_p)
            return self.ops.to_numpy(self.ops.sample(self.exact(logits), unpack(self.exact(state)), rules))

    # The steps as a model calls them, which a backend may fuse.

    @on_backend
    def embed(self, ids: Array, table: Array, scale: Array | None, residual: Array | None) -> Array:
        return self.ops.embed(self.exact(ids), self.matrix(table, None, scale), self.put(residual))

    @on_backend
    def fused_linear(
        self, x: Array, weight: Array, bias: Array, scale: Array, act: Activation | None, residual: Array
    ) -> Array:
        return self.ops.linear(self.put(x), self.matrix(weight, bias, scale), act, self.put(residual))

    @on_backend
    def norm_linear(
        self,
        x: Array,
        weight: Array,
        bias: Array,
        scale: Array,
        act: Activation | None,
        gain: Array,
        shift: Array,
    ) -> Array:
        return self.ops.norm_linear(
            self.put(x), self.norm(gain, shift), self.matrix(weight, bias, scale), act
        )

    @on_backend
    def logits(self, x: Array, weight: Array, bias: Array, scale: Array, gain: Array, shift: Array) -> Array:
        return self.ops.logits(self.put(x), self.norm(gain, shift), self.matrix(weight, bias, scale))

    @on_backend
    def cross_attention(self, q: Array, k: Array, v: Array, slot: Array) -> Array:
        return self.ops.attention(self.put(q), self.cache(k, v, slot))

    @on_backend
    def attention_scores(self, q: Array, k: Array, v: Array, slot: Array) -> Array:
        return self.ops.attention_scores(self.put(q), self.cache(k, v, slot))

    def attend(self, qkv: Array, k: Array, v: Array, pos: Array, freqs: Array | None, slot: Array) -> Array:
        """Self-attention on a cache that holds k and v. It gives the result, then the new cache, flat."""
        ops, key_heads = self.ops, k.shape[2]
        with ops.active():
            packed, cache = self.put(qkv), self.cache(k, v, slot)
            heads = qkv.shape[2] - 2 * key_heads
            q, k, v = packed[:, :, :heads], packed[:, :, heads:-key_heads], packed[:, :, -key_heads:]
            y = ops.attend(q, k, v, self.exact(pos), self.exact(freqs), cache)
            return np.concatenate([ops.to_numpy(ops.widen(x)).ravel() for x in (y, cache.k, cache.v)])

    def next_token(self, logits: Array, state: Array, rules: Rules, beam_candidates: int) -> list[Array]:
        """The rows' next state, then the beam_candidates' ids and log-probabilities if any are wanted."""
        ops, ids = self.ops, np.arange(logits.shape[1])
        with ops.active():
            masks = Masks(*(ops.asarray(np.isin(ids, getattr(rules, name))) for name in Masks._fields))
            state = self.exact(state.copy())
            likeliest = ops.next_token(self.exact(logits), unpack(state), rules, masks, beam_candidates)
            return [ops.to_numpy(x) for x in (state, *(likeliest or ()))]
