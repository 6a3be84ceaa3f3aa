"""Each op's definition, in float64 numpy and SciPy. It shares no arithmetic with the reference.

Each takes the arguments of its case in cases.py. So a wrong reference fails as a wrong port does.
"""

from typing import Any

import numpy as np
from ml_dtypes import float8_e4m3fn
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from ..engine.rows import unpack
from ..reference.arrays import Array
from ..reference.sampling import Rows, Rules


def gelu(x: Array) -> Array:
    return x * special.ndtr(x)


def silu(x: Array) -> Array:
    return x * special.expit(x)


def swiglu(x: Array) -> Array:
    gate, up = np.split(x, 2, axis=-1)
    return silu(gate) * up


def softmax(x: Array) -> Array:
    return special.softmax(x, axis=-1)


def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    return np.tensordot(x, weight, (-1, 1)) + (0 if bias is None else bias)


def valid_conv1d(x: Array, weight: Array, bias: Array, stride: int) -> Array:
    windows = sliding_window_view(x, weight.shape[2], axis=1)[:, ::stride]
    return np.einsum("btik,oik->bto", windows, weight, optimize=True) + bias


def conv1d(x: Array, weight: Array, bias: Array, stride: int) -> Array:
    return valid_conv1d(np.pad(x, [(0, 0), (1, 1), (0, 0)]), weight, bias, stride)


def layer_norm(x: Array, gain: Array, bias: Array, eps: float) -> Array:
    return (x - x.mean(-1, keepdims=True)) * (x.var(-1, keepdims=True) + eps) ** -0.5 * gain + bias


def rms_norm(x: Array, gain: Array, eps: float) -> Array:
    return x * (np.linalg.norm(x, axis=-1, keepdims=True) ** 2 / len(gain) + eps) ** -0.5 * gain


def rope(x: Array, freqs: Array, pos: Array) -> Array:
    real, imaginary = np.split(x, 2, axis=-1)
    turned = (real + 1j * imaginary) * np.exp(1j * np.multiply.outer(pos, freqs))[:, :, None]
    return np.concatenate([turned.real, turned.imag], axis=-1)


def attention_scores(q: Array, k: Array, v: Array, slot: Array | slice) -> Array:
    groups = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])  # the query heads of each key head
    scores = np.einsum("btkgd,bskd->bkgts", groups, k[slot], optimize=True) * q.shape[3] ** -0.5
    return scores.reshape(len(q), -1, *scores.shape[3:])


def attention(q: Array, k: Array, v: Array, pos: Array | None) -> Array:
    scores = attention_scores(q, k, v, slice(None))
    for (row, t), last in np.ndenumerate([] if pos is None else pos):
        scores[row, :, t, last + 1 :] = -np.inf
    weights = softmax(scores).reshape(len(q), k.shape[2], -1, *scores.shape[2:])
    return np.einsum("bkgts,bskd->btkgd", weights, v, optimize=True).reshape(*q.shape[:2], -1)


def spectrum(frames: Array) -> Array:
    return np.abs(np.fft.rfft(frames)) ** 2


def bilstm(x: Array, recurrent: Array) -> Array:
    y = np.empty((*x.shape[:2], 2, recurrent.shape[2]))
    for direction, inputs in enumerate(np.split(x, 2, axis=-1)):
        h = c = np.zeros_like(y[:, 0, 0])
        for t in range(x.shape[1])[:: -1 if direction else 1]:
            i, o, f, g = np.split(inputs[:, t] + np.inner(h, recurrent[direction]), 4, axis=-1)
            c = special.expit(f) * c + special.expit(i) * np.tanh(g)
            h = y[:, t, direction] = special.expit(o) * np.tanh(c)
    return y.reshape(*x.shape[:2], -1)


def sample(logits: Array, temperature: float, top_k: int | None, top_p: float | None, seed: int = 0) -> Array:
    """Each token's probability of being drawn, [rows, V]."""
    kept = logits >= (np.sort(logits)[..., -top_k:].min(-1, keepdims=True) if top_k else -np.inf)
    p, order = softmax(np.where(kept, logits / temperature, -np.inf)), np.argsort(-logits, kind="stable")
    if top_p is not None:
        falling = np.take_along_axis(p, order, axis=-1)
        np.put_along_axis(p, order, falling * (falling.cumsum(-1) - falling <= top_p), axis=-1)
    return p / p.sum(-1, keepdims=True)


# The steps as a model calls them.

ACTIVATIONS = {"gelu": gelu, "silu": silu, "swiglu": swiglu, "relu": lambda x: x * (x > 0), None: lambda x: x}


def embed(ids: Array, table: Array, scale: Array | None, residual: Array | None) -> Array:
    return (table * (1.0 if scale is None else scale[:, None]))[ids] + (0 if residual is None else residual)


def fused_linear(
    x: Array, weight: Array, bias: Array, scale: Array | None, act: str | None, residual: Array | None
) -> Array:
    y = ACTIVATIONS[act](linear(x, weight * (1.0 if scale is None else scale[:, None]), bias))
    return y if residual is None else y + residual


def round_to_fp8(x: Array) -> Array:
    return x.clip(-448, 448).astype(float8_e4m3fn).astype(np.float64)


def fp8_linear(x: Array, weight: Array, *rest: Any) -> Array:
    step = np.abs(x).max(-1, keepdims=True) / 448
    return fused_linear(round_to_fp8(x / step) * step, weight.view(float8_e4m3fn).astype(np.float64), *rest)


def norm_linear(
    x: Array, weight: Array, bias: Array, scale: Array, act: str | None, gain: Array, shift: Array | None
) -> Array:
    x = rms_norm(x, gain, 1e-5) if shift is None else layer_norm(x, gain, shift, 1e-5)
    return fused_linear(x, weight, bias, scale, act, None)


def logits(x: Array, weight: Array, bias: Array, scale: Array, gain: Array, shift: Array | None) -> Array:
    return norm_linear(x, weight, bias, scale, None, gain, shift)


def cross_attention(q: Array, k: Array, v: Array, slot: Array) -> Array:
    return attention(q, k[slot], v[slot], None)


def attend_to_encoder(q: Array, w: Array, bias: Array, scale: Array, states: Array, slot: Array) -> Array:
    both = fused_linear(states, w, bias, scale, None, None).reshape(*states.shape[:2], -1, q.shape[3])
    return cross_attention(q, both[:, :, : q.shape[2]], both[:, :, q.shape[2] :], slot)


def attend(
    qkv: Array, k: Array, v: Array, pos: Array, freqs: Array | None, slot: Array | None
) -> dict[str, Array]:
    q, new_k, new_v = np.split(qkv, [-2 * k.shape[2], -k.shape[2]], axis=2)
    if freqs is not None:
        q, new_k = rope(q, freqs, pos), rope(new_k, freqs, pos)
    if slot is None:
        return {"output": attention(q, new_k, new_v, pos)}
    k, v = k.copy(), v.copy()
    for row in range(len(q)):
        k[slot[row], pos[row]], v[slot[row], pos[row]] = new_k[row], new_v[row]
    return {"output": attention(q, k[slot], v[slot], pos), "k": k, "v": v}


def constrained(logits: Array, history: list[int], rules: Rules) -> Array:
    """One row's log-probabilities, after the suppressed tokens and Whisper's timestamp rules."""
    x = logits.copy()
    x[list(rules.suppress + rules.begin_suppress * (not history))] = -np.inf
    if at := rules.timestamps:
        timed = np.isin(range(len(x)), range(at.timestamp_begin, min(at.timestamp_end, len(x))))
        x[at.timestamp_begin - 1] = -np.inf
        closing = len(history) > 1 and timed[history[-1]] and not timed[history[-2]]
        if not history:
            x[~timed] = x[at.timestamp_begin + at.max_initial + 1 :] = -np.inf
        elif closing:
            x[: at.eot] = x[at.timestamp_end :] = -np.inf
        elif timed[history[-1]]:
            x[timed] = -np.inf
        earliest = max((t + (not closing) for t in history if timed[t]), default=0)  # times never fall
        x[at.timestamp_begin : earliest] = -np.inf
        if special.logsumexp(x[timed]) > x[~timed].max():
            x[~timed] = -np.inf
    return special.log_softmax(x)


def lowbias32(x: Any) -> Array:
    x = np.atleast_1d(x).astype(np.uint32)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        x = (x ^ x >> shift) * np.uint32(factor)
    return x


def next_token(logits: Array, state: Array, rules: Rules, num_candidates: int) -> dict[str, Array]:
    rows, logprobs = unpack(state.copy()), np.empty_like(logits)
    for row, count in enumerate(rows.num_generated.tolist()):
        scores = logprobs[row] = constrained(logits[row], rows.output_ids[row, :count].tolist(), rules)
        if rows.done[row]:
            continue
        if rows.temperature[row]:  # the Gumbel trick, with noise from a hash of seed, step and token
            bits = lowbias32(lowbias32(lowbias32(rows.seed[row]) + count) ^ lowbias32(range(len(scores))))
            p = sample(scores, rows.temperature[row], rules.top_k, rules.top_p)
            scores = p / -np.log(((bits >> 9) + 0.5) / 2**23)
        rows.output_ids[row, count] = token = scores.argmax()
        rows.num_generated[row] += 1
        rows.sum_logprob[row] += logprobs[row, token]
        rows.done[row] = token in rules.stop or count + 1 >= rows.max_new_tokens[row]
        if not rows.done[row]:
            rows.last[row], rows.pos[row] = token, rows.pos[row] + 1
    ids = np.argsort(-logprobs, kind="stable")[:, :num_candidates]
    return step_results(rows, (ids, np.take_along_axis(logprobs, ids, axis=1)) if num_candidates else None)


def step_results(rows: Rows, candidates: tuple[Array, ...] | None) -> dict[str, Array]:
    """What `next_token` must get right. Values that are never read become 0, or -1 for a candidate's id."""
    used = np.arange(rows.output_ids.shape[1]) < rows.num_generated[:, None]
    results = rows._replace(output_ids=rows.output_ids * used)._asdict()
    if candidates:
        ids, logprobs = candidates
        possible = logprobs != -np.inf
        results["candidate_ids"] = np.where(possible, ids, -1)
        results["candidate_logprobs"] = np.where(possible, logprobs, 0)
    return results
