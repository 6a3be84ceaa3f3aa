"""What the three models have in common: `logits` and `generate`, on the raw network."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from .backend import Ops
from .checks import is_batch, number, token_ids, whole
from .engine import Decoder, Job, Network, Request
from .engine.network import layer_views
from .errors import InputError
from .reference.sampling import Rules
from .reference.weights import Array

MOST_PLACES = 32  # a larger batch is hardly faster


@dataclass(frozen=True)
class Generation:
    tokens: list[int]  # the new ids, without the stop token
    finish_reason: Literal["stop", "length"]
    logits: np.ndarray[Any, Any] | None = None  # [steps, V] before any rule, with the stop token's step


class Model:
    """A family's class sets `weights` and `net` from `(ops, source, config, folder)`."""

    family: ClassVar[str]
    half: ClassVar[str] = "bfloat16"  # the 16-bit type that suits the family
    weights: Any
    net: Network
    stop_tokens: tuple[int, ...] = ()
    cache_dir: str | None = None  # for whatever is downloaded later

    def __init__(self, ops: Ops, config: dict[str, Any], folder: Path | None) -> None:
        self.ops, self.config, self.folder = ops, config, folder
        self.idle: dict[object, Decoder] = {}

    @classmethod
    def check_config(cls, config: dict[str, Any]) -> None:
        """Refuse a variant that is not supported, before its weights are downloaded."""

    @property
    def backend(self) -> str:
        return self.ops.name

    @property
    def dtype(self) -> str:
        return self.ops.storage or self.ops.dtype.name

    def __repr__(self) -> str:
        return f"<{self.family} from {self.folder or 'random weights'} on {self.backend}, {self.dtype}>"

    def encode_audio(
        self, prompts: Sequence[np.ndarray[Any, Any]], audio: Sequence[Any], rate: int
    ) -> list[Array]:
        """For each prompt, its `audio=` as `Request.audio` takes it."""
        raise NotImplementedError

    def prompt(self, tokens: Any, room: int = 0) -> np.ndarray[Any, Any]:
        ids = token_ids(tokens, self.net.vocabulary)
        if not len(ids):
            raise InputError("tokens: the sequence is empty")
        if len(ids) + room > self.net.context:
            problem = "do not fit in" if len(ids) > self.net.context else "leave no room in"
            raise InputError(f"{len(ids)} tokens {problem} the model's context of {self.net.context}")
        return ids

    def logits(self, tokens: Any, audio: Any = None, *, sample_rate: int = 16000) -> Any:
        """The logits at every position, [T, V]. A list of sequences gives a list."""
        if is_batch(tokens):
            clips = per_prompt(audio, len(tokens))
            return [self.logits(row, clip, sample_rate=sample_rate) for row, clip in zip(tokens, clips)]
        ops, net, ids = self.ops, self.net, self.prompt(tokens)
        heard = self.encode_audio([ids], [audio], sample_rate)
        result = np.empty((len(ids), net.vocabulary), ops.wide)
        with ops.active():
            caches = layer_views(net.new_cache(ops, 1, len(ids)))
            memory = list(net.cross_kv(ops, net.weights, heard[0][None])) if net.cross_kv else None
            for offset, chunk, pos, rows in net.chunks(ops, ids[None], 0, heard):
                x = net.feed(ops, chunk, pos, caches, memory or rows)
                logits = ops.logits(x[0], net.weights.norm, net.weights.head)
                ops.copy_to(result[offset : offset + len(logits)], logits)
        return result

    def generate(
        self,
        tokens: Any,
        audio: Any = None,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        stop_tokens: Iterable[int] | None = None,
        suppress_tokens: Iterable[int] = (),
        return_logits: bool = False,
        batch_size: int | None = None,
        sample_rate: int = 16000,
    ) -> Any:
        """Continue a prompt, to a stop token or the end of the context by default. Returns a `Generation`.

        A list of prompts is a batch and gives a list; `audio` is then one for all, or a list with one
        for each. Row i draws as it would alone with the seed `seed + i`.
        """
        batch = is_batch(tokens)
        prompts = [self.prompt(row, room=1) for row in (tokens if batch else [tokens])]
        clips = per_prompt(audio, len(prompts)) if batch else [audio]
        rules = self.rules(top_k, top_p, stop_tokens, suppress_tokens)
        temperature, seed = number("temperature", temperature, 0), resolve_seed(seed)
        limit = self.net.context if max_new_tokens is None else whole("max_new_tokens", max_new_tokens, 0)
        longest = min(max(map(len, prompts)) + limit, self.net.context)
        places = self.places(len(prompts), longest, batch_size=batch_size)

        def requests() -> Iterator[Request]:
            for start in range(0, len(prompts), places):
                group = prompts[start : start + places]
                for i, heard in enumerate(
                    self.encode_audio(group, clips[start : start + places], sample_rate), start
                ):
                    most = min(limit, self.net.context - len(prompts[i]))
                    yield Request(prompts[i].tolist(), most, heard, temperature, seed + i)

        if limit:
            results = [generation(job) for job in self.run(requests(), rules, places, return_logits)]
        else:
            nothing = np.empty((0, self.net.vocabulary), self.ops.wide) if return_logits else None
            results = [Generation([], "length", nothing) for _ in requests()]
        return results if batch else results[0]

    def rules(
        self, top_k: int | None, top_p: float | None, stop: Iterable[int] | None, banned: Iterable[int] = ()
    ) -> Rules:
        vocabulary = self.net.vocabulary
        stop = self.stop_tokens if stop is None else token_ids(stop, vocabulary, "stop_tokens").tolist()
        banned = sorted(set(token_ids(banned, vocabulary, "suppress_tokens").tolist()))
        if len(banned) == vocabulary:
            raise InputError("suppress_tokens leaves no token to choose")
        top_k = None if top_k is None else min(whole("top_k", top_k, 1), vocabulary)
        top_p = None if top_p is None or number("top_p", top_p, 0, 1) == 1 else float(top_p)
        return Rules(tuple(stop), tuple(banned), top_k=top_k, top_p=top_p)

    def places(self, wanted: int, length: int, width: int = 1, batch_size: int | None = None) -> int:
        """How many of `wanted` requests, of up to `length` tokens, to decode at once."""
        if batch_size is not None:
            return min(wanted, whole("batch_size", batch_size, 1))
        each = self.net.cache_bytes(self.ops, length * width + (1500 if self.net.cross_kv else 0))
        held = sum(decoder.nbytes for decoder in list(self.idle.values())) if self.ops.on_gpu else 0
        return max(min(wanted, MOST_PLACES, (self.ops.spare_memory() + held) // each), 1)

    @contextmanager
    def decoder(
        self, rules: Rules, places: int, width: int = 1, keep_logits: bool = False
    ) -> Iterator[Decoder]:
        """A decoder for the caller alone. On a GPU the last one is kept, with its recorded steps."""
        key = (rules, places, width, keep_logits)
        decoder = self.idle.pop(key, None)
        self.idle = {}
        decoder = decoder or Decoder(self.ops, self.net, *key)
        yield decoder
        if self.ops.on_gpu and not decoder.jobs:
            self.idle = {key: decoder}

    def run(
        self,
        requests: Iterator[Request],
        rules: Rules,
        places: int,
        keep_logits: bool = False,
        tick: Callable[[Sequence[Job]], object] = lambda jobs: None,
    ) -> list[Job]:
        """Decode every request, refilling the places that fall free. The jobs are in the requests' order."""
        jobs: list[Job] = []
        with self.decoder(rules, places, 1, keep_logits) as decoder:
            while True:
                jobs += decoder.add([request for _, request in zip(range(decoder.room), requests)])
                if not decoder.jobs:
                    return jobs
                decoder.advance()
                tick(jobs)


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


def generation(job: Job) -> Generation:
    best = job.best
    return Generation(
        best.tokens, "stop" if best.stopped else "length", np.stack(job.logits) if job.logits else None
    )
