"""`Ops`: the reference ops, with what the engine needs around them. Every backend is one, or a subclass."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from . import dtw, frameworks
from .errors import BackendError, InputError
from .reference import sampling
from .reference.arrays import Array
from .reference.ops import ArrayOps
from .reference.sampling import Masks, Rows, Rules
from .reference.weights import KV

DTYPES = ("float64", "float32", "float16", "bfloat16", "int8", "fp8")
SPECIAL_FUNCTIONS = {"numpy": "scipy.special", "cupy": "cupyx.scipy.special"}
R = TypeVar("R")


def as_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


class Ops(ArrayOps):
    name = "numpy"
    xp: Any = np  # backends use their own module's functions too, beyond the standard
    on_gpu = False
    steps_per_sync = 1  # decode steps between looks at which rows have finished
    beam_steps_per_sync = 1  # the same in a beam search; more need `advance_beams`
    encoder_batch_size = 1  # 30 s windows in an encoder pass
    passes_in_flight = 1  # that are started before the first one's results are waited for
    full_batch_rows = 32  # enough to keep the hardware busy in a decode step
    prefill_chunk_size = 512  # prompt positions in a decoder pass

    def __init__(
        self, dtype: str | None = None, half: str = "float16", card: int | None = None, *, xp: Any = None
    ) -> None:
        """`dtype` is the user's choice, `half` the 16-bit type that suits the model, `xp` an array module."""
        if card is not None:
            raise InputError(f"the {self.name} backend has no cards to choose from; use cuda:{card}")
        if isinstance(xp, ModuleType):
            self.name = xp.__name__
        wide = "float64" if dtype == "float64" else "float32"
        super().__init__(frameworks.namespace(xp or self.xp, wide), wide)
        self.storage = dtype  # the type of matrices; None leaves it to the loader
        self.lock = threading.RLock()
        self.tables: dict[object, list[Array]] = {}
        OPEN.add(self)

    # numpy and CuPy have an erf of their own, and can write into an array.

    @cached_property
    def mutable(self) -> "Ops":
        """The ops that hold what is written in place, such as the engine's caches: these, or else numpy's."""
        return self if self.xp.__name__ in SPECIAL_FUNCTIONS else Ops(self.storage)

    def for_vad(self) -> "Ops":
        """The float32 ops that the voice detector runs on, inside `active` of these."""
        return Ops("float32")

    def to_mutable(self, x: Array) -> Array:
        return x if self.mutable is self else self.to_numpy(x)

    def erf(self, x: Array) -> Array:
        special = SPECIAL_FUNCTIONS.get(self.xp.__name__)
        return import_module(special).erf(x) if special else super().erf(x)

    def update_kv_cache(self, cache: KV, k: Array, v: Array, pos: Array) -> KV:
        if self.mutable is not self:
            return super().update_kv_cache(cache, k, v, pos)
        slot = self.xp.arange(len(k)) if cache.slot is None else cache.slot
        cache.k[slot[:, None], pos], cache.v[slot[:, None], pos] = k, v
        return cache

    def constants(self, make: Callable[..., Iterable[Array]], *arguments: object) -> list[Array]:
        if self.mutable is not self:  # under `jax.jit` they are tracers, which must not be kept
            return super().constants(make, *arguments)
        if (key := (make, *arguments)) not in self.tables:
            self.tables[key] = super().constants(make, *arguments)
        return self.tables[key]

    # Choosing tokens. The engine calls these on `mutable`.

    def apply_rules(self, logits: Array, rows: Rows, rules: Rules, masks: Masks) -> Array:
        return sampling.apply_rules(self.xp, logits, rows, rules, masks)

    def sample(self, logits: Array, rows: Rows, rules: Rules) -> Array:
        return sampling.sample(self.xp, logits, rows, rules)

    def beam_candidates(self, logprobs: Array, n: int) -> tuple[Array, Array]:
        return sampling.beam_candidates(self.xp, logprobs, n)

    def next_token(
        self, logits: Array, rows: Rows, rules: Rules, masks: Masks, num_candidates: int = 0
    ) -> tuple[Array, Array] | None:
        """Extend each row by one token, in place. Also gives the beam candidates, if any are wanted."""
        logprobs = self.apply_rules(logits, rows, rules, masks)
        for old, new in zip(
            rows, sampling.append(self.xp, rows, self.sample(logprobs, rows, rules), logprobs, masks)
        ):
            if new is not old:
                old[...] = new
        return self.beam_candidates(logprobs, num_candidates) if num_candidates else None

    def advance_beams(
        self, rows: Rows, searches: Array, candidates: tuple[Array, Array], stop: Array, cache: Array
    ) -> None:
        """A backend may take any step of a search in which no hypothesis ends. The host takes the others.

        `searches` is [N,3]: each one's first row, its beams, and its rows with any padding after them.
        """

    def token_frames(self, attention: Array, sizes: Array) -> Array:  # [B,T,S], [B,2] -> [B,T]
        """`dtw.token_frames` of each text. `sizes`, on the host, has its real rows and columns."""
        frames = np.zeros(attention.shape[:2], np.int32)
        for out, weights, (rows, columns) in zip(frames, self.to_numpy(attention), sizes):
            out[: rows - 1] = dtw.token_frames(weights[:rows, :columns])
        return self.asarray(frames)

    # Memory and scheduling.

    def asarray(self, x: Array) -> Array:
        return self.xp.asarray(x) if self.mutable is self else frameworks.from_numpy(self.xp, x)

    def to_numpy(self, x: Array) -> Array:
        return np.asarray(x) if self.mutable is self else frameworks.to_numpy(x)

    def start_download(self, x: Array) -> Callable[[], Array]:
        """`to_numpy`, which a GPU does in the background. The function waits for the array, and gives it."""
        result = self.to_numpy(x)
        return lambda: result

    def copy_to(self, out: Array, x: Array) -> None:
        """Fill a contiguous numpy array of the same shape and type."""
        out[...] = self.to_numpy(x)

    def new_cache(self, layers: int, slots: int, capacity: int, heads: int, size: int) -> Array:
        """[layers, 2, slots, S, K, d], each head contiguous. Zeroed: a masked NaN still poisons attention."""
        return self.mutable.xp.zeros((layers, 2, slots, heads, capacity, size), self.dtype).swapaxes(3, 4)

    def copy_kv(self, cache: Array, copies: Sequence[tuple[int, int, int, int]]) -> None:
        """Each copy is a source slot, a target slot, and the start and stop of the positions."""
        for source, target, start, stop in copies:
            cache[:, :, target, start:stop] = cache[:, :, source, start:stop]

    def max_cross_kv_windows(self, length: int, heads: int, size: int) -> int | None:
        """A larger batch keeps only the encoder's output, for `attend_to_encoder`. None is no limit."""
        return None

    def pack_encoded(self, x: Array) -> Array:
        """The encoder's output in the type that such a batch keeps it in."""
        return x

    def bucket(self, rows: int) -> int:
        """The batch size at which to run so many rows."""
        return rows

    def capture_graph(self, step: Callable[[], R]) -> Callable[[], R]:
        """A function that does what `step` does. Its result lasts until its next call."""
        return step

    def graphed(
        self, function: Callable[..., R], w: Any, *inputs: Array | None, graphs: dict[Any, Any] | None = None
    ) -> R:
        """`function(self, w, *inputs)`, which gives an array or None, and is likely to be called again.

        A backend may capture a graph for these shapes. It goes in `graphs`, if `w` is short-lived.
        """
        return function(self, w, *inputs)

    def spare_memory(self) -> int:
        """Bytes that the KV caches of one batch may take."""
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


# A fork waits for array work to pause. Otherwise the child would inherit locks that nobody will release.
OPEN: weakref.WeakSet[Ops] = weakref.WeakSet()
FORKING = threading.local()


def before_fork() -> None:
    FORKING.held = [ops for ops in list(OPEN) if ops.lock.acquire()]


def after_fork() -> None:
    for ops in FORKING.held:
        ops.lock.release()
    del FORKING.held


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=before_fork, after_in_parent=after_fork, after_in_child=after_fork)
