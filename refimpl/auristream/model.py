"""AuriStream's public methods. Each takes token ids or a .npy file of them, and a list is a batch."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias, Unpack, overload

import numpy as np

from ..backend import Ops
from ..checkpoints.loader import Source
from ..checks import token_ids, whole
from ..embedding.embedder import Embedder, Indices, numbers, refuse_unknown
from ..embedding.pooling import read_back
from ..embedding.stream import batched, chosen
from ..engine import Job, Network, Request
from ..errors import InputError
from ..frameworks import move_weights
from ..model import Audios, Generation, Tokens, Windowing
from ..progress import counting
from ..reference import auristream
from ..reference.arrays import Array
from ..reference.layers import positions
from ..reference.ops import log_softmax
from . import checkpoint
from .tokens import NOT_AUDIO, TokenWindows, read_tokens

IGNORED = -100  # the label that counts for nothing
Batch: TypeAlias = Sequence[Tokens]


class LogitsOptions(Windowing, total=False):
    heads: Indices


@dataclass(frozen=True, eq=False)
class Scores:
    """In nats, one for each token. Nothing predicts the first token, so both start with NaN."""

    surprisal: Array  # [T] -log p(token t | the tokens before it)
    entropy: Array  # [T] of that same prediction


class AuriStream(Embedder):
    family = "AuriStream"
    window_options = ("window", "hop")
    weights: auristream.AuriStream

    def __init__(self, ops: Ops, source: Source, config: dict[str, Any], folder: Path | None) -> None:
        super().__init__(ops, config, folder)
        self.weights = move_weights(ops, checkpoint.read(ops.mutable, source, config))
        self.start_engine(Network(self.weights, auristream.states, checkpoint.context(config)))
        self.heads = (self.weights.head, *self.weights.future_heads)

    @classmethod
    def check_config(cls, config: dict[str, Any]) -> None:
        checkpoint.check_config(config)

    def encode_audio(self, prompts: Sequence[Array], audio: Sequence[Any], rate: int) -> list[None]:
        if any(clip is not None for clip in audio):
            raise InputError(f"audio: {NOT_AUDIO}")
        return [None] * len(prompts)

    def inputs(self, x: Any, prompts: bool = False) -> tuple[list[tuple[str, Array]], bool]:
        """Each sequence with a name for messages, and whether they were given as a batch."""
        name, x = (os.fsdecode(x), read_tokens(x)) if isinstance(x, str | os.PathLike) else ("tokens", x)
        shape = list(getattr(x, "shape", ()))
        if len(shape) == 2 and shape[0] > 1 == shape[1] and not prompts:
            problem = f"the shape {shape} means {shape[0]} sequences of one token each"
            raise InputError(f"{name}: {problem}; for one sequence, flatten it with ravel()")
        if (len(shape) == 2 and shape[0]) or super().inputs(x)[1]:
            return [self.sequence(row, f"{name}[{i}]") for i, row in enumerate(x)], True
        return [self.sequence(x, name)], False

    def sequence(self, tokens: Any, name: str) -> tuple[str, Array]:
        if isinstance(tokens, str | os.PathLike):
            name, tokens = os.fsdecode(tokens), read_tokens(tokens)
        floats = "float" in str(getattr(tokens, "dtype", "")) and np.size(tokens) != 0
        if floats or isinstance(tokens, bytes) or hasattr(tokens, "read"):
            raise InputError(f"{name}: expected an array of integers. {NOT_AUDIO}")
        if not len(ids := token_ids(tokens, self.net.vocabulary, name)):
            raise InputError(f"{name}: the sequence is empty")
        return name, ids

    def sequences(self, tokens: object, prompts: bool = False) -> tuple[list[Array], bool]:
        named, batch = self.inputs(tokens, prompts)
        return [ids for _, ids in named], batch

    def windows(self, layers: Indices, learned: bool, /, **options: Any) -> TokenWindows:
        refuse_unknown(options, self.window_options, self.family)
        wanted, context = numbers("layers", layers, len(self.weights.blocks) + 1), self.net.context
        window = context if options.get("window") is None else whole("window", options["window"], 1)
        hop = max(window // 2, 1) if options.get("hop") is None else whole("hop", options["hop"], 1)
        if not hop <= window <= context:
            raise InputError(f"hop <= window <= {context} must hold, but they are {hop} and {window}")
        return TokenWindows(self.ops, self.weights, wanted, learned, window, hop)

    def last_states(
        self, rows: Sequence[Array], progress: bool | None = None, **options: Any
    ) -> Iterator[tuple[int, slice, Array]]:
        """A row's number, some positions, and the [n, D] on the backend that the heads read there."""
        windows, done = self.windows(-1, False, **options), 0
        groups = (group for i, ids in enumerate(rows) for group in windows.cut(i, ids))
        with counting(sum(map(len, rows)), "tokens", progress) as reach:
            for batch in batched(groups, windows.fits):
                with self.ops.active():
                    ((_, x),) = windows.states(batch)
                for i, (row, start, stop, *_) in enumerate(batch):
                    yield row, slice(start, stop), x[i, : stop - start, :]
                    reach(done := done + stop - start)

    def head_logits(self, x: Array, head: int) -> Array:  # [n,D] -> [n,V] of `ops.mutable`
        return self.ops.to_mutable(self.ops.logits(x, self.weights.norm, self.heads[head]))

    def predicted(self, x: Array, head: int, targets: Array) -> tuple[Array, Array]:  # -> [n,V], [n]
        """A head's log-probabilities, and those of the targets."""
        ops = self.ops.mutable
        logprobs = log_softmax(ops.xp, self.head_logits(x, head))
        return logprobs, logprobs[ops.xp.arange(len(targets)), ops.asarray(targets)]

    @overload
    def logits(self, tokens: Tokens, audio: Audios = None, **options: Unpack[LogitsOptions]) -> Array: ...
    @overload
    def logits(
        self, tokens: Batch, audio: Audios = None, **options: Unpack[LogitsOptions]
    ) -> list[Array]: ...
    def logits(self, tokens: object, audio: Audios = None, **options: Any) -> Array | list[Array]:
        """The logits at every position, [T, V]. At position t, head j predicts token t + 1 + j.

        A list of `heads`, or "all", gives [heads, T, V]. `window` and `hop` cut a long sequence.
        """
        ops, heads, (rows, batch) = self.ops, options.pop("heads", 0), self.sequences(tokens)
        wanted = numbers("heads", heads, len(self.heads))
        self.encode_audio(rows, [audio], 0)
        results = [np.empty((len(wanted), len(ids), self.net.vocabulary), ops.wide) for ids in rows]
        for row, span, x in self.last_states(rows, **options):
            with ops.active():
                for result, head in zip(results[row], wanted):
                    read_back(ops, self.head_logits(x, head), result[span])
        results = [result[0] for result in results] if isinstance(heads, Integral) else results
        return results if batch else results[0]

    @overload
    def score(self, tokens: Tokens, **options: Unpack[Windowing]) -> Scores: ...
    @overload
    def score(self, tokens: Batch, **options: Unpack[Windowing]) -> list[Scores]: ...
    def score(self, tokens: object, **options: Any) -> Scores | list[Scores]:
        """Each token's surprisal, and the entropy of the distribution that predicted it."""
        ops, xp, (rows, batch) = self.ops, self.ops.mutable.xp, self.sequences(tokens)
        results = [np.full((2, len(ids)), np.nan, ops.wide) for ids in rows]
        for row, span, x in self.last_states([ids[:-1] for ids in rows], **options):
            with ops.active():
                logprobs, right = self.predicted(x, 0, rows[row][1:][span])
                entropy = -(xp.exp(logprobs) * logprobs).sum(axis=-1)
                results[row][:, 1:][:, span] = read_back(ops, xp.stack([-right, entropy]))
        scores = [Scores(*result) for result in results]
        return scores if batch else scores[0]

    def loss(
        self, tokens: Tokens | Batch, labels: Tokens | Batch | None = None, **options: Unpack[Windowing]
    ) -> float:
        """The training loss: each head's mean cross-entropy over the batch, summed over the heads.

        As upstream, `labels[t]` is the token after position t, and -100 is ignored; by default they are
        the tokens, shifted. A head with nothing to predict adds 0, where upstream gives NaN.
        """
        ops, (rows, batch) = self.ops, self.sequences(tokens)
        targets = [ids[1:] for ids in rows] if labels is None else self.labels(labels, rows, batch)
        sums, counts = np.zeros((2, len(self.heads)))
        for row, span, x in self.last_states(rows, **options):
            for head in range(len(self.heads)):
                ahead = targets[row][head:][span]
                if (kept := np.flatnonzero(ahead != IGNORED)).size:
                    with ops.active():
                        labelled = ops.xp.take(x, ops.asarray(kept), axis=0)
                        _, right = self.predicted(labelled, head, ahead[kept])
                        sums[head] -= read_back(ops, right).sum(dtype=np.float64)
                    counts[head] += kept.size
        return float((sums / np.maximum(counts, 1)).sum())

    def labels(self, labels: Any, rows: Sequence[Array], batch: bool) -> list[Array]:
        targets = [np.asarray(row) for row in (labels if batch and np.iterable(labels) else [labels])]
        if [row.shape for row in targets] != [ids.shape for ids in rows]:
            raise InputError("labels must have the shape of the tokens: one label, or -100, for each")
        for row in targets:
            token_ids(np.where(row == IGNORED, np.zeros_like(row), row), self.net.vocabulary, "labels")
        return [row.astype(np.int32) for row in targets]

    @overload
    def attention_maps(self, tokens: Tokens, layers: Indices = -1) -> Array: ...
    @overload
    def attention_maps(self, tokens: Batch, layers: Indices = -1) -> list[Array]: ...
    def attention_maps(self, tokens: object, layers: Indices = -1) -> Array | list[Array]:
        """A block's causal attention weights, [H, T, T]. A list of blocks, or "all", gives [L, H, T, T]."""
        ops, w, (rows, batch) = self.ops, self.weights, self.sequences(tokens)
        blocks, results = numbers("layers", layers, len(w.blocks)), []
        for ids in [self.prompt(row) for row in rows]:
            maps = np.empty((len(blocks), w.blocks[0].attention.heads, len(ids), len(ids)), ops.wide)
            with ops.active():
                pos = positions(ops, 1, len(ids))
                for place, x in chosen(auristream.states(ops, w, ops.asarray(ids[None]), pos), blocks):
                    weights = auristream.attention_map(ops, w.blocks[blocks[place]], x, pos)
                    read_back(ops, ops.to_mutable(weights)[0], maps[place])
            results.append(maps[0] if isinstance(layers, Integral) else maps)
        return results if batch else results[0]

    def continue_prompts(
        self,
        tokens: Any,
        audio: Audios,
        limit: int | None,
        settings: Request,
        batch_size: int | None = None,
        sample_rate: int = 16000,
        progress: bool | None = None,
        **windows: Any,
    ) -> tuple[list[Generation], bool]:
        """`generate` has no limit on lengths here; by default it goes on until the window is full.

        A full window is prefilled again from its tail, so each token is drawn from what `logits` gives.
        """
        (rows, batch), trailing = self.sequences(tokens, prompts=True), self.windows(-1, False, **windows)
        self.encode_audio(rows, [audio], 0)
        ends = [trailing.start(n) + trailing.window if limit is None else n + limit for n in map(len, rows)]
        size = self.max_batch_size(len(rows), min(max(ends), trailing.window), batch_size=batch_size)
        texts: list[list[int]] = [ids.tolist() for ids in rows]
        logits: list[list[Array]] = [[] for _ in rows]
        stopped = [False] * len(rows)

        def request(i: int) -> Request:
            start = trailing.start(len(texts[i]) - 1)
            most = min(ends[i], start + trailing.window + 1) - len(texts[i])  # the last is never fed
            # Draws are numbered from each request's start, so each window needs a seed of its own.
            seed = settings.seed + i + (start << 64)
            return replace(settings, prompt=texts[i][start:], max_new_tokens=most, seed=seed)

        def tick(jobs: Sequence[Job]) -> None:
            reach(sum(map(len, texts)) - given + sum(len(job.best.tokens) for job in jobs))

        given = sum(map(len, rows))
        with counting(sum(ends) - given, "tokens", progress) as reach:
            while live := [i for i, end in enumerate(ends) if len(texts[i]) < end and not stopped[i]]:
                for i, job in zip(live, self.run(map(request, live), size, tick)):
                    texts[i] += job.best.tokens
                    logits[i] += job.logits
                    stopped[i] = job.best.stopped
        new = [text[len(ids) :] for ids, text in zip(rows, texts)]
        return [self.generation(*result, settings) for result in zip(new, stopped, logits)], batch
