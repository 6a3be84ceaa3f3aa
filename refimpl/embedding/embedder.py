"""`embed`, for all three families. `Embedder` pools and stores; a family supplies the stream of frames."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral, Number
from typing import Any, ClassVar

import numpy as np

from ..audio import Recording
from ..checks import is_batch, number
from ..errors import InputError
from ..model import Model
from ..progress import counting
from ..reference import voxtral, whisper
from . import pooling
from .audio import encoder_stream
from .intervals import as_intervals
from .pooling import Host, Sink, Spans
from .store import saving
from .stream import Stream, unit_length

OPTIONS = ("layers", "pool", "bins", "intervals", "normalize", "progress")


class Embedder(Model):
    stream_options: ClassVar[tuple[str, ...]]  # the keywords of `frame_stream`

    def frame_stream(self, x: Any, layers: Any, learned: bool) -> AbstractContextManager[Stream]:
        raise NotImplementedError

    def several(self, x: Any) -> bool:
        """Whether `x` is a batch of inputs."""
        return is_batch(x) or (isinstance(x, list | tuple) and bool(x) and not isinstance(x[0], Number))

    def embed(self, x: Any, layers: Any = -1, *, progress: bool | None = None, **options: Any) -> Any:
        """Hidden states of audio (Whisper, Voxtral) or tokens (AuriStream) of any length: numpy [T, D].

        layers: a number, where 0 enters the first block and -1 is the last; a list or "all" gives [L, T, D].
        pool="mean": one vector, with no T axis.
        bins: seconds; one row for each bin.
        intervals: a CSV or TSV file, or rows of (start, end) in seconds; one row for each.
        normalize: "l2" or "learned", applied to each frame before pooling.
        overlap (seconds) and sample_rate, for audio; window and hop (tokens), for AuriStream.

        A list of inputs gives a list.
        """
        if self.several(x):
            results = []
            with counting(len(x), "inputs", progress) as reach:
                for item in x:
                    results.append(self.embed(item, layers, progress=progress and None, **options))
                    reach(len(results))
            return results
        with self.planned(x, layers, **options) as (stream, spans):
            states = np.empty((len(stream.layers), len(spans.start), stream.width), self.ops.wide)
            self.compute(stream, spans, states, progress)
        states = states[:, 0] if spans.kind == "mean" else states
        return states[0] if isinstance(layers, Integral) else states

    def save_embeddings(
        self,
        x: Any,
        path: str | os.PathLike[str],
        layers: Any = -1,
        *,
        progress: bool | None = None,
        **options: Any,
    ) -> None:
        """`embed` of one input, written to .npz or .safetensors as it is made, with times and labels."""
        if self.several(x):
            raise InputError(f"{path}: an embeddings file holds one input, not a batch of {len(x)}")
        about: dict[str, Any] = {
            "model": self.origin(),
            "family": self.family,
            "backend": self.backend,
            "dtype": self.dtype,
        }
        about |= {"normalize": options.get("normalize")}
        with (
            self.planned(x, layers, **options) as (stream, spans),
            saving(path, stream, spans, self.ops.wide, about) as spool,
        ):
            self.compute(stream, spans, spool, progress)

    def origin(self) -> str:
        """A hub model's name and revision, or else the folder."""
        match self.folder.parts[-3:] if self.folder else None:
            case (repo, "snapshots", revision) if repo.startswith("models--"):
                return f"{repo.removeprefix('models--').replace('--', '/')}@{revision}"
        return str(self.folder or "random weights")

    @contextmanager
    def planned(
        self,
        x: Any,
        layers: Any,
        pool: str | None = None,
        bins: float | None = None,
        intervals: Any = None,
        normalize: str | None = None,
        **options: Any,
    ) -> Iterator[tuple[Stream, Spans]]:
        """Checks everything. No block of the model has run yet."""
        refuse_unknown(options, self.stream_options, OPTIONS, self.family)
        if pool not in (None, "mean"):
            raise InputError(f"pool must be 'mean' or None, not {pool!r}; see also bins and intervals")
        if normalize not in (None, "l2", "learned"):
            raise InputError(f"normalize must be 'l2', 'learned' or None, not {normalize!r}")
        if sum(option is not None for option in (pool, bins, intervals)) > 1:
            raise InputError("give only one of pool, bins and intervals")
        bins = None if bins is None else number("bins", bins, 0.005)
        intervals = None if intervals is None else as_intervals(intervals)
        with self.frame_stream(x, layers, normalize == "learned", **options) as stream:
            if intervals is not None:
                spans = pooling.in_intervals(stream, intervals)
            elif bins is not None:
                spans = pooling.in_bins(stream, bins)
            else:
                spans = pooling.whole_input(stream) if pool else pooling.per_frame(stream)
            yield unit_length(self.ops, stream) if normalize == "l2" else stream, spans

    def compute(self, stream: Stream, spans: Spans, states: Host | Sink, progress: bool | None) -> None:
        with counting(stream.frames, "frames", progress) as reach:
            for frames in pooling.compute(self.ops, stream, spans, states):
                reach(frames)


class AudioEmbedder(Embedder):
    """For a model with Whisper's encoder. Voxtral's projector counts as one more layer."""

    stream_options = ("overlap", "sample_rate")

    def audio_layers(self) -> tuple[whisper.Encoder, voxtral.Projector | None]:
        return self.weights.encoder, None

    def several(self, x: Any) -> bool:
        return isinstance(x, list | tuple) and super().several(x)  # an array of two axes has channels

    @contextmanager
    def frame_stream(
        self, x: Any, layers: Any, learned: bool, overlap: float = 0.0, sample_rate: int = 16000
    ) -> Iterator[Stream]:
        encoder, projector = self.audio_layers()
        count, overlap = len(encoder.blocks) + 1, number("overlap", overlap, 0)
        every = isinstance(layers, str) and layers == "all"
        layers = numbers("layers", layers, count + (projector is not None and not every))
        if min(layers) < count == max(layers):
            raise InputError(f"layer {count}, the projector, has its own rate and width; ask for it alone")
        with Recording(x, sample_rate) as recording:
            if not len(recording):
                raise InputError(f"{recording.name}: there are no samples to embed")
            yield encoder_stream(self.ops, encoder, projector, recording, layers, learned, overlap)


def numbers(what: str, given: Any, count: int) -> list[int]:
    """One index, several or "all", out of `count`. Negative ones count from the end."""
    if isinstance(given, str) and given == "all":
        return list(range(count))
    items: list[Any] = list(given) if isinstance(given, list | tuple | range | np.ndarray) else [given]
    for item in items or [given]:
        if isinstance(item, bool) or not isinstance(item, Integral) or not -count <= int(item) < count:
            raise InputError(f"{what}: {item!r} is unknown; choose from 0 to {count - 1}, -1 or 'all'")
    return [int(item) % count for item in items]


def refuse_unknown(options: dict[str, Any], known: Sequence[str], others: Sequence[str], family: str) -> None:
    for name in options.keys() - set(known):
        raise InputError(f"unknown option {name!r} for {family}; choose from {', '.join([*others, *known])}")
