"""The definition of every layer, as a function over an array module `xp`.

Each computes in the type of its first array, which is float32 or float64. `Ops` in backend.py
widens 16-bit activations before they come here. The axes are listed in weights.py.
"""

import math
from importlib import import_module

from .weights import KV, Activation, Array, ArrayModule, LayerNorm, Linear, RMSNorm


def dense(w: Linear, dtype: object, rows: Array = slice(None)) -> Array:
    """Some rows of a matrix, widened from their storage type."""
    weight = w.weight[rows].astype(dtype, copy=False)
    return weight if w.scale is None else weight * w.scale[rows][..., None]


def quantize(xp: ArrayModule, weight: Array) -> tuple[Array, Array]:
    """int8 values and one scale per row, such that `dense` gives the weight back to within half a step."""
    weight = weight.astype(xp.float32, copy=False)
    scale = xp.maximum(xp.abs(weight).max(axis=-1), 1e-30) / 127
    return xp.rint(weight / scale[:, None]).astype(xp.int8), scale


def embed(xp: ArrayModule, ids: Array, table: Linear, dtype: object) -> Array:  # [B,T] -> [B,T,D]
    return dense(table, dtype, xp.asarray(ids))


def gelu(xp: ArrayModule, x: Array) -> Array:
    """The exact form. Ports often use the tanh approximation, which is up to 4.7e-4 away."""
    erf = import_module("cupyx.scipy.special" if xp.__name__ == "cupy" else "scipy.special").erf
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def relu(xp: ArrayModule, x: Array) -> Array:
    return xp.maximum(x, 0)


def silu(xp: ArrayModule, x: Array) -> Array:
    return x / (1 + xp.exp(xp.minimum(-x, 80)))  # x * sigmoid(x); the bound keeps exp finite


def swiglu(xp: ArrayModule, x: Array) -> Array:  # [..., 2F] -> [..., F]
    gate, up = xp.split(x, 2, axis=-1)
    return silu(xp, gate) * up


ACTIVATIONS = {"gelu": gelu, "relu": relu, "silu": silu, "swiglu": swiglu}


def linear(
    xp: ArrayModule, x: Array, w: Linear, act: Activation | None = None, residual: Array | None = None
) -> Array:  # [..., in] -> [..., out]
    y = (x.reshape(-1, x.shape[-1]) @ dense(w, x.dtype).T).reshape(*x.shape[:-1], -1)
    if w.bias is not None:
        y = y + w.bias
    if act is not None:
        y = ACTIVATIONS[act](xp, y)
    return y if residual is None else y + residual


def unfold(xp: ArrayModule, x: Array, taps: int, stride: int) -> Array:  # [B,T,C] -> [B,T/stride,taps*C]
    """Each position beside its neighbours, with zeros past the ends. A convolution is `linear` of this."""
    length = x.shape[1]
    edge = xp.zeros((len(x), taps // 2, x.shape[2]), x.dtype)
    x = xp.concatenate([edge, x, edge], axis=1)
    return xp.concatenate([x[:, tap : tap + length : stride] for tap in range(taps)], axis=-1)


def layer_norm(xp: ArrayModule, x: Array, w: LayerNorm) -> Array:
    x = x - x.mean(axis=-1, keepdims=True)
    return x / xp.sqrt((x * x).mean(axis=-1, keepdims=True) + w.eps) * w.gain + w.bias


def rms_norm(xp: ArrayModule, x: Array, w: RMSNorm) -> Array:
    return x / xp.sqrt((x * x).mean(axis=-1, keepdims=True) + w.eps) * w.gain


def rope(xp: ArrayModule, x: Array, inv_freq: Array, pos: Array) -> Array:  # [B,T,H,d], [d/2], [B,T]
    """Turn each pair (i, i + d/2) by the angle pos * inv_freq[i]. The pairs are halves, not neighbours."""
    angle = pos.astype(x.dtype)[:, :, None, None] * inv_freq
    cos, sin = xp.cos(angle), xp.sin(angle)
    a, b = xp.split(x, 2, axis=-1)
    return xp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def update_kv_cache(xp: ArrayModule, cache: KV, k: Array, v: Array, pos: Array) -> KV:  # [B,T,K,d], [B,T]
    """Write keys and values at their positions. The cache is changed in place."""
    slot = xp.arange(len(k)) if cache.slot is None else cache.slot
    cache.k[slot[:, None], pos] = k
    cache.v[slot[:, None], pos] = v
    return cache


def softmax(xp: ArrayModule, x: Array) -> Array:
    e = xp.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def log_softmax(xp: ArrayModule, x: Array) -> Array:
    x = x - x.max(axis=-1, keepdims=True)
    return x - xp.log(xp.exp(x).sum(axis=-1, keepdims=True))


def per_query_head(xp: ArrayModule, x: Array, slot: Array | None, q: Array) -> Array:  # -> [B,H,S,d]
    """Each row's keys or values. Query head h uses key head h // (H/K), not h % K."""
    x = (x if slot is None else x[slot]).astype(q.dtype, copy=False).swapaxes(1, 2)
    group = q.shape[2] // x.shape[1]
    return x if group == 1 else xp.repeat(x, group, axis=1)


def attention_scores(xp: ArrayModule, q: Array, kv: KV, pos: Array | None = None) -> Array:  # -> [B,H,T,S]
    """Scores before the softmax. Key s is visible when s <= pos, or always when there is no pos."""
    k = per_query_head(xp, kv.k, kv.slot, q)
    scores = (q / math.sqrt(q.shape[-1])).swapaxes(1, 2) @ k.swapaxes(2, 3)
    if pos is None:
        return scores
    return xp.where(xp.arange(k.shape[2]) <= pos[:, None, :, None], scores, -math.inf)


def attention(xp: ArrayModule, q: Array, kv: KV, pos: Array | None = None) -> Array:  # [B,T,H,d] -> [B,T,H*d]
    y = softmax(xp, attention_scores(xp, q, kv, pos)) @ per_query_head(xp, kv.v, kv.slot, q)
    return y.swapaxes(1, 2).reshape(*q.shape[:2], -1)


def spectrum(xp: ArrayModule, frames: Array, fourier: Array) -> Array:  # [..., N], [N, 2F] -> [..., F]
    """The power at each frequency. `fourier` holds the cosines, then the sines, so no FFT is needed."""
    real, imaginary = xp.split(frames.reshape(-1, frames.shape[-1]) @ fourier, 2, axis=-1)
    return (real * real + imaginary * imaginary).reshape(*frames.shape[:-1], -1)
