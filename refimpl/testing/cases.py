"""Random arguments for each op. The properties, `refimpl doctor` and `refimpl vectors` all draw from here.

Sizes favour what fast kernels cover (multiples of 32; heads of 64, 80 and 128), and include odd ones.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ..backend import as_dtype
from ..engine.rows import FIELDS, unpack
from ..reference.arrays import Array
from ..reference.quantization import from_e4m3, quantize, to_e4m3
from ..reference.sampling import Rules, Timestamps

T = TypeVar("T")
WIDTHS = (64, 128, 32, 160, 256, 18, 50)
HEAD_SIZES = (64, 128, 80, 6)
LENGTHS = (1, 5, 1, 2, 17, 70)
# These ops are never narrower than float32, whatever the type of a model's activations.
WIDE_OPS = ("spectrum", "sample", "next_token")


class Case(dict[str, Any]):
    """A function's arguments, by name and in order."""

    choices: dict[str, object]  # what `draw` picked

    def but(self, **changes: object) -> "Case":
        return Case(self | changes)

    @property
    def size(self) -> int:
        return sum(x.size for x in self.values() if isinstance(x, np.ndarray))

    def __repr__(self) -> str:
        shown = (f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else x for x in self.values())
        return f"Case({', '.join(f'{name}={x}' for name, x in zip(self, shown))})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:  # Hypothesis prints with this
        printer.text(repr(self))


def dtype_of(op: str, dtype: str) -> str:
    if dtype == "float64":
        return "float32" if op == "fp8_linear" else dtype  # its scales are float32
    return "float32" if op in WIDE_OPS else dtype


def draw(op: str, dtype: str = "float32", seed: int = 0, **pinned: object) -> Case:
    """`pinned` fixes any choice that is made below with `pick`, or else replaces an argument."""
    make = Maker(dtype_of(op, dtype), seed, pinned)
    case = BUILDERS[op](make).but(**{name: x for name, x in pinned.items() if name not in make.choices})
    case.choices = make.choices
    return case


class Maker:
    def __init__(self, dtype: str, seed: int, pinned: dict[str, Any]) -> None:
        self.dtype, self.rng, self.pinned = dtype, np.random.default_rng(seed), pinned
        self.wide = "float64" if dtype == "float64" else "float32"
        self.choices: dict[str, object] = {}

    def pick(self, name: str, *values: T) -> T:
        self.choices[name] = value = self.pinned.get(name, values[self.rng.integers(len(values))])
        return value

    def maybe(self, name: str, value: T) -> T | None:
        return value if self.pick(name, True, False) else None

    def normal(self, *shape: int, std: float = 1, mean: float = 0, dtype: str | None = None) -> Array:
        return self.rng.normal(mean, std, shape).astype(as_dtype(dtype or self.dtype))

    def sequences(self) -> tuple[int, int]:  # B, T
        return self.pick("batch", 1, 2, 3), self.pick("length", *LENGTHS)

    def rows(self, std: float = 1, mean: float = 0) -> Array:  # [B,T,D]
        return self.normal(*self.sequences(), self.pick("width", *WIDTHS), std=std, mean=mean)

    def positions(self, batch: int, length: int, end: int) -> Array:  # [B,T]
        """The first row reaches `end`, and the others stop anywhere before it."""
        starts = np.array([end - length, *self.rng.integers(0, end - length + 1, batch - 1)])
        return (starts[:, None] + np.arange(length)).astype(np.int32)

    def inv_freq(self, size: int) -> Array:
        return (self.pick("base", 1e4, 1e8) ** (-np.arange(0, size, 2) / size)).astype(self.wide)

    def matrix(self, outputs: int, inputs: int) -> tuple[Array, Array | None]:
        """With scales if it is quantised. It may be narrower than the activations."""
        narrower = ("bfloat16", "float16") if self.dtype == self.wide else ()
        storage = self.pick("storage", None, None, "int8", *narrower)
        if storage in ("int8", "fp8"):
            return quantize(np, self.normal(outputs, inputs, std=inputs**-0.5), storage)
        return self.normal(outputs, inputs, std=inputs**-0.5, dtype=storage), None

    def projection(self, outputs: int) -> Case:
        x = self.rows(mean=0.5)
        weight, scale = self.matrix(outputs, x.shape[-1])
        return Case(x=x, weight=weight, bias=self.maybe("bias", self.normal(outputs)), scale=scale)

    def norm(self, width: int) -> Case:
        """With a `shift` it is a LayerNorm, and without one an RMSNorm."""
        return Case(gain=self.normal(width, std=0.3, mean=1), shift=self.maybe("shift", self.normal(width)))

    def heads(self, batch: int, length: int, slots: int, capacity: int) -> Case:
        size, key_heads = self.pick("size", *HEAD_SIZES), self.pick("key_heads", 2, 2, 1, 3)
        heads, shape = key_heads * self.pick("group", 1, 2, 1, 4), (slots, capacity, key_heads, size)
        q = self.normal(batch, length, heads, size, std=self.pick("std", 1, 3))
        return Case(q=q, k=self.normal(*shape), v=self.normal(*shape))


def activation(make: Maker) -> Case:
    x = make.rows(std=make.pick("std", 2, 0.1, 30))
    x[0, 0] = np.linspace(-5, 5, x.shape[-1])
    return Case(x=x)


def softmax(make: Maker) -> Case:
    """Halves within 8 of zero: adding 100 to them is exact even in bfloat16."""
    halves = make.rng.integers(-16, 17, (make.pick("length", *LENGTHS), make.pick("keys", *HEAD_SIZES)))
    return Case(x=(halves / 2).astype(as_dtype(make.dtype)))


def linear(make: Maker) -> Case:
    inputs = (x := make.rows()).shape[-1]
    outputs = make.pick("outputs", inputs, inputs, *WIDTHS)  # a square matrix can be transposed unnoticed
    return Case(x=x, weight=make.normal(outputs, inputs, std=inputs**-0.5), bias=make.normal(outputs))


def convolution(make: Maker, x: Array, taps: int, stride: int) -> Case:
    weight = make.normal(make.pick("outputs", 32, 64, 7), x.shape[-1], taps, std=x.shape[-1] ** -0.5)
    return Case(x=x, weight=weight, bias=make.normal(len(weight)), stride=stride)


def valid_conv1d(make: Maker) -> Case:
    (batch, length), (channels, taps, stride) = (
        make.sequences(),
        make.pick("kernel", (1, 251, 10), (60, 5, 1)),
    )
    return convolution(make, make.normal(batch, taps + stride * length - 1, channels), taps, stride)


def rms_norm(make: Maker) -> Case:
    std = make.pick("std", 1, 0.003, 300)  # at 0.003, epsilon is as large as the variance
    x = make.rows(std, std * make.pick("mean", 0.5, 3))
    return Case(x=x, gain=make.norm(x.shape[-1])["gain"], eps=make.pick("eps", 1e-5, 1e-6))


def layer_norm(make: Maker) -> Case:
    x, gain, eps = rms_norm(make).values()
    return Case(x=x, gain=gain, bias=make.normal(len(gain)), eps=eps)


def rope(make: Maker) -> Case:
    x = make.normal(*make.sequences(), make.pick("heads", 2, 1, 3), make.pick("size", *HEAD_SIZES))
    pos = make.positions(len(x), x.shape[1], make.pick("end", 100, 4096, 32768))
    return Case(x=x, freqs=make.inv_freq(x.shape[-1]), pos=pos)


def attention(make: Maker) -> Case:
    (batch, length), causal = make.sequences(), make.pick("causal", True, True, False)
    keys = max(make.pick("keys", 75, 128, 9, 200, 1), length * causal)
    pos = make.positions(batch, length, keys) if causal else None
    return make.heads(batch, length, batch, keys).but(pos=pos)


def bilstm(make: Maker) -> Case:
    cells = make.pick("cells", 128, 32, 5)
    x = make.normal(*make.sequences(), 8 * cells, std=make.pick("std", 1, 5))
    return Case(x=x, recurrent=make.normal(2, 4 * cells, cells, std=cells**-0.5))


def sample(make: Maker) -> Case:
    """1,024 rows with the same logits, for as many independent draws."""
    return Case(
        logits=make.normal(1, make.pick("vocabulary", 8, 5, 40), std=1.5).repeat(make.pick("draws", 1024), 0),
        temperature=make.pick("temperature", 1.0, 0.5, 2.0),
        top_k=make.pick("top_k", None, 3),
        top_p=make.pick("top_p", None, 0.5, 0.8),
        seed=int(make.rng.integers(2**30)),
    )


def embed(make: Maker) -> Case:
    residual = make.rows(std=0.1)
    table, scale = make.matrix(45, residual.shape[-1])
    ids = make.rng.integers(0, len(table), residual.shape[:2], np.int32)
    return Case(ids=ids, table=table, scale=scale, residual=make.maybe("residual", residual))


def fused_linear(make: Maker) -> Case:
    act, outputs = make.pick("act", None, "gelu", "swiglu", "silu", "relu"), make.pick("outputs", *WIDTHS)
    case = make.projection(2 * outputs if act == "swiglu" else outputs)
    return case.but(act=act, residual=make.maybe("residual", make.normal(*case["x"].shape[:2], outputs)))


def fp8_linear(make: Maker) -> Case:
    """Each x is up to 2 % off an fp8 value. So rounding it matters, and no last bit decides which way."""
    make.pinned["storage"] = "fp8"
    x = (case := fused_linear(make))["x"]
    bits, scale = quantize(np, x.reshape(-1, x.shape[-1]), "fp8")
    near = (from_e4m3(np, bits) * scale[:, None]).reshape(x.shape) * make.rng.uniform(0.98, 1, x.shape)
    return case.but(x=near.astype(x.dtype))


def norm_linear(make: Maker) -> Case:
    case = make.projection(make.pick("outputs", *WIDTHS))
    return case.but(act=make.pick("act", None, "gelu", "swiglu", "silu"), **make.norm(case["x"].shape[-1]))


def logits(make: Maker) -> Case:
    case = make.projection(make.pick("outputs", 401, 256, 37))  # real vocabularies are often odd
    return case.but(x=case["x"][0], **make.norm(case["x"].shape[-1]))


def cross_attention(make: Maker) -> Case:
    """Rows share slots, as the beams of one window do."""
    batch, length = make.pick("batch", 3, 1, 5), make.pick("length", *LENGTHS)
    case = make.heads(batch, length, 3, make.pick("keys", 75, 128, 9, 200, 1))
    return case.but(slot=make.rng.integers(0, 3, batch, np.int32))


def attend_to_encoder(make: Maker) -> Case:
    """The states are fp8 values, since a backend may keep them in that type."""
    (batch, length), heads, size = make.sequences(), make.pick("heads", 2, 1, 3), make.pick("size", 64, 6)
    q, width = make.normal(batch, length, heads, size, std=2), heads * size
    weight, scale = make.matrix(2 * width, width)
    states = make.normal(3, make.pick("keys", 75, 128, 9, 200, 1), width, dtype="float32")
    states, slot = (
        from_e4m3(np, to_e4m3(np, states)).astype(q.dtype),
        make.rng.integers(0, 3, batch, np.int32),
    )
    return Case(q=q, weight=weight, bias=make.normal(2 * width), scale=scale, states=states, slot=slot)


def attend(make: Maker) -> Case:
    """With no `past` there is no KV cache: `k` and `v` are empty, and `slot` is None."""
    (batch, length), past = make.sequences(), make.pick("past", 70, 128, 4, 190, 0, None)
    q, k, v = make.heads(batch, length, batch + 1, 0 if past is None else past + length + 3).values()
    qkv = np.concatenate([q, make.normal(batch, length, 2 * k.shape[2], q.shape[3])], axis=2)
    pos, freqs = make.positions(batch, length, (past or 0) + length), make.inv_freq(q.shape[3])
    slot = None if past is None else make.rng.permutation(batch + 1)[:batch].astype(np.int32)
    return Case(qkv=qkv, k=k, v=v, pos=pos, freqs=make.maybe("rope", freqs), slot=slot)


def next_token(make: Maker) -> Case:
    """Rows at different stages: fresh, after text, after a timestamp, finished; greedy and sampling."""
    batch, size, rng = make.pick("batch", 6, 1, 11), make.pick("vocabulary", 300, 1301), make.rng
    at = Timestamps(size - 100, size - 90, timestamp_end=size - make.pick("added_tokens", 0, 9))
    logits = make.normal(batch, size, std=3)
    logits = logits.round() if make.pick("ties", False, False, True) else logits
    logits[:, at.timestamp_begin :] += rng.uniform(-6, 2, (batch, 1))
    logits[:, at.eot] += 12 * (rng.random(batch) < 0.2)
    rows = unpack(state := np.zeros((FIELDS + 9, batch), np.int32))
    rows.num_generated[:] = count = rng.integers(0, 8, batch)
    rows.max_new_tokens[:], rows.pos[:] = count + rng.integers(1, 4, batch), count + 2
    rows.done[:], rows.seed[:] = rng.random(batch) < 0.15, rng.integers(-(2**31), 2**31, batch)
    rows.temperature[:], rows.sum_logprob[:] = rng.choice([0, 0, 0.4, 1.5, 3], batch), -rng.random(batch)
    times = at.timestamp_begin + np.sort(rng.integers(0, 60, rows.output_ids.shape), axis=1)
    rows.output_ids[:] = np.where(rng.random(times.shape) < 0.5, times, rng.integers(0, at.eot, times.shape))
    rows.output_ids[rng.random(times.shape) < 0.1] = size - 1  # the last timestamp, or an added token
    suppress, at_first = (tuple(rng.integers(0, at.timestamp_begin, n).tolist()) for n in (40, 20))
    top_k, top_p = make.pick("top_k", None, None, 1, 20), make.pick("top_p", None, None, 0.31, 0.93)
    rules = Rules((at.eot,), suppress, at_first, make.maybe("timestamps", at), top_k, top_p)
    return Case(logits=logits, state=state, rules=rules, num_candidates=make.pick("num_candidates", 0, 0, 6))


BUILDERS: dict[str, Callable[[Maker], Case]] = {
    **dict.fromkeys(["gelu", "silu", "swiglu"], activation),
    "conv1d": lambda make: convolution(make, make.rows(), 3, make.pick("stride", 1, 2)),
    "spectrum": lambda make: Case(
        frames=make.normal(*make.sequences(), 400, std=make.pick("std", 0.3, 1e-4))
    ),
    **{f.__name__: f for f in (softmax, linear, layer_norm, rms_norm, rope, attention, sample)},
    **{f.__name__: f for f in (valid_conv1d, bilstm, embed, fused_linear, fp8_linear, norm_linear, logits)},
    **dict.fromkeys(["cross_attention", "attention_scores"], cross_attention),
    **{f.__name__: f for f in (attend_to_encoder, attend, next_token)},
    "round_to_fp8": lambda make: Case(x=make.rows(std=make.pick("std", 1, 0.01, 300))),
}
