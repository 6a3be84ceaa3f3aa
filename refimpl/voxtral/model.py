"""Voxtral's public methods. A plain Llama checkpoint is the same decoder, without the audio tower."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

import numpy as np

from ..audio import AudioInput
from ..backend import Ops
from ..checkpoints.loader import Source, size
from ..checks import finite, number, whole
from ..embedding.embedder import AudioEmbedder
from ..engine import Network, Request
from ..errors import CheckpointError, InputError
from ..frameworks import move_weights
from ..model import resolve_seed
from ..reference import mel, voxtral, whisper
from ..reference.arrays import Array
from ..transcript import Event
from ..transcription.transcriber import Transcriber
from . import checkpoint
from .cache import PrefixCache
from .clips import Clip, encode_chunks, encode_prompts, read_clip
from .messages import read_tool, read_turns
from .prompts import chat_prompt
from .replies import Reply, Stream, reply_from
from .tekken import Tekken
from .transcription import VoxtralTranscription

TRAINED_CONTEXT = 32768  # config.json allows four times as much, which the model was not trained for

Message: TypeAlias = Mapping[str, Any]
Conversation: TypeAlias = str | Sequence[Message]


class ChatOptions(TypedDict, total=False):
    tools: Iterable[Any] | None
    batch_size: int | None
    sample_rate: int


class Voxtral(Transcriber, AudioEmbedder):
    family = "Voxtral"
    weights: voxtral.Voxtral | voxtral.Llama

    def __init__(self, ops: Ops, source: Source, config: dict[str, Any], folder: Path | None) -> None:
        super().__init__(ops, config, folder)
        self.weights = move_weights(ops, checkpoint.read(ops.mutable, source, config))
        decoder = self.weights if isinstance(self.weights, voxtral.Llama) else self.weights.decoder
        context = size(checkpoint.text_config(config), "max_position_embeddings")
        self.start_engine(Network(decoder, voxtral.states, context, audio_token=decoder.audio_token))
        self.context = min(context, TRAINED_CONTEXT)  # of `chat` and `transcribe`
        self.prefixes = PrefixCache(self.scheduler)

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:  # type: ignore[override]
        stop = {**checkpoint.text_config(self.config), **self.generation_config}.get("eos_token_id")
        return (2,) if stop is None else tuple(stop) if isinstance(stop, list) else (stop,)

    @classmethod
    def check_config(cls, config: dict[str, Any]) -> None:
        checkpoint.check_config(config)

    @property
    def multimodal(self) -> voxtral.Voxtral:
        """The weights, which must include the audio tower."""
        if isinstance(self.weights, voxtral.Llama):
            raise InputError(f"{self.folder}: a plain Llama takes no audio and no messages, only token ids")
        return self.weights

    def audio_layers(self) -> tuple[whisper.Encoder, voxtral.Projector]:
        return self.multimodal.encoder, self.multimodal.projector

    @cached_property
    def tokenizer(self) -> Tekken:
        audio_token = self.multimodal.decoder.audio_token
        if (folder := self.folder_with("tekken.json")) is None:
            raise CheckpointError("random weights have no tokenizer")
        tekken = Tekken(folder / "tekken.json")
        if tekken.size > self.net.vocabulary or tekken.control("[AUDIO]") != audio_token:
            raise CheckpointError(f"{tekken.path}: its size or its [AUDIO] id does not match config.json")
        if tekken.version != "v7":
            raise CheckpointError(f"{tekken.path}: prompts are written for version v7, not {tekken.version}")
        return tekken

    def clips(self, audio: Any, rate: int, known: dict[int, Clip]) -> list[Clip]:
        """`audio` is None, a clip or a list of clips. One that is given several times is read once."""
        several = isinstance(audio, list | tuple) and not (audio and isinstance(audio[0], Real))
        given = [] if audio is None else audio if several else [audio]
        for item in given:
            if id(item) not in known:
                known[id(item)] = read_clip(self.multimodal, item, rate)
        return [known[id(item)] for item in given]

    def encode_clips(self, prompts: Sequence[Sequence[Clip]]) -> list[Array | None]:
        return encode_prompts(self.ops, self.multimodal, prompts)

    def encode_audio(self, prompts: Sequence[Array], audio: Sequence[Any], rate: int) -> list[Array | None]:
        known: dict[int, Clip] = {}
        clips, token = [self.clips(item, rate, known) for item in audio], self.net.audio_token
        for prompt, own in zip(prompts, clips):
            found, rows = np.count_nonzero(prompt == token), sum(clip.rows for clip in own)
            if found != rows:
                given = f"the audio gives {rows} rows (375 per 30 s begun)" if own else "there is no audio"
                raise InputError(f"the prompt has {found} audio placeholders (id {token}), but {given}")
        return self.encode_clips(clips) if known else [None] * len(prompts)

    def encode(
        self,
        audio: AudioInput | Sequence[AudioInput] | None = None,
        *,
        features: Array | None = None,
        sample_rate: int = 16000,
    ) -> Array:
        """The rows that stand for audio in a prompt, [375 * chunks, D], which `audio=` and `chat` take too.

        `features` is a ready mel in place of the audio: [bins, 3000] or [chunks, bins, 3000].
        """
        ops, w = self.ops, self.multimodal
        if (audio is None) == (features is None):
            raise InputError("encode takes either audio or features")
        if features is None:
            [rows] = self.encode_clips([self.clips(audio, sample_rate, {})])
            if rows is None:
                raise InputError("audio: the list of clips is empty")
        else:
            features, shape = finite("features", features), (w.encoder.mel_bins, mel.WINDOW_FRAMES)
            if features.shape[-2:] != shape or not features.size:
                raise InputError(f"features must be [chunks, {shape[0]}, 3000], not {list(features.shape)}")
            chunks = (ops.asarray(np.ascontiguousarray(x.T, ops.wide)) for x in features.reshape(-1, *shape))
            with ops.active():
                rows = ops.xp.concat(list(encode_chunks(ops, w, chunks)))
        with ops.active():
            return ops.to_numpy(ops.widen(rows))

    def chat_prompt(
        self, messages: Any, tools: Iterable[Any] | None = None, sample_rate: int = 16000
    ) -> tuple[list[int], list[Clip]]:
        """The ids that `chat` feeds, and the clips for their placeholders."""
        tekken = self.tokenizer
        turns = read_turns(
            messages, lambda audio, rate: read_clip(self.multimodal, audio, rate or sample_rate, self.context)
        )
        tokens = chat_prompt(tekken, turns, [read_tool(tool) for tool in tools or ()])
        if len(tokens) >= self.context:
            raise InputError(
                f"the conversation takes {len(tokens)} tokens, which leaves no room for a reply "
                f"in the model's context of {self.context}"
            )
        return tokens, [part for turn in turns for part in turn.parts if isinstance(part, Clip)]

    @overload
    def chat(
        self, messages: Conversation, max_new_tokens: int | None = ..., temperature: float = ...,
        top_k: int | None = ..., top_p: float | None = ..., seed: int | None = ..., *,
        stream: Literal[False] = ..., **options: Unpack[ChatOptions],
    ) -> Reply: ...  # fmt: skip
    @overload
    def chat(
        self, messages: Conversation, max_new_tokens: int | None = ..., temperature: float = ...,
        top_k: int | None = ..., top_p: float | None = ..., seed: int | None = ..., *,
        stream: Literal[True], **options: Unpack[ChatOptions],
    ) -> Stream: ...  # fmt: skip
    @overload
    def chat(
        self, messages: Sequence[Sequence[Message]], max_new_tokens: int | None = ...,
        temperature: float = ..., top_k: int | None = ..., top_p: float | None = ..., seed: int | None = ...,
        **options: Unpack[ChatOptions],
    ) -> list[Reply]: ...  # fmt: skip
    def chat(
        self,
        messages: Any,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        stream: bool = False,
        tools: Iterable[Any] | None = None,
        batch_size: int | None = None,
        sample_rate: int = 16000,
    ) -> Reply | Stream | list[Reply]:
        """The assistant's next turn, as a `Reply`, or with `stream` as a `Stream` of its text.

        What the messages share with the previous call's is not read or encoded again. A list of
        conversations is a batch and gives a list; row i draws with the seed `seed + i`.
        """
        tekken, tools = self.tokenizer, list(tools or ())
        rules = self.rules(top_k, top_p, [tekken.control("</s>")])
        temperature, seed = number("temperature", temperature, 0), resolve_seed(seed)
        limit = self.context if max_new_tokens is None else whole("max_new_tokens", max_new_tokens, 1)
        batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        if batch and stream:
            raise InputError("a batch of conversations cannot be streamed")
        conversations = messages if batch else [messages]
        prompts, clips = zip(*(self.chat_prompt(one, tools, sample_rate) for one in conversations))
        requests = [
            Request(prompt, min(limit, self.context - len(prompt)), None, temperature, seed + i, rules)
            for i, prompt in enumerate(prompts)
        ]
        if not batch:
            pieces = Stream(tekken, self.prefixes.answer(requests[0], clips[0], self.encode_clips))
            return pieces if stream else pieces.reply
        rows = self.max_batch_size(len(requests), max(r.max_length + 1 for r in requests), 1, batch_size)
        # A group's audio is encoded only when the engine has room for its first request.
        audio = (x for i in range(0, len(clips), rows) for x in self.encode_clips(clips[i : i + rows]))
        jobs = self.run((replace(request, audio=x) for request, x in zip(requests, audio)), rows)
        return [reply_from(tekken, job) for job in jobs]

    def forget(self) -> None:
        """Free the cache of the last conversation."""
        self.prefixes.latest = None

    def events(self, audios: Iterable[Any], **options: Any) -> Generator[Event, None, None]:
        """The work behind `transcribe`. docs/voxtral.md describes the options."""
        return VoxtralTranscription(self, options).events(audios)
