"""The `cpu` backend: numpy alone, blocked and threaded."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from refimpl.backend import Ops
from refimpl.reference.arrays import Array
from refimpl.reference.sampling import Masks, Rows, Rules
from refimpl.reference.weights import KV, Activation, Encoded, LayerNorm, Linear, RMSNorm

from . import attention, elementwise, linear, sampling, vad
from .threads import pool


class CpuOps(Ops):
    name = "cpu"

    def for_vad(self) -> Ops:
        return CpuOps("float32")

    def linear(
        self, x: Array, w: Linear, act: Activation | None = None, residual: Array | None = None
    ) -> Array:
        return linear.linear(self.widen(x), w, act, None if residual is None else self.widen(residual))

    def valid_conv1d(self, x: Array, w: Linear, stride: int = 1) -> Array:
        return vad.valid_conv1d(self.widen(x), w, stride)

    def bilstm(self, x: Array, recurrent: Array) -> Array:
        return vad.bilstm(self.widen(x), recurrent)

    def layer_norm(self, x: Array, w: LayerNorm) -> Array:
        return elementwise.norm(self.widen(x), w)

    def rms_norm(self, x: Array, w: RMSNorm) -> Array:
        return elementwise.norm(self.widen(x), w)

    def update_kv_cache(self, cache: KV, k: Array, v: Array, pos: Array) -> KV:
        return attention.update_kv_cache(cache, k, v, pos)

    def attention(self, q: Array, kv: KV, pos: Array | None = None) -> Array:
        return attention.attention(self.widen(q), kv, pos)

    def attend_to_encoder(self, q: Array, w: Linear, audio: Encoded) -> Array:
        if q.shape[1] > 1 or w.weight.dtype != q.dtype:
            return super().attend_to_encoder(q, w, audio)
        return attention.attend_to_encoder(q[:, 0], w, audio.states[audio.slot])

    def attend(
        self, q: Array, k: Array, v: Array, pos: Array | None, inv_freq: Array | None, cache: KV | None
    ) -> Array:
        if inv_freq is not None and pos is not None:  # together, for one table of sines
            both = self.rope(np.concatenate([q, k], axis=2), inv_freq, pos)
            q, k = both[:, :, : q.shape[2]], both[:, :, q.shape[2] :]
        return super().attend(q, k, v, pos, None, cache)

    def spectrum(self, frames: Array, fourier: Array) -> Array:
        return elementwise.spectrum(frames)

    def apply_rules(self, logits: Array, rows: Rows, rules: Rules, masks: Masks) -> Array:
        return sampling.apply_rules(logits, rows, rules, masks)

    def sample(self, logits: Array, rows: Rows, rules: Rules) -> Array:
        return sampling.sample(logits, rows, rules)

    def beam_candidates(self, logprobs: Array, n: int) -> tuple[Array, Array]:
        return sampling.beam_candidates(logprobs, n)

    def narrow(self, x: Array) -> Array:
        """Activations are wide here, so this is how a checkpoint's 16-bit weights are widened."""
        return elementwise.widened(x, self.dtype)

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), pool.engaged():
            yield
