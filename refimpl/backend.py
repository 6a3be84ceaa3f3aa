"""`Ops`: the reference ops bound to an array module. It is the `numpy` backend and the base of the others.

A backend replaces some methods. The composite ones only call the primitives, so that a backend
may fuse them while a model stays written once.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numpy as np

from .errors import BackendError, InputError
from .reference import ops, sampling
from .reference.sampling import Masks, Rows, Rules
from .reference.weights import KV, Activation, Array, ArrayModule, LayerNorm, Linear, Norm, RMSNorm

DTYPES = ("float64", "float32", "float16", "bfloat16", "int8")
R = TypeVar("R")


def as_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


class Ops:
    name = "numpy"
    xp: ArrayModule = np
    on_gpu = False
    poll = 1  # decode steps between looks at which rows have finished
    windows = 1  # 30 s windows per encoder pass
    prefill = 512  # prompt positions per decoder pass

    def __init__(self, dtype: str | None = None, half: str = "float16", card: int | None = None) -> None:
        """`dtype` is the user's choice, and `half` the 16-bit type that suits the model."""
        if card is not None:
            raise InputError(f"the {self.name} backend has no cards to choose from; use cuda:{card}")
        self.storage = dtype  # of matrices; None leaves it to the loader
        self.wide = as_dtype("float64" if dtype == "float64" else "float32")  # of sums and statistics
        self.dtype = self.wide  # of activations and caches
        self.lock = threading.RLock()
        self.tables: dict[object, list[Array]] = {}

    # Primitives: compute in the wide type, round once.

    def embed(self, ids: Array, table: Linear, residual: Array | None = None) -> Array:
        x = ops.embed(self.xp, ids, table, self.wide)
        return self.narrow(x if residual is None else x + self.widen(residual))

    def linear(
        self, x: Array, w: Linear, act: Activation | None = None, residual: Array | None = None
    ) -> Array:
        residual = None if residual is None else self.widen(residual)
        return self.narrow(ops.linear(self.xp, self.widen(x), w, act, residual))

    def layer_norm(self, x: Array, w: LayerNorm) -> Array:
        return self.narrow(ops.layer_norm(self.xp, self.widen(x), w))

    def rms_norm(self, x: Array, w: RMSNorm) -> Array:
        return self.narrow(ops.rms_norm(self.xp, self.widen(x), w))

    def rope(self, x: Array, inv_freq: Array, pos: Array) -> Array:
        return self.narrow(ops.rope(self.xp, self.widen(x), inv_freq, pos))

    def update_kv_cache(self, cache: KV, k: Array, v: Array, pos: Array) -> KV:
        return ops.update_kv_cache(self.xp, cache, k, v, pos)

    def attention(self, q: Array, kv: KV, pos: Array | None = None) -> Array:
        return self.narrow(ops.attention(self.xp, self.widen(q), kv, pos))

    def attention_scores(self, q: Array, kv: KV, pos: Array | None = None) -> Array:
        return ops.attention_scores(self.xp, self.widen(q), kv, pos)

    def spectrum(self, frames: Array, fourier: Array) -> Array:
        return ops.spectrum(self.xp, frames, fourier)

    def pick(self, logits: Array, rows: Rows, rules: Rules) -> Array:
        return sampling.pick(self.xp, logits, rows, rules)

    def best(self, logprobs: Array, n: int) -> tuple[Array, Array]:
        return sampling.best(self.xp, logprobs, n)

    def tap(self, name: str, x: Array) -> Array:
        """Names a value that no weight names. Only tracing does anything with it."""
        return x

    # Composites.

    def norm(self, x: Array, w: Norm) -> Array:
        return self.layer_norm(x, w) if isinstance(w, LayerNorm) else self.rms_norm(x, w)

    def norm_linear(self, x: Array, norm: Norm, w: Linear, act: Activation | None = None) -> Array:
        return self.linear(self.norm(x, norm), w, act)

    def logits(self, x: Array, norm: Norm, head: Linear) -> Array:
        return self.widen(self.norm_linear(x, norm, head))

    def conv1d(self, x: Array, w: Linear, stride: int = 1, act: Activation | None = None) -> Array:
        return self.linear(ops.unfold(self.xp, x, w.weight.shape[1] // x.shape[2], stride), w, act)

    def attend(
        self, q: Array, k: Array, v: Array, pos: Array | None, inv_freq: Array | None, cache: KV | None
    ) -> Array:
        """Self-attention after its projection: rotate, remember, attend."""
        if inv_freq is not None:
            q, k = self.rope(q, inv_freq, pos), self.rope(k, inv_freq, pos)
        return self.attention(q, KV(k, v) if cache is None else self.update_kv_cache(cache, k, v, pos), pos)

    def next_token(
        self, logits: Array, rows: Rows, rules: Rules, masks: Masks, beam_candidates: int = 0
    ) -> tuple[Array, Array] | None:
        """Extend each row by one token. Also gives the `beam_candidates` likeliest tokens."""
        logprobs = sampling.constrain(self.xp, logits, rows, rules, masks)
        sampling.append(self.xp, rows, self.pick(logprobs, rows, rules), logprobs, masks)
        return self.best(logprobs, beam_candidates) if beam_candidates else None

    # Memory and scheduling.

    def widen(self, x: Array) -> Array:
        return x.astype(self.wide, copy=False)

    def narrow(self, x: Array) -> Array:
        return x.astype(self.dtype, copy=False)

    def asarray(self, x: Array) -> Array:
        return self.xp.asarray(x)

    def constants(self, make: Callable[..., Iterable[Array]], *arguments: object) -> list[Array]:
        """The host arrays of `make(*arguments)`, copied to the backend only once."""
        if (key := (make, *arguments)) not in self.tables:
            self.tables[key] = [self.asarray(x) for x in make(*arguments)]
        return self.tables[key]

    def to_numpy(self, x: Array) -> np.ndarray[Any, Any]:
        return np.asarray(x)

    def copy_to(self, out: np.ndarray[Any, Any], x: Array) -> None:
        """Fill a contiguous host array of the same shape and type."""
        out[...] = self.to_numpy(x)

    def new_cache(self, layers: int, slots: int, capacity: int, heads: int, size: int) -> Array:
        """[layers, 2, slots, S, K, d], each head contiguous. Zeroed: a masked NaN still poisons attention."""
        return self.xp.zeros((layers, 2, slots, heads, capacity, size), self.dtype).swapaxes(3, 4)

    def bucket(self, rows: int) -> int:
        """The batch size at which to run so many rows."""
        return rows

    def replay(self, step: Callable[[], R]) -> Callable[[], R]:
        """A function that does what `step` does. Its result lasts until its next call."""
        return step

    def repeat(
        self, function: Callable[..., R], w: Any, *inputs: Array | None, kept: dict[Any, Any] | None = None
    ) -> R:
        """`function(self, w, *inputs)`, which gives an array or None and is likely to come again.

        A backend may record it for these shapes. The recordings go in `kept`, if `w` is short-lived.
        """
        return function(self, w, *inputs)

    def spare_memory(self) -> int:
        """Bytes that the caches of one batch may take."""
        return 1 << 30

    @contextmanager
    def active(self) -> Iterator[None]:
        """All array work happens inside this, one thread at a time. Never yield to a user from inside it."""
        with self.lock:
            try:
                yield
            except MemoryError as error:
                raise BackendError(f"out of memory ({error}); try dtype int8 or a smaller model") from error

    def describe(self) -> dict[str, object]:
        """What a report should say of the backend and its hardware."""
        return {"backend": self.name, "dtype": self.storage or self.dtype.name, "numpy": np.__version__}

    def loading(self, parameters: int) -> AbstractContextManager[None]:
        """`active`, while a model of this size is being put in place."""
        return self.active()
