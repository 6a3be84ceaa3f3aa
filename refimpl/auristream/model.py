"""AuriStream's public methods. Each takes token ids or a .npy file of them, and a list is a batch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from ..backend import Ops
from ..checkpoints.loader import Source
from ..checks import token_ids, whole
from ..embedding.embedder import Embedder, numbers, refuse_unknown
from ..embedding.pooling import Host, read_back
from ..embedding.stream import Stream, chosen
from ..engine import Job, Network, Request
from ..errors import InputError
from ..frameworks import move_weights
from ..model import Audios, Generation
from ..progress import counting
from ..reference import auristream
from ..reference.arrays import Array
from ..reference.layers import positions
from ..reference.ops import log_softmax
from . import checkpoint
from .tokens import NOT_AUDIO, RATE, Row, Sequences, Trailing, read_tokens

IGNORED = -100  # the label that counts for nothing


@dataclass(frozen=True, eq=False)
class Scores:
    """In nats, one for each token. Nothing predicts the first token, so both start with NaN."""

    surprisal: Host  # [T] -log p(token t | the tokens before it)
    entropy: Host  # [T] of that same prediction


class AuriStream(Embedder):
    family = "AuriStream"
    stream_options = ("window", "hop")
    weights: auristream.AuriStream

    def __init__(self, ops: Ops, source: Source, config: dict[str, Any], folder: Path | None) -> None:
        super().__init__(ops, config, folder)
        self.weights = move_weights(ops, checkpoint.read(ops.mutable, source, config))
        self.start_engine(Network(self.weights, auristream.states, checkpoint.context(config)))
        self.heads = (self.weights.head, *self.weights.future_heads)

    @classmethod
    def check_config(cls, config: dict[str, Any]) -> None:
        checkpoint.check_config(config)

    def encode_audio(self, prompts: Sequence[Host], audio: Sequence[Any], rate: int) -> list[None]:
        if any(clip is not None for clip in audio):
            raise InputError(f"audio: {NOT_AUDIO}")
        return [None] * len(prompts)

    def sequence(self, tokens: Any, name: str = "tokens") -> tuple[str, Host]:
        """A name for messages, and one sequence of any length."""
        if isinstance(tokens, str | os.PathLike):
            name, tokens = os.fsdecode(tokens), read_tokens(tokens)
        floats = "float" in str(getattr(tokens, "dtype", "")) and np.size(tokens) != 0
        if floats or isinstance(tokens, bytes) or hasattr(tokens, "read"):
            raise InputError(f"{name}: expected an array of integers. {NOT_AUDIO}")
        if not len(ids := token_ids(tokens, self.net.vocabulary, name)):
            raise InputError(f"{name}: the sequence is empty")
        return name, ids

    def sequences(self, tokens: Any) -> tuple[list[Host], bool]:
        """The rows, and whether they were given as a batch."""
        name = "tokens"
        if isinstance(tokens, str | os.PathLike):
            name, tokens = os.fsdecode(tokens), read_tokens(tokens)
        if not self.several(tokens) or not len(tokens):
            return [self.sequence(tokens, name)[1]], False
        return [self.sequence(row, f"{name}[{i}]")[1] for i, row in enumerate(tokens)], True

    def embed(self, x: Any, layers: Any = -1, *, progress: bool | None = None, **options: Any) -> Any:
        if not isinstance(x, Row):
            rows, batch = self.sequences(x)  # a file may hold a batch, and a bad row is found before any work
            together = Sequences(self.ops, self.weights, rows)
            x = [Row(together, i) for i in range(len(rows))] if batch else x
        return super().embed(x, layers, progress=progress, **options)

    def trailing(self, window: int | None = None, hop: int | None = None, **unknown: Any) -> Trailing:
        refuse_unknown(unknown, self.stream_options, (), self.family)
        window = self.net.context if window is None else whole("window", window, 1)
        hop = max(window // 2, 1) if hop is None else whole("hop", hop, 1)
        if not hop <= window <= self.net.context:
            raise InputError(
                f"hop <= window <= {self.net.context} must hold, but they are {hop} and {window}"
            )
        return Trailing(window, hop)

    @contextmanager
    def frame_stream(self, x: Any, layers: Any, learned: bool, **windows: Any) -> Iterator[Stream]:
        w, trailing = self.weights, self.trailing(**windows)
        name, ids = ("tokens", x.sequences.rows[x.number]) if isinstance(x, Row) else self.sequence(x)
        row = x if isinstance(x, Row) else Row(Sequences(self.ops, w, [ids]), 0)
        layers = numbers("layers", layers, len(w.blocks) + 1)
        norms = [*(block.attention.norm for block in w.blocks), w.norm] if learned else None
        passes = row.sequences.passes(row.number, trailing, layers, norms)
        yield Stream(
            name, len(ids), RATE, len(ids) / RATE, layers, len(w.norm.gain), trailing._asdict(), passes
        )

    def last_states(
        self, rows: Sequence[Host], progress: bool | None, windows: dict[str, Any]
    ) -> Iterator[tuple[int, slice, Array]]:
        """A row's number, some positions, and the [n, D] on the backend that the heads read there."""
        trailing = self.trailing(**windows)
        together, done = Sequences(self.ops, self.weights, rows), 0
        with counting(sum(map(len, rows)), "tokens", progress) as reach:
            for row in range(len(rows)):
                for part in together.passes(row, trailing, [len(self.weights.blocks)]):
                    with self.ops.active():
                        ((_, x),) = part.states
                    yield row, slice(part.start, part.stop), x
                    reach(done := done + len(x))

    def logits(
        self, tokens: Any, audio: Any = None, *, heads: Any = 0, progress: bool | None = None, **windows: Any
    ) -> Any:
        """The logits at every position, [T, V]. At position t, head j predicts token t + 1 + j.

        A list of `heads`, or "all", gives [heads, T, V]. `window` and `hop` cut a long sequence.
        """
        ops = self.ops
        rows, batch = self.sequences(tokens)
        wanted = numbers("heads", heads, len(self.heads))
        self.encode_audio(rows, [audio], 0)
        results = [np.empty((len(wanted), len(ids), self.net.vocabulary), ops.wide) for ids in rows]
        for row, span, x in self.last_states(rows, progress, windows):
            with ops.active():
                for result, head in zip(results[row], wanted):
                    read_back(ops, ops.logits(x, self.weights.norm, self.heads[head]), result[span])
        results = [result[0] for result in results] if isinstance(heads, Integral) else results
        return results if batch else results[0]

    def predicted(self, x: Array, head: int, targets: Host) -> tuple[Array, Array]:  # -> [n,V], [n]
        """A head's log-probabilities, and those of the targets."""
        ops = self.ops
        logprobs = log_softmax(ops.xp, ops.logits(x, self.weights.norm, self.heads[head]))
        return logprobs, logprobs[ops.xp.arange(len(x)), ops.asarray(targets)]

    def score(self, tokens: Any, *, progress: bool | None = None, **windows: Any) -> Any:
        """Each token's surprisal, and the entropy of the prediction that it met, as `Scores`."""
        ops, (rows, batch) = self.ops, self.sequences(tokens)
        results = [np.full((2, len(ids)), np.nan, ops.wide) for ids in rows]
        for row, span, x in self.last_states([ids[:-1] for ids in rows], progress, windows):
            with ops.active():
                logprobs, right = self.predicted(x, 0, rows[row][1:][span])
                entropy = -(ops.xp.exp(logprobs) * logprobs).sum(axis=-1)
                results[row][:, 1:][:, span] = read_back(ops, ops.xp.stack([-right, entropy]))
        scores = [Scores(*result) for result in results]
        return scores if batch else scores[0]

    def loss(self, tokens: Any, labels: Any = None, *, progress: bool | None = None, **windows: Any) -> float:
        """The training loss: each head's mean cross-entropy over the batch, summed over the heads.

        As upstream, `labels[t]` is the token after position t, and -100 is ignored; by default they are
        the tokens, shifted. A head with nothing to predict adds 0, where upstream gives NaN.
        """
        ops, (rows, batch) = self.ops, self.sequences(tokens)
        targets = [ids[1:] for ids in rows] if labels is None else self.labels(labels, rows, batch)
        sums, counts = np.zeros((2, len(self.heads)))
        for row, span, x in self.last_states(rows, progress, windows):
            for head in range(len(self.heads)):
                ahead = targets[row][head:][span]
                if (kept := np.flatnonzero(ahead != IGNORED)).size:
                    with ops.active():
                        right = self.predicted(x[ops.asarray(kept)], head, ahead[kept])[1]
                        sums[head] -= read_back(ops, right).sum(dtype=np.float64)
                    counts[head] += kept.size
        return float((sums / np.maximum(counts, 1)).sum())

    def labels(self, labels: Any, rows: Sequence[Host], batch: bool) -> list[Host]:
        targets = [np.asarray(row) for row in (labels if batch and np.iterable(labels) else [labels])]
        if [row.shape for row in targets] != [ids.shape for ids in rows]:
            raise InputError("labels must have the shape of the tokens: one label, or -100, for each")
        for row in targets:
            token_ids(np.where(row == IGNORED, np.zeros_like(row), row), self.net.vocabulary, "labels")
        return [row.astype(np.int32) for row in targets]

    def attention_maps(self, tokens: Any, layers: Any = -1) -> Any:
        """A block's causal attention weights, [H, T, T]. A list of blocks, or "all", gives [L, H, T, T]."""
        ops, w, (rows, batch) = self.ops, self.weights, self.sequences(tokens)
        blocks, results = numbers("layers", layers, len(w.blocks)), []
        for ids in [self.prompt(row) for row in rows]:
            maps = np.empty((len(blocks), w.blocks[0].attention.heads, len(ids), len(ids)), ops.wide)
            with ops.active():
                pos = positions(ops, 1, len(ids))
                for place, x in chosen(auristream.states(ops, w, ops.asarray(ids[None]), pos), blocks):
                    weights = auristream.attention_map(ops, w.blocks[blocks[place]], x, pos)[0]
                    read_back(ops, weights, maps[place])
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
        (rows, batch), trailing = self.sequences(tokens), self.trailing(**windows)
        self.encode_audio(rows, [audio], 0)
        ends = [
            trailing.start(len(ids)) + trailing.window if limit is None else len(ids) + limit for ids in rows
        ]
        size = self.max_batch_size(len(rows), min(max(ends), trailing.window), batch_size=batch_size)
        texts: list[list[int]] = [ids.tolist() for ids in rows]
        logits: list[list[Host]] = [[] for _ in rows]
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
