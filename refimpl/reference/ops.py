"""Every op that the models are made of, over an array module `xp`. The axes are listed in weights.py.

A model calls them through an `ArrayOps`, so a port can replace one at a time by overriding its method.
Each op widens its input, computes in float32 or float64, and rounds once to the type of the activations.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .arrays import Array, ArrayModule, cast
from .quantization import from_e4m3, quantize, to_e4m3
from .weights import KV, Activation, Encoded, LayerNorm, Linear, Norm, RMSNorm


def softmax(xp: ArrayModule, x: Array) -> Array:
    e = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return e / xp.sum(e, axis=-1, keepdims=True)


def log_softmax(xp: ArrayModule, x: Array) -> Array:
    x = x - xp.max(x, axis=-1, keepdims=True)
    return x - xp.log(xp.sum(xp.exp(x), axis=-1, keepdims=True))


def halves(x: Array) -> tuple[Array, Array]:  # [..., 2N] -> 2 x [..., N]
    return x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]


def scatter(xp: ArrayModule, table: Array, index: Array, values: Array) -> Array:  # [N,D], [n], [n,D]
    """A copy of `table` with `table[index] = values`. The standard has no such assignment."""
    match = xp.arange(table.shape[0])[:, None] == index
    source = xp.take(values, xp.argmax(xp.astype(match, xp.int8), axis=1), axis=0)
    return xp.where(xp.any(match, axis=1, keepdims=True), source, table)


class ArrayOps:
    """The ops on one array module. No op has state: the object holds only `xp` and two types."""

    def __init__(self, xp: Any = np, dtype: str = "float32") -> None:
        self.xp: ArrayModule = xp
        self.wide = np.dtype(dtype)  # the type of sums and statistics
        self.dtype = self.wide  # the type of activations and caches; a GPU backend makes it 16 bits

    def widen(self, x: Array) -> Array:
        return cast(self.xp, x, self.wide)

    def narrow(self, x: Array) -> Array:
        return cast(self.xp, x, self.dtype)

    def round_to_fp8(self, x: Array) -> Array:
        return self.narrow(from_e4m3(self.xp, to_e4m3(self.xp, self.widen(x))))

    def constants(self, make: Callable[..., Iterable[Array]], *arguments: object) -> list[Array]:
        """The numpy tables of `make(*arguments)`, as the module's arrays."""
        return [self.xp.asarray(table) for table in make(*arguments)]

    def tap(self, name: str, x: Array) -> Array:
        """Give a name to a value that no weight names. Only tracing does anything with it."""
        return x

    # Activations.

    def erf(self, x: Array) -> Array:
        """The standard has no erf. It is 2/pi times the integral of exp(-t^2) sin(2xt) / t over t > 0.

        The trapezoid rule gives that to within rounding, up to the x at which erf rounds to 1.
        """
        xp, limit = self.xp, 4 if self.wide == np.float32 else 6
        step = math.pi / (2 * limit)
        total = step * x
        for n in range(1, math.ceil(limit / step)):
            total = total + math.exp(-((n * step) ** 2)) / n * xp.sin(2 * n * step * x)
        return xp.where(xp.abs(x) < limit, 2 / math.pi * total, xp.sign(x))

    def gelu(self, x: Array) -> Array:
        """The exact form. Ports often use the tanh approximation, which is up to 4.7e-4 away."""
        return 0.5 * x * (1 + self.erf(x / math.sqrt(2)))

    def relu(self, x: Array) -> Array:
        return self.xp.maximum(x, 0.0)

    def silu(self, x: Array) -> Array:
        return x / (1 + self.xp.exp(self.xp.minimum(-x, 80.0)))  # x * sigmoid(x); the bound keeps exp finite

    def swiglu(self, x: Array) -> Array:  # [..., 2F] -> [..., F]
        gate, up = halves(x)
        return self.silu(gate) * up

    # Matrices.

    def embed(self, ids: Array, table: Linear, residual: Array | None = None) -> Array:  # [B,T] -> [B,T,D]
        xp, flat = self.xp, self.xp.reshape(ids, (-1,))
        x = self.widen(xp.take(table.weight, flat, axis=0))
        if table.scale is not None:
            x = x * xp.take(table.scale, flat, axis=0)[:, None]
        x = xp.reshape(x, (*ids.shape, x.shape[-1]))
        return self.narrow(x if residual is None else x + self.widen(residual))

    def linear(
        self, x: Array, w: Linear, act: Activation | None = None, residual: Array | None = None
    ) -> Array:  # [..., in] -> [..., out]
        """act(x W^T + bias) + residual. An fp8 matrix takes fp8 rows of x; an int8 one takes x as it is."""
        xp, rows, weight = self.xp, self.xp.reshape(self.widen(x), (-1, x.shape[-1])), w.weight
        if weight.dtype == xp.uint8:
            bits, scale = quantize(xp, rows, "fp8")
            rows, weight = from_e4m3(xp, bits) * scale[:, None], from_e4m3(xp, weight)
        weight = self.widen(weight) if w.scale is None else self.widen(weight) * w.scale[:, None]
        y = xp.reshape(rows @ weight.T, (*x.shape[:-1], weight.shape[0]))
        if w.bias is not None:
            y = y + w.bias
        if act is not None:
            y = getattr(self, act)(y)
        return self.narrow(y if residual is None else y + self.widen(residual))

    def conv1d(self, x: Array, w: Linear, stride: int = 1, act: Activation | None = None) -> Array:
        """[B,T,in] -> [B,T/stride,out]: `linear` of each position beside its neighbours (im2col)."""
        xp, (batch, length, channels) = self.xp, x.shape
        taps = w.weight.shape[1] // channels
        padding = xp.zeros((batch, taps // 2, channels), dtype=x.dtype)
        x = xp.concat([padding, x, padding], axis=1)
        columns = xp.concat([x[:, tap : tap + length : stride, :] for tap in range(taps)], axis=-1)
        return self.linear(columns, w, act)

    def valid_conv1d(self, x: Array, w: Linear, stride: int = 1) -> Array:
        """[B,T,in] -> [B,(T-taps)/stride+1,out]: a convolution with no padding."""
        xp, (batch, length, channels) = self.xp, x.shape
        taps = w.weight.shape[1] // channels
        index = xp.arange(0, length - taps + 1, stride)[:, None] + xp.arange(taps)
        columns = xp.take(x, xp.reshape(index, (-1,)), axis=1)
        return self.linear(xp.reshape(columns, (batch, -1, taps * channels)), w)

    def spectrum(self, frames: Array, fourier: Array) -> Array:  # [..., N], [N, 2F] -> [..., F]
        """The STFT's power. `fourier` holds the DFT's cosines, then its sines, so no FFT is needed."""
        real, imaginary = halves(self.xp.reshape(frames, (-1, frames.shape[-1])) @ fourier)
        return self.xp.reshape(real * real + imaginary * imaginary, (*frames.shape[:-1], real.shape[-1]))

    # Norms.

    def layer_norm(self, x: Array, w: LayerNorm) -> Array:
        xp, x = self.xp, self.widen(x)
        x = x - xp.mean(x, axis=-1, keepdims=True)
        return self.narrow(x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + w.eps) * w.gain + w.bias)

    def rms_norm(self, x: Array, w: RMSNorm) -> Array:
        xp, x = self.xp, self.widen(x)
        return self.narrow(x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + w.eps) * w.gain)

    def instance_norm(self, x: Array, w: LayerNorm) -> Array:  # [B,T,D]
        """Each channel is normalised over all T, so padding a sequence changes all of it."""
        xp, x = self.xp, self.widen(x)
        x = x - xp.mean(x, axis=1, keepdims=True)
        return self.narrow(x * (w.gain / xp.sqrt(xp.mean(x * x, axis=1, keepdims=True) + w.eps)) + w.bias)

    # Attention.

    def rope(self, x: Array, inv_freq: Array, pos: Array) -> Array:  # [B,T,H,d], [d/2], [B,T]
        """RoPE rotates each pair (i, i + d/2) by pos * inv_freq[i]. The pairs are halves, not neighbours."""
        angle = self.widen(pos)[:, :, None, None] * inv_freq
        cos, sin = self.xp.cos(angle), self.xp.sin(angle)
        a, b = halves(self.widen(x))
        return self.narrow(self.xp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1))

    def update_kv_cache(self, cache: KV, k: Array, v: Array, pos: Array) -> KV:  # [B,T,K,d], [B,T]
        """Give the cache new arrays, with these keys and values at their positions."""
        xp, (_, capacity, heads, size) = self.xp, cache.k.shape
        slot = xp.arange(k.shape[0]) if cache.slot is None else cache.slot
        index = xp.reshape(slot[:, None] * capacity + pos, (-1,))

        def updated(old: Array, new: Array) -> Array:
            table, values = xp.reshape(old, (-1, heads * size)), xp.reshape(new, (-1, heads * size))
            return xp.reshape(scatter(xp, table, index, values), old.shape)

        cache.k, cache.v = updated(cache.k, k), updated(cache.v, v)
        return cache

    def repeat_kv(self, x: Array, slot: Array | None, heads: int) -> Array:  # [slots,S,K,d] -> [B,H,S,d]
        """Each row's keys or values, for grouped-query attention: head h uses h // (H/K), not h % K."""
        xp, group = self.xp, heads // x.shape[2]
        x = xp.permute_dims(x, (0, 2, 1, 3))
        x = self.widen(x if slot is None else xp.take(x, slot, axis=0))
        return x if group == 1 else xp.repeat(x, group, axis=1)

    def attention_scores(self, q: Array, kv: KV, pos: Array | None = None) -> Array:  # -> [B,H,T,S]
        """Scores before the softmax. With `pos` the mask is causal: key s is visible when s <= pos."""
        xp, k = self.xp, self.repeat_kv(kv.k, kv.slot, q.shape[2])
        q = xp.permute_dims(self.widen(q) / math.sqrt(q.shape[-1]), (0, 2, 1, 3))
        scores = q @ xp.permute_dims(k, (0, 1, 3, 2))
        if pos is None:
            return scores
        return xp.where(xp.arange(k.shape[2]) <= pos[:, None, :, None], scores, -math.inf)

    def attention(self, q: Array, kv: KV, pos: Array | None = None) -> Array:  # [B,T,H,d] -> [B,T,H*d]
        xp, v = self.xp, self.repeat_kv(kv.v, kv.slot, q.shape[2])
        y = softmax(xp, self.attention_scores(q, kv, pos)) @ v
        return self.narrow(xp.reshape(xp.permute_dims(y, (0, 2, 1, 3)), (*q.shape[:2], -1)))

    # Recurrence.

    def bilstm(self, x: Array, recurrent: Array) -> Array:  # [B,T,2*4C], [2,4C,C] -> [B,T,2C]
        """A bidirectional LSTM, after its input projection. `jax.jit` unrolls the loop: port it as a scan."""
        xp, size = self.xp, recurrent.shape[2]
        forward, backward = halves(self.widen(x))
        x, weight = xp.stack([forward, xp.flip(backward, axis=1)]), xp.permute_dims(recurrent, (0, 2, 1))
        h = c = xp.zeros((2, x.shape[1], size), dtype=x.dtype)  # both directions step together
        states = []
        for t in range(x.shape[2]):
            z = x[:, :, t, :] + h @ weight
            gates = 0.5 + 0.5 * xp.tanh(0.5 * z[..., : 3 * size])  # the sigmoid, in a form with no overflow
            i, o, f = (gates[..., n * size : (n + 1) * size] for n in range(3))
            c = f * c + i * xp.tanh(z[..., 3 * size :])
            h = o * xp.tanh(c)
            states.append(h)
        y = xp.stack(states, axis=2)
        return self.narrow(xp.concat([y[0, ...], xp.flip(y[1, ...], axis=1)], axis=-1))

    # Composites only call the ops above. They let a backend fuse ops while each model is written once.

    def norm(self, x: Array, w: Norm) -> Array:
        return self.layer_norm(x, w) if isinstance(w, LayerNorm) else self.rms_norm(x, w)

    def norm_linear(self, x: Array, norm: Norm, w: Linear, act: Activation | None = None) -> Array:
        return self.linear(self.norm(x, norm), w, act)

    def feed_forward(self, x: Array, norm: Norm, up: Linear, act: Activation, down: Linear) -> Array:
        return self.linear(self.norm_linear(x, norm, up, act), down, residual=x)

    def logits(self, x: Array, norm: Norm, head: Linear) -> Array:
        return self.widen(self.norm_linear(x, norm, head))

    def project_kv(self, encoded: Array, w: Linear, heads: int) -> KV:  # [B,S,D] -> 2 x [B,S,H,d]
        kv = self.xp.reshape(self.linear(encoded, w), (*encoded.shape[:2], 2, heads, -1))
        return KV(kv[:, :, 0, ...], kv[:, :, 1, ...])

    def attend_to_encoder(self, q: Array, w: Linear, audio: Encoded) -> Array:  # [B,T,H,d] -> [B,T,H*d]
        """Cross-attention with no KV cache. Keys and values are linear in the encoder's output E, so a
        backend need never make them: each head is softmax((q W_k) E^T / sqrt(d)) E W_v^T + b_v.
        """
        states = self.xp.take(audio.states, audio.slot, axis=0)
        return self.attention(q, self.project_kv(states, w, q.shape[2]))

    def attend(
        self, q: Array, k: Array, v: Array, pos: Array | None, inv_freq: Array | None, cache: KV | None
    ) -> Array:
        """Self-attention after its projection: RoPE, the KV cache update, then attention."""
        if pos is None:
            return self.attention(q, KV(k, v))
        if inv_freq is not None:
            q, k = self.rope(q, inv_freq, pos), self.rope(k, inv_freq, pos)
        return self.attention(q, KV(k, v) if cache is None else self.update_kv_cache(cache, k, v, pos), pos)
