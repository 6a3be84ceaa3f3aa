"""`embed`, for all three families. `Embedder` pools and stores; a family supplies its `Windows`."""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from numbers import Integral, Number
from typing import Any, ClassVar, Literal, TypeAlias, TypedDict, Unpack, overload

import numpy as np

from ..audio import AudioInput
from ..errors import InputError
from ..model import Model
from ..progress import counting
from ..reference import voxtral, whisper
from ..reference.arrays import Array
from . import pooling
from .audio import AudioWindows
from .intervals import IntervalsInput
from .pooling import Result, Sink, Spans
from .store import saving
from .stream import Stream, Window, Windows, batched

Indices: TypeAlias = int | np.integer[Any] | Sequence[int] | Array | Literal["all"]


class PoolingOptions(TypedDict, total=False):
    pool: Literal["mean"] | None
    bins: float | None
    intervals: IntervalsInput | None
    tier: str | None
    normalize: Literal["l2", "learned"] | None
    progress: bool | None


class EmbedOptions(PoolingOptions, total=False):
    window: float | None
    hop: float | None
    overlap: float
    sample_rate: int


class Embedder(Model):
    window_options: ClassVar[tuple[str, ...]]  # the keywords of `windows`

    def windows(self, layers: Indices, learned: bool, /, **options: Any) -> Windows:
        raise NotImplementedError

    def inputs(self, x: Any) -> tuple[Sequence[object], bool]:
        """What `Windows.open` takes, for each input, and whether they were given as a batch."""
        batch = isinstance(x, list | tuple) and bool(x) and not isinstance(x[0], Number)
        return x if batch else [x], batch

    @overload
    def embed(self, x: AudioInput, layers: Indices = -1, **options: Unpack[EmbedOptions]) -> Array: ...
    @overload
    def embed(
        self, x: Sequence[AudioInput], layers: Indices = -1, **options: Unpack[EmbedOptions]
    ) -> list[Array]: ...
    def embed(self, x: object, layers: Indices = -1, **options: Any) -> Array | list[Array]:
        """Hidden states of audio or tokens of any length: numpy [T, D]. A list of inputs gives a list.

        layers: a number, where 0 enters the first block and -1 is the last; a list or "all" gives [L, T, D].
        pool="mean": one vector, with no T axis.
        bins: seconds; one row for each bin.
        intervals: a table, TextGrid (see `tier`), transcript or rows of (start, end); one row for each.
        normalize: "l2" or "learned", applied to each frame before pooling.
        window, hop: trailing windows, in seconds for audio and in tokens for tokens.
        overlap (seconds) and sample_rate: for audio.
        """
        (inputs, batch), results = self.inputs(x), list[Array]()

        def allocate(windows: Windows, stream: Stream, spans: Spans) -> Array:
            states = np.empty((len(windows.layers), len(spans.start), windows.width), self.ops.wide)
            view = states[:, 0] if spans.kind == "mean" else states
            results.append(view[0] if isinstance(layers, Integral) else view)
            return states

        self.compute(inputs, layers, allocate, **options)
        return results if batch else results[0]

    def save_embeddings(
        self, x: AudioInput, path: str | os.PathLike[str], layers: Indices = -1,
        **options: Unpack[EmbedOptions],
    ) -> None:  # fmt: skip
        """`embed` of one input, written to .npz or .safetensors as it is made, with times and labels."""
        inputs, batch = self.inputs(x)
        if batch:
            name = x if isinstance(x, str | os.PathLike) else path
            raise InputError(f"{name}: an embeddings file holds one input, not a batch of {len(inputs)}")
        about = {"model": self.origin(), "family": self.family, "backend": self.backend, "dtype": self.dtype}
        save = partial(saving, path, self.ops.wide, {**about, "normalize": options.get("normalize")})
        with ExitStack() as stack:
            self.compute(inputs, layers, lambda *plan: stack.enter_context(save(*plan)), **options)

    def origin(self) -> str:
        """A hub model's name and revision, or else the folder."""
        match self.folder.parts[-3:] if self.folder else None:
            case (repo, "snapshots", revision) if repo.startswith("models--"):
                return f"{repo.removeprefix('models--').replace('--', '/')}@{revision}"
        return str(self.folder or "random weights")

    def compute(
        self, inputs: Sequence[object], layers: Indices,
        allocate: Callable[[Windows, Stream, Spans], Array | Sink], *, normalize: str | None = None,
        progress: bool | None = None, **options: Any,
    ) -> None:  # fmt: skip
        """`allocate` is called for each input in turn, and gives the [layers, rows, D] to fill."""
        refuse_unknown(options, [*PoolingOptions.__annotations__, *self.window_options], self.family)
        if normalize not in (None, "l2", "learned"):
            raise InputError(f"normalize must be 'l2', 'learned' or None, not {normalize!r}")
        cut = {name: options.pop(name) for name in self.window_options if name in options}
        windows, spans_of = self.windows(layers, normalize == "learned", **cut), pooling.choose(**options)
        ops, results, several = self.ops, list[Result](), len(inputs) > 1

        def groups() -> Generator[list[Window], None, None]:
            for index, x in enumerate(inputs):
                with windows.open(index, x) as stream:
                    spans = spans_of(stream)
                    results.append(Result(spans, allocate(windows, stream, spans)))
                    for group in stream.groups:
                        yield group
                        if group[-1].stop >= results[-1].frames:
                            break

        with closing(groups()) as opened:
            first = next(opened)  # which tells how long a single input is
            total, unit = (len(inputs), "inputs") if several else (results[0].frames, "frames")
            fill = pooling.copy_frames if results[0].spans.kind == "frames" else pooling.pool_frames
            with counting(total, unit, progress) as reach:
                for batch in batched(chain([first], opened), windows.fits):
                    with ops.active():
                        states = pooling.given_frames(ops, batch, windows.states(batch), normalize == "l2")
                        fill(ops.mutable, batch, states, results)
                    reach(batch[-1].input + 1 if several else min(batch[-1].stop, total))


class AudioEmbedder(Embedder):
    """For a model with Whisper's encoder. A projector after it counts as one more layer."""

    window_options = ("window", "hop", "overlap", "sample_rate")

    def audio_layers(self) -> tuple[whisper.Encoder, voxtral.Projector | None]:
        raise NotImplementedError

    def windows(self, layers: Indices, learned: bool, /, **options: Any) -> Windows:
        encoder, projector = self.audio_layers()
        count = len(encoder.blocks) + 1
        wanted = numbers("layers", layers, count + (projector is not None and not isinstance(layers, str)))
        if min(wanted) < count == max(wanted):
            raise InputError(f"layer {count}, the projector, has its own rate and width; ask for it alone")
        return AudioWindows(self.ops, encoder, projector, wanted, learned, **options)


def numbers(what: str, given: Indices, count: int) -> list[int]:
    """One index, several or "all", out of `count`. Negative ones count from the end."""
    if isinstance(given, str) and given == "all":
        return list(range(count))
    items: list[Any] = list(given) if isinstance(given, list | tuple | range | np.ndarray) else [given]
    for item in items or [given]:
        if isinstance(item, bool) or not isinstance(item, Integral) or not -count <= int(item) < count:
            raise InputError(f"{what}: {item!r} is unknown; choose from 0 to {count - 1}, -1 or 'all'")
    return [int(item) % count for item in items]


def refuse_unknown(options: dict[str, Any], known: Sequence[str], family: str) -> None:
    for name in options.keys() - set(known):
        raise InputError(f"unknown option {name!r} for {family}; choose from {', '.join(known)}")
