"""`refimpl.trace` and `refimpl.compare`."""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..audio import AudioInput, read
from ..backend import Ops
from ..checkpoints.files import read_json
from ..checks import is_batch
from ..errors import InputError
from ..families import family_module, load
from ..model import Model, Tokens
from ..output import atomic
from ..reference.arrays import Array
from .dump import Dump, Renames
from .layouts import readings
from .record import Recorder
from .report import Report
from .stages import BasePlan, with_ancestors
from .steps import QUANTISED
from .verdict import judge

Name: TypeAlias = str | os.PathLike[str]

PRECISIONS = ("float64", "float32", "float16", "bfloat16", *QUANTISED)
ABBREVIATIONS = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def trace(
    model: Model | Name,
    audio: AudioInput | None = None,
    tokens: Tokens | Sequence[Tokens] | None = None,
    output: Name | None = None,
    *,
    only: str | Iterable[str] = "*",
    precision: DTypeLike = "float32",
    sample_rate: int = 16000,
    cache_dir: str | None = None,
) -> dict[str, Array]:
    """Run the reference once, and return its inputs and every intermediate tensor by upstream's module path.

    `output` is a safetensors file to write. `only` keeps the names that match any of its glob patterns.
    The arrays are views of that file, or of a temporary one, so a trace may be larger than memory.
    """
    kind, patterns = precision_named(precision), [only] if isinstance(only, str) else list(only)
    with nullcontext() if output is None else atomic(output) as partial:
        if partial and not partial.is_file():
            raise InputError(f"{output}: a trace must be written to an ordinary file")
        plan = plan_for(model, cache_dir)
        inputs = given_inputs(plan, audio, tokens, sample_rate)
        plan.check_memory(inputs, kept=False)
        with partial.open("r+b") if partial else tempfile.TemporaryFile() as file:
            return Recorder(plan, kind, patterns, file).record(inputs)


def compare(
    port: Name | Mapping[str, ArrayLike],
    model: Model | Name,
    *,
    precision: DTypeLike | None = None,
    rename: Renames | Name | None = None,
    exhaustive: bool = False,
    cache_dir: str | None = None,
) -> Report:
    """Find the first tensor of a port that rounding cannot explain, and the known mistake that does.

    `port` is a safetensors or .npz file, or a mapping, with `audio`, `tokens` and any of a trace's
    names. `precision` is what the port computes in, by default the type of its tensors. `rename` is a
    mapping or JSON file from the port's names to ours. `exhaustive` tries every mistake at every place.
    """
    stated, dump = None if precision is None else precision_named(precision), Dump(port)
    table = rename if isinstance(rename, Mapping) else {} if rename is None else read_json(Path(rename))
    if not all(
        theirs and isinstance(theirs, str) and isinstance(table[theirs], str | None) for theirs in table
    ):
        raise InputError("rename: each entry must take a name to one of ours, or to null to leave it out")
    dump.index(plan := plan_for(model, cache_dir), table)
    try:
        inputs = plan.checked(dumped_inputs(plan, dump))
    except InputError as error:
        raise InputError(f"{dump.origin}: {str(error).removeprefix(f'{dump.origin}: ')}") from error
    plan.check_memory(inputs, kept=True)
    with Ops().active():  # reports a lack of memory in one line
        return judge(dump, inputs, stated, exhaustive)


def precision_named(precision: object) -> str:
    name = getattr(precision, "__name__", str(precision)).rpartition(".")[2]
    if (name := ABBREVIATIONS.get(name, name)) not in PRECISIONS:
        raise InputError(f"unknown precision {name!r}; choose from {', '.join(PRECISIONS)}")
    return name


def plan_for(model: Model | Name, cache_dir: str | None = None) -> BasePlan:
    """A model is read again unless its weights are numpy's, and as exact as the checkpoint has them."""
    if not isinstance(model, Model):
        model = load(model, "cpu", cache_dir=cache_dir)
    elif model.ops.on_gpu or model.ops.xp is not np or model.ops.storage not in (None, "float32", "float64"):
        if model.folder is None:
            raise InputError("a model with random weights can be traced only on a CPU, in float32 or float64")
        model = load(model.folder, "cpu", cache_dir=model.cache_dir)
    return family_module(model.family, "trace").Plan(model)


def token_rows(model: Model, tokens: Any) -> Array:  # -> [B,T]
    rows = [model.prompt(row) for row in (tokens if is_batch(tokens) else [tokens])]
    if len({len(row) for row in rows}) != 1:
        raise InputError("tokens: a batch needs rows, all of one length")
    return np.stack(rows)


def given_inputs(plan: BasePlan, audio: AudioInput | None, tokens: object, rate: int) -> dict[str, Array]:
    family = plan.model.family
    if audio is not None and plan.encoder is None:
        raise InputError(f"this {family} model takes tokens, not audio; give them with --tokens")
    inputs = {} if audio is None else plan.checked({"audio": samples(read(audio, rate)[None])})
    if tokens is not None:
        inputs["tokens"] = token_rows(plan.model, tokens)
    stages = plan.stages(inputs)
    if audio is None and "audio" in with_ancestors(stages, [stages[-1].name]):
        raise InputError(f"this trace of {family} needs audio, and no audio was given")
    if tokens is None:
        if not (default := plan.default_tokens(inputs)):
            raise InputError(f"this trace of {family} needs tokens")
        inputs["tokens"] = token_rows(plan.model, default)
    return plan.checked(inputs)


def samples(audio: Array) -> Array:  # [N], [B,N] or [B,1,N] -> [B,N]
    """A port's samples stand as they are, except that 16-bit integers are scaled."""
    if not audio.size:
        raise InputError("audio: there are no samples")
    rows = np.atleast_2d(audio.squeeze())
    if rows.ndim > 2 or len(rows) > rows.shape[1]:
        raise InputError(f"audio: expected mono samples, [N] or [batch, N], not shape {list(audio.shape)}")
    if rows.dtype.kind in "iu" and rows.dtype != np.int16:
        raise InputError(f"audio: expected floats or int16, not {rows.dtype}")
    rows = rows.astype(np.float32) / (32768 if rows.dtype == np.int16 else 1)
    if not np.isfinite(rows).all():
        raise InputError("audio: some samples are NaN or infinite")
    return rows


def dumped_inputs(plan: BasePlan, dump: Dump) -> dict[str, Array]:
    """A dump with no audio may start from its own mel."""
    stored = {name: dump.read(found[0]) for name in ("audio", "mel", "tokens") if (found := dump.find(name))}
    inputs, encoder = {}, plan.encoder
    if encoder and "audio" in stored:
        inputs["audio"] = samples(stored["audio"])
    elif encoder and "mel" in stored:
        window = (encoder.mel_frames, encoder.mel_bins)
        shape = (max(stored["mel"].size // (window[0] * window[1]), 1), *window)
        options = readings("mel", stored["mel"].astype(np.float32), shape)
        if not options or not np.isfinite(options[0]).all():
            raise InputError(f"with no audio, mel must be finite, and [chunks, {window[1]}, {window[0]}]")
        inputs["mel"] = options[0]
    if (tokens := stored.get("tokens")) is not None:
        if tokens.dtype in (np.float32, np.float64) and np.isfinite(tokens).all() and (tokens % 1 == 0).all():
            tokens = tokens.astype(np.int64)  # many runtimes save every tensor as floats
        inputs["tokens"] = token_rows(plan.model, np.atleast_1d(tokens))
    return inputs
