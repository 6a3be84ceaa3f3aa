"""`refimpl.trace` and `refimpl.compare`."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, TypeAlias

import numpy as np

from ..audio import read
from ..backend import Ops
from ..checks import is_batch
from ..errors import InputError
from ..families import load
from ..model import Model
from ..output import atomic
from ..reference import voxtral, whisper
from ..reference.arrays import Array
from .dump import Dump, readings
from .record import record
from .report import Report
from .stages import agreed, check_memory, count_windows, encoder_of, stages_of
from .verdict import judge

Path: TypeAlias = str | os.PathLike[str]

PRECISIONS = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
SPOKEN = 16  # tokens that Whisper adds when none are given


def trace(
    model: Model | Path,
    audio: Any = None,
    tokens: Any = None,
    output: Path | None = None,
    *,
    only: str | Iterable[str] = "*",
    precision: object = "float32",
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
        stages, inputs = prepared(reference(model, cache_dir), audio, tokens, sample_rate)
        with partial.open("r+b") if partial else tempfile.TemporaryFile() as file:
            return record(stages, inputs, kind, patterns, file)


def compare(
    port: Path | Mapping[str, Any],
    model: Model | Path,
    *,
    precision: object = None,
    exhaustive: bool = False,
    cache_dir: str | None = None,
) -> Report:
    """Find the first tensor of a port that rounding cannot explain, and the known mistake that does.

    `port` is a safetensors or .npz file, or a mapping, with `audio`, `tokens` and any of a trace's
    names. `precision` is what the port computes in, by default the type of its tensors. `exhaustive` tries
    every mistake at every place, however long that takes.
    """
    stated, dump = None if precision is None else precision_named(precision), Dump(port)
    model = reference(model, cache_dir)
    try:
        inputs = agreed(model.weights, dumped_inputs(model, dump))
    except InputError as error:
        raise InputError(f"{dump.origin}: {str(error).removeprefix(f'{dump.origin}: ')}") from error
    check_memory(model.weights, inputs, kept=True)
    with Ops().active():  # reports a lack of memory in one line
        return judge(model.weights, dump, inputs, stated, exhaustive)


def precision_named(precision: object) -> str:
    name = getattr(precision, "__name__", str(precision)).removeprefix("torch.")
    found = next((full for full, short in PRECISIONS.items() if name in (full, short)), None)
    if found is None:
        raise InputError(f"unknown precision {name!r}; choose from {', '.join(PRECISIONS)}")
    return found


def reference(model: Model | Path, cache_dir: str | None) -> Model:
    """A model whose weights are on the host, as the checkpoint has them."""
    if not isinstance(model, Model):
        return load(model, "cpu", cache_dir=cache_dir)
    if not model.ops.on_gpu and model.ops.storage in (None, "float32", "float64"):
        return model
    if model.folder is None:
        raise InputError("a model with random weights can be traced only on a CPU, in float32 or float64")
    return load(model.folder, "cpu")


def token_rows(model: Model, tokens: Any) -> Array:  # -> [B,T]
    rows = [model.prompt(row) for row in (tokens if is_batch(tokens) else [tokens])]
    if len({len(row) for row in rows}) != 1:
        raise InputError("tokens: a batch needs rows, all of one length")
    return np.stack(rows)


def prepared(model: Model, audio: Any, tokens: Any, rate: int) -> tuple[list[Any], dict[str, Array]]:
    weights, inputs = model.weights, {}
    if audio is not None:
        if encoder_of(weights) is None:
            raise InputError(f"this {model.family} model takes tokens, not audio; give them with --tokens")
        inputs = agreed(weights, {"audio": samples(read(audio, rate)[None])})
    elif isinstance(weights, whisper.Whisper):
        raise InputError("a trace of Whisper needs audio")
    inputs["tokens"] = token_rows(model, usual_tokens(model, inputs) if tokens is None else tokens)
    stages = stages_of(weights, agreed(weights, inputs))
    if (
        audio is None
        and isinstance(weights, voxtral.Voxtral)
        and weights.decoder.audio_token in inputs["tokens"]
    ):
        raise InputError("the tokens hold audio placeholders, but no audio was given")
    check_memory(weights, inputs, kept=False)
    return stages, inputs


def usual_tokens(model: Model, inputs: Mapping[str, Array]) -> Iterable[int]:
    """Whisper's start token and its own first few; Voxtral's request for a transcript."""
    weights = model.weights
    if isinstance(weights, whisper.Whisper) and "decoder_start_token_id" in model.config:
        start = [model.config["decoder_start_token_id"]]
        return start + model.generate(start, inputs["audio"][0], SPOKEN).tokens
    if isinstance(weights, voxtral.Voxtral) and inputs and weights.decoder.audio_token == 24:
        rows = count_windows(weights, inputs) * weights.chunk_rows
        return [1, 3, 25, *[24] * rows, 4, 34]
    raise InputError(f"this trace of {model.family} needs tokens")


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


def dumped_inputs(model: Model, dump: Dump) -> dict[str, Array]:
    """A dump with no audio may start from its own mel."""
    stored = {name: dump.read(found[0]) for name in ("audio", "mel", "tokens") if (found := dump.find(name))}
    inputs, encoder = {}, encoder_of(model.weights)
    if encoder and "audio" in stored:
        inputs["audio"] = samples(stored["audio"])
    elif encoder and "mel" in stored:
        window = (encoder.mel_frames, encoder.mel_bins)
        shape = (max(stored["mel"].size // (window[0] * window[1]), 1), *window)
        options = readings("mel", stored["mel"].astype(np.float32), shape)
        if not options or not np.isfinite(options[0]).all():
            raise InputError(
                f"with no audio, mel must be finite and of shape [chunks, {window[1]}, {window[0]}]"
            )
        inputs["mel"] = options[0]
    if (tokens := stored.get("tokens")) is not None:
        if tokens.dtype in (np.float32, np.float64) and np.isfinite(tokens).all() and (tokens % 1 == 0).all():
            tokens = tokens.astype(np.int64)  # many runtimes save every tensor as floats
        inputs["tokens"] = token_rows(model, np.atleast_1d(tokens))
    return inputs
