"""A backend's ops as functions from numpy arrays to a numpy array: the form that `check` takes."""

import math
from collections.abc import Callable
from functools import partialmethod, wraps
from itertools import pairwise
from typing import Any, Concatenate, ParamSpec

import numpy as np

from ..backend import Ops
from ..engine.network import layer_views
from ..engine.rows import FIELDS, unpack
from ..reference import mel
from ..reference.arrays import Array
from ..reference.sampling import Rules, make_masks
from ..reference.weights import KV, Activation, Encoded, LayerNorm, Linear, Norm, RMSNorm
from .oracles import step_results

P = ParamSpec("P")


def on_backend(method: Callable[Concatenate["Plain", P], Array]) -> Callable[Concatenate["Plain", P], Array]:
    @wraps(method)
    def run(self: "Plain", /, *args: P.args, **kwargs: P.kwargs) -> Array:
        with self.ops.active():
            return self.get(method(self, *args, **kwargs))

    return run


class Plain:
    def __init__(self, ops: Ops) -> None:
        self.ops = ops

    def exact(self, x: Array | None) -> Any:
        """Integers, and floats that stay in the type of sums."""
        return None if x is None else self.ops.asarray(x if x.dtype.kind == "i" else x.astype(self.ops.wide))

    def put(self, x: Array | None) -> Any:
        return None if x is None else self.ops.narrow(self.exact(x))

    def get(self, x: Array) -> Array:
        return self.ops.to_numpy(self.ops.widen(x))

    def matrix(self, weight: Array, bias: Array | None = None, scale: Array | None = None) -> Linear:
        """A convolution's [out, in, taps] becomes [out, taps * in]."""
        weight = weight.swapaxes(1, -1).reshape(len(weight), -1)
        stays = weight.itemsize < self.ops.dtype.itemsize
        return Linear(
            self.ops.asarray(weight) if stays else self.put(weight), self.put(bias), self.exact(scale)
        )

    def norm(self, gain: Array, bias: Array | None, eps: float = 1e-5) -> Norm:
        gain = self.put(gain)
        return RMSNorm(gain, eps) if bias is None else LayerNorm(gain, self.put(bias), eps)

    def cache(self, k: Array, v: Array, slot: Array) -> KV:
        cache, mutable = self.ops.new_cache(1, *k.shape), Plain(self.ops.mutable)
        cache[0, 0], cache[0, 1] = mutable.put(k), mutable.put(v)
        return layer_views(self.ops, cache, slot)[0]

    @on_backend
    def activate(self, x: Array, act: Activation) -> Array:
        """Backends apply activations only after a matmul, so this one's matrix is the identity."""
        return self.ops.linear(self.put(x), Linear(self.put(np.eye(x.shape[-1]))), act)

    # The single steps, which any port has.

    gelu = partialmethod(activate, act="gelu")
    silu = partialmethod(activate, act="silu")
    swiglu = partialmethod(activate, act="swiglu")

    def softmax(self, x: Array) -> Array:
        """Backends have it only inside attention: the scores are x, and the values the identity."""
        eye = np.eye(x.shape[1])[None, :, None]
        return self.attention(x[None, :, None], eye * math.sqrt(x.shape[1]), eye, None)[0]

    @on_backend
    def linear(self, x: Array, weight: Array, bias: Array) -> Array:
        return self.ops.linear(self.put(x), self.matrix(weight, bias))

    @on_backend
    def conv1d(
        self, x: Array, weight: Array, bias: Array, stride: int, act: Activation | None = None
    ) -> Array:
        return self.ops.conv1d(self.put(x), self.matrix(weight, bias), stride, act)

    @on_backend
    def valid_conv1d(self, x: Array, weight: Array, bias: Array, stride: int) -> Array:
        return self.ops.valid_conv1d(self.put(x), self.matrix(weight, bias), stride)

    @on_backend
    def bilstm(self, x: Array, recurrent: Array) -> Array:
        return self.ops.bilstm(self.put(x), self.exact(recurrent))

    @on_backend
    def layer_norm(self, x: Array, gain: Array, bias: Array, eps: float) -> Array:
        return self.ops.norm(self.put(x), self.norm(gain, bias, eps))

    @on_backend
    def rms_norm(self, x: Array, gain: Array, eps: float) -> Array:
        return self.ops.norm(self.put(x), self.norm(gain, None, eps))

    @on_backend
    def instance_norm(self, x: Array, gain: Array, bias: Array, eps: float) -> Array:
        return self.ops.instance_norm(self.put(x), LayerNorm(self.put(gain), self.put(bias), eps))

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
        ops, rules = self.ops.mutable, Rules(top_k=top_k, top_p=top_p)
        with ops.active():
            return ops.to_numpy(ops.sample(Plain(ops).exact(logits), unpack(ops.asarray(state)), rules))

    # The steps as a model calls them, which a backend may fuse.

    @on_backend
    def embed(self, ids: Array, table: Array, scale: Array | None, residual: Array | None) -> Array:
        return self.ops.embed(self.exact(ids), self.matrix(table, None, scale), self.put(residual))

    @on_backend
    def fused_linear(
        self, x: Array, weight: Array, bias: Array, scale: Array, act: Activation | None, residual: Array
    ) -> Array:
        return self.ops.linear(self.put(x), self.matrix(weight, bias, scale), act, self.put(residual))

    fp8_linear = fused_linear

    @on_backend
    def round_to_fp8(self, x: Array) -> Array:
        return self.ops.round_to_fp8(self.put(x))

    @on_backend
    def norm_linear(
        self, x: Array, weight: Array, bias: Array, scale: Array, act: Activation, gain: Array, shift: Array
    ) -> Array:
        w = self.matrix(weight, bias, scale)
        return self.ops.norm_linear(self.put(x), self.norm(gain, shift), w, act)

    @on_backend
    def logits(self, x: Array, weight: Array, bias: Array, scale: Array, gain: Array, shift: Array) -> Array:
        return self.ops.logits(self.put(x), self.norm(gain, shift), self.matrix(weight, bias, scale))

    @on_backend
    def cross_attention(self, q: Array, k: Array, v: Array, slot: Array) -> Array:
        return self.ops.attention(self.put(q), self.cache(k, v, slot))

    @on_backend
    def attention_scores(self, q: Array, k: Array, v: Array, slot: Array) -> Array:
        return self.ops.attention_scores(self.put(q), self.cache(k, v, slot))

    @on_backend
    def attend_to_encoder(
        self, q: Array, weight: Array, bias: Array, scale: Array, states: Array, slot: Array
    ) -> Array:
        audio = Encoded(self.ops.pack_encoded(self.put(states)), self.exact(slot))
        return self.ops.attend_to_encoder(self.put(q), self.matrix(weight, bias, scale), audio)

    def attend(
        self, qkv: Array, k: Array, v: Array, pos: Array, freqs: Array | None, slot: Array | None
    ) -> dict[str, Array]:
        """Self-attention on a KV cache that holds `k` and `v`. It gives the new cache too."""
        with self.ops.active():
            packed, cache = self.put(qkv), None if slot is None else self.cache(k, v, slot)
            edges = (0, qkv.shape[2] - 2 * k.shape[2], qkv.shape[2] - k.shape[2], qkv.shape[2])
            q, k, v = (packed[:, :, start:stop, :] for start, stop in pairwise(edges))
            y = self.get(self.ops.attend(q, k, v, self.exact(pos), self.exact(freqs), cache))
            return {"output": y} | ({"k": self.get(cache.k), "v": self.get(cache.v)} if cache else {})

    def next_token(self, logits: Array, state: Array, rules: Rules, num_candidates: int) -> dict[str, Array]:
        """The rows' fields after a step, and the beam candidates if any are wanted."""
        ops = self.ops.mutable
        with ops.active():
            masks, state = make_masks(ops.xp, rules, logits.shape[1]), ops.asarray(state.copy())
            found = ops.next_token(Plain(ops).exact(logits), unpack(state), rules, masks, num_candidates)
            return step_results(unpack(ops.to_numpy(state)), found and tuple(map(ops.to_numpy, found)))

    def token_frames(self, attention: Array, sizes: Array) -> Array:
        with self.ops.active():
            return self.ops.to_numpy(self.ops.token_frames(self.exact(attention), sizes))

    @on_backend
    def copy_kv(self, values: Array, copies: list[tuple[int, int, int, int]]) -> Array:
        cache = self.ops.new_cache(len(values), *values.shape[2:])
        cache[...] = self.put(values)
        self.ops.copy_kv(cache, copies)
        return cache

    @on_backend
    def capture_graph(self, x: Array, weight: Array, bias: Array) -> Array:
        """A replayed graph must follow its input, and keep its temporaries from later allocations."""
        ops, w, given = self.ops, self.matrix(weight, bias), self.put(0 * x)
        step = ops.capture_graph(lambda: ops.linear(ops.linear(given, w, "gelu")[0, :3], w))
        step()
        given[...], bystander = self.put(x), self.put(x)
        return ops.xp.concatenate([step(), bystander[0]])
