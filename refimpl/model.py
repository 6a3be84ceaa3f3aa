"""What the three models have in common: `logits` and `generate`, on the raw network."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias, TypedDict, Unpack, overload

import numpy as np

from .audio import AudioInput
from .backend import Ops
from .checkpoints.files import generation_config
from .checks import is_batch, number, token_ids, whole
from .engine import Job, Network, Request, Scheduler, Task, Work
from .engine.network import layer_views
from .errors import InputError
from .reference.arrays import Array
from .reference.layers import final
from .reference.sampling import Rules

MAX_BATCH_SIZE = 128  # a larger batch is hardly faster on any card
Tokens: TypeAlias = Sequence[int] | Array | Path | str
Audios: TypeAlias = AudioInput | Sequence[AudioInput | Sequence[AudioInput] | None] | None


@dataclass(frozen=True)
class Generation:
    tokens: list[int]  # the new ids, without the stop token
    finish_reason: Literal["stop", "length"]
    logits: Array | None = None  # [steps, V] before any rule, with the stop token's step


class Windowing(TypedDict, total=False):
    """`sample_rate` is for the families that take audio, and the rest for those that take long sequences."""

    sample_rate: int
    window: int | None
    hop: int | None
    progress: bool | None


class GenerateOptions(Windowing, total=False):
    stop_tokens: Iterable[int] | None
    suppress_tokens: Iterable[int]
    return_logits: bool
    batch_size: int | None


class Model:
    """A family's class reads `weights` from `(ops, source, config, folder)`, then calls `start_engine`."""

    family: ClassVar[str]
    half: ClassVar[str] = "bfloat16"  # the 16-bit type that suits the family
    weights: object
    stop_tokens: tuple[int, ...] = ()
    cache_dir: str | None = None  # for whatever is downloaded later
    base_folder: Path | None = None  # where the weights are, if `folder` holds only a LoRA adapter

    def __init__(self, ops: Ops, config: dict[str, Any], folder: Path | None) -> None:
        self.ops, self.config, self.folder = ops, config, folder

    def folder_with(self, *names: str) -> Path | None:
        """The folder to read one of these files from. An adapter's own files win over its base's."""
        own = self.folder and any((self.folder / name).exists() for name in names)
        return self.folder if own else self.base_folder or self.folder

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return generation_config(self.folder_with("generation_config.json"))

    @classmethod
    def check_config(cls, config: dict[str, Any]) -> None:
        """Refuse a variant that is not supported, before its weights are downloaded."""

    def start_engine(self, net: Network) -> None:
        self.net, self.scheduler = net, Scheduler(self.ops, net)

    @property
    def backend(self) -> str:
        return self.ops.name

    @property
    def dtype(self) -> str:
        return self.ops.storage or self.ops.dtype.name

    def __repr__(self) -> str:
        return f"<{self.family} from {self.folder or 'random weights'} on {self.backend}, {self.dtype}>"

    def encode_audio(
        self, prompts: Sequence[Array], audio: Sequence[Any], rate: int
    ) -> Sequence[Array | None]:
        """For each prompt, its `audio=` as `Request.audio` takes it."""
        raise NotImplementedError

    def prompt(self, tokens: object, room: int = 0) -> Array:
        ids = token_ids(tokens, self.net.vocabulary)
        if not len(ids):
            raise InputError("tokens: the sequence is empty")
        if len(ids) + room > self.net.context:
            problem = "do not fit in" if len(ids) > self.net.context else "leave no room in"
            raise InputError(f"{len(ids)} tokens {problem} the model's context of {self.net.context}")
        return ids

    @overload
    def logits(self, tokens: Tokens, audio: Audios = None, *, sample_rate: int = 16000) -> Array: ...
    @overload
    def logits(
        self, tokens: Sequence[Tokens], audio: Audios = None, *, sample_rate: int = 16000
    ) -> list[Array]: ...
    def logits(self, tokens: Any, audio: Audios = None, *, sample_rate: int = 16000) -> Array | list[Array]:
        """The logits at every position, [T, V]. A list of sequences gives a list."""
        if is_batch(tokens):
            clips = per_prompt(audio, len(tokens))
            return [self.logits(row, clip, sample_rate=sample_rate) for row, clip in zip(tokens, clips)]
        ops, net, ids = self.ops, self.net, self.prompt(tokens)
        (encoded,) = self.encode_audio([ids], [audio], sample_rate)
        result = np.empty((len(ids), net.vocabulary), ops.wide)
        with ops.active():
            caches, cross = layer_views(ops, net.new_cache(ops, 1, len(ids))), None
            if net.cross_kv and encoded is not None:
                cross = list(net.cross_kv(ops, net.weights, encoded[None, ...]))
            for offset, chunk, pos, rows in net.chunks(ops, ids[None], 0, [encoded]):
                x = final(net.states(ops, net.weights, chunk, pos, caches, cross or rows))
                logits = ops.logits(x[0, ...], net.weights.norm, net.weights.head)
                ops.copy_to(result[offset : offset + logits.shape[0]], logits)
        return result

    @overload
    def generate(
        self, tokens: Tokens, audio: Audios = ..., max_new_tokens: int | None = ...,
        temperature: float = ..., top_k: int | None = ..., top_p: float | None = ..., seed: int | None = ...,
        **options: Unpack[GenerateOptions],
    ) -> Generation: ...  # fmt: skip
    @overload
    def generate(
        self, tokens: Sequence[Tokens], audio: Audios = ..., max_new_tokens: int | None = ...,
        temperature: float = ..., top_k: int | None = ..., top_p: float | None = ..., seed: int | None = ...,
        **options: Unpack[GenerateOptions],
    ) -> list[Generation]: ...  # fmt: skip
    def generate(
        self,
        tokens: Any,
        audio: Audios = None,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        stop_tokens: Iterable[int] | None = None,
        suppress_tokens: Iterable[int] = (),
        return_logits: bool = False,
        **options: Any,
    ) -> Generation | list[Generation]:
        """Continue a prompt, to a stop token or the end of the context by default.

        A list of prompts is a batch and gives a list; `audio` is then one for all, or a list with one
        for each. Row i draws as it would alone with the seed `seed + i`.
        """
        rules = self.rules(top_k, top_p, stop_tokens, suppress_tokens)
        temperature, seed = number("temperature", temperature, 0), resolve_seed(seed)
        limit = None if max_new_tokens is None else whole("max_new_tokens", max_new_tokens, 0)
        settings = Request([], 0, None, temperature, seed, rules, keep_logits=return_logits)
        results, batch = self.continue_prompts(tokens, audio, limit, settings, **options)
        return results if batch else results[0]

    def continue_prompts(
        self,
        tokens: Any,
        audio: Audios,
        limit: int | None,
        settings: Request,
        batch_size: int | None = None,
        sample_rate: int = 16000,
    ) -> tuple[list[Generation], bool]:
        """The work of `generate`: a result for each prompt, and whether they were given as a batch."""
        batch, context = is_batch(tokens), self.net.context
        prompts = [self.prompt(row, room=1) for row in (tokens if batch else [tokens])]
        clips = per_prompt(audio, len(prompts)) if batch else [audio]
        most = context if limit is None else limit
        size = self.max_batch_size(len(prompts), min(max(map(len, prompts)) + most, context), 1, batch_size)

        def requests() -> Iterator[Request]:
            for start in range(0, len(prompts), size):
                group = slice(start, start + size)
                for i, encoded in enumerate(
                    self.encode_audio(prompts[group], clips[group], sample_rate), start
                ):
                    count = min(most, context - len(prompts[i]))
                    yield replace(
                        settings,
                        prompt=prompts[i].tolist(),
                        max_new_tokens=count,
                        audio=encoded,
                        seed=settings.seed + i,
                    )

        jobs = self.run(requests(), size) if most else [Job(request) for request in requests()]
        return [
            self.generation(job.best.tokens, job.best.stopped, job.logits, settings) for job in jobs
        ], batch

    def generation(
        self, tokens: list[int], stopped: bool, logits: list[Array], settings: Request
    ) -> Generation:
        kept = (
            np.array(logits, self.ops.wide).reshape(-1, self.net.vocabulary) if settings.keep_logits else None
        )
        return Generation(tokens, "stop" if stopped else "length", kept)

    def rules(
        self, top_k: int | None, top_p: float | None, stop: Iterable[int] | None, suppress: Iterable[int] = ()
    ) -> Rules:
        vocabulary = self.net.vocabulary
        stop = self.stop_tokens if stop is None else token_ids(stop, vocabulary, "stop_tokens").tolist()
        suppress = sorted(set(token_ids(suppress, vocabulary, "suppress_tokens").tolist()))
        if len(suppress) == vocabulary:
            raise InputError("suppress_tokens leaves no token to choose")
        top_k = None if top_k is None else min(whole("top_k", top_k, 1), vocabulary)
        top_p = None if top_p is None or number("top_p", top_p, 0, 1) == 1 else float(top_p)
        return Rules(tuple(stop), tuple(suppress), top_k=top_k, top_p=top_p)

    def max_batch_size(self, wanted: int, length: int, rows: int = 1, batch_size: int | None = None) -> int:
        """How many of `wanted` requests, each with `rows` rows of up to `length` tokens, to run at once."""
        if batch_size is not None:
            return min(wanted, whole("batch_size", batch_size, 1))
        each = self.net.cache_bytes(self.ops, length, rows)
        most = min(max(self.ops.full_batch_rows // min(rows, 2), Ops.full_batch_rows), MAX_BATCH_SIZE)
        return max(min(wanted, most, self.scheduler.spare_memory() // each), 1)

    def run(
        self, requests: Iterable[Request], batch_size: int, tick: Callable[[list[Job]], object] | None = None
    ) -> list[Job]:
        """Decode every request, and give the jobs in the same order. `tick` sees them as they grow."""
        tasks: list[Task[Job]] = []
        unfinished, requests = list[Task[Job]](), iter(requests)
        with self.scheduler.client(batch_size, streaming=tick is not None) as client:
            while True:
                while client.wants_work and (request := next(requests, None)):
                    tasks.append(client.submit(decode(request)))
                    unfinished.append(tasks[-1])
                if not unfinished:
                    return [task.result() for task in tasks]
                client.step()
                unfinished = [task for task in unfinished if not (task.done and task.result())]
                if tick:
                    tick([task.job for task in tasks if task.job])


def decode(request: Request) -> Work[Job]:
    return (yield request)


def per_prompt(audio: Any, count: int) -> list[Any]:
    axes = getattr(audio, "ndim", 0)
    if axes == 2 and 1 < len(audio) == count <= 64:  # they would be mixed as the channels of one recording
        raise InputError(f"audio: give a list of {count} recordings, or one mono recording for all prompts")
    if not isinstance(audio, list | tuple) and not (axes == 3 and len(audio) > 1):  # a batch from `encode`
        return [audio] * count
    if len(audio) != count:
        raise InputError(f"{count} prompts were given with {len(audio)} entries in audio")
    return list(audio)


def resolve_seed(seed: int | None) -> int:
    return secrets.randbits(63) if seed is None else whole("seed", seed, 0)
