"""Whisper's public methods."""

import warnings
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ..audio import AudioInput, Recording
from ..backend import Ops
from ..checkpoints.files import TOKENIZERS
from ..checkpoints.loader import Source
from ..checks import finite, token_ids
from ..embedding.embedder import AudioEmbedder
from ..engine import Network
from ..errors import InputError
from ..frameworks import move_weights
from ..model import MAX_BATCH_SIZE
from ..reference import mel, whisper
from ..reference.arrays import Array
from ..transcript import Event
from ..transcription.languages import CODES
from ..transcription.longform import LongForm, Transcription
from ..transcription.transcriber import Transcriber
from . import checkpoint
from .chunked import Chunked
from .decoding import Decoding
from .defaults import default_options
from .language import LanguagePoll
from .options import Options, whisper_options
from .passes import Passes
from .sequential import Sequential
from .tokenizer import ENGLISH_ONLY, PUBLISHED, Tokenizer, stop_tokens

CPU_BATCH_SIZE = 12  # five minutes of speech fill it, so longer audio takes little more memory
POLLED_CHUNKS = 4  # by `detect_language`


class Whisper(Transcriber, AudioEmbedder):
    family = "Whisper"
    has_word_timestamps = has_temperature_fallback = True
    half = "float16"
    weights: whisper.Whisper

    def __init__(self, ops: Ops, source: Source, config: dict[str, Any], folder: Path | None) -> None:
        super().__init__(ops, config, folder)
        self.weights = move_weights(ops, checkpoint.read(ops.mutable, source, config))
        decoder = self.weights.decoder
        context, frames = (side.positions.weight.shape[0] for side in (decoder, self.weights.encoder))
        self.start_engine(Network(decoder, whisper.states, context, whisper.cross_kv, frames))

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:  # type: ignore[override]
        return stop_tokens(
            self.folder_with(*TOKENIZERS), self.net.vocabulary, self.config.get("eos_token_id")
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder_with(*TOKENIZERS), self.net.vocabulary, self.cache_dir)

    @cached_property
    def default_options(self) -> dict[str, Any]:
        """The options of `transcribe` that a fine-tune's generation_config.json sets. The caller's win."""
        return default_options(self.generation_config, self.config, self.tokenizer)

    @property
    def languages(self) -> list[str]:
        english_only = self.tokenizer.controls.eot == PUBLISHED[ENGLISH_ONLY].eot
        return ["en"] if english_only else CODES[: len(self.tokenizer.controls.languages)]

    # The raw model.

    def audio_layers(self) -> tuple[whisper.Encoder, None]:
        return self.weights.encoder, None

    def encode(
        self, audio: AudioInput | None = None, *, features: Array | None = None, sample_rate: int = 16000
    ) -> Array:
        """The encoder's output for up to 30 s, [1500, D]. `logits` and `generate` take it as `audio`.

        `features` is a ready log-mel, [bins, 3000]. Leading axes of a batch are kept.
        """
        if (audio is None) == (features is None):
            raise InputError("encode takes either audio or features")
        ops, encoder = self.ops, self.weights.encoder
        if features is None:
            [encoded] = self.encode_audio([], [audio], sample_rate)
            with ops.active():
                return ops.to_numpy(ops.widen(encoded))
        shape = encoder.mel_bins, encoder.mel_frames
        mels = finite("features", features)
        if mels.shape[-2:] != shape or not mels.size:
            raise InputError(f"features must have the shape {list(shape)}, not {list(mels.shape)}")
        rows, results = mels.reshape(-1, *shape).swapaxes(1, 2), []
        with ops.active():
            for start in range(0, len(rows), ops.encoder_batch_size):
                batch = ops.asarray(
                    np.ascontiguousarray(rows[start : start + ops.encoder_batch_size], ops.wide)
                )
                results.append(ops.to_numpy(ops.widen(whisper.encode(ops, encoder, batch))))
        return np.concatenate(results).reshape(*mels.shape[:-2], *encoder.positions.weight.shape)

    def encode_audio(self, prompts: Sequence[Array], audio: Sequence[Any], rate: int) -> list[Array]:
        """Each clip is padded with silence to 30 s, as transformers' processor does."""
        ops, encoder = self.ops, self.weights.encoder
        shape = tuple(encoder.positions.weight.shape)
        encoded: dict[int, Array] = {}
        clips: dict[int, Any] = {}
        for key, item in {id(item): item for item in audio}.items():  # one for all prompts is encoded once
            if getattr(item, "shape", None) in (shape, (1, *shape)):
                with ops.active():
                    encoded[key] = ops.narrow(ops.asarray(finite("audio", item).reshape(shape)))
            else:
                clips[key] = item
        for start in range(0, len(clips), ops.encoder_batch_size):  # a GPU encodes one while the next is read
            group = {
                key: self.clip(clips[key], rate) for key in list(clips)[start:][: ops.encoder_batch_size]
            }
            with ops.active():
                samples = ops.mutable.xp.zeros((len(group), encoder.mel_frames * mel.HOP), ops.wide)
                for row, clip in zip(samples, group.values()):
                    row[: len(clip)] = ops.mutable.asarray(clip)
                features = ops.narrow(mel.log_mel(ops, ops.asarray(samples), encoder.mel_bins))
                states = ops.graphed(whisper.encode, encoder, features)
                encoded |= {key: states[row, ...] for row, key in enumerate(group)}
        return [encoded[id(item)] for item in audio]

    def clip(self, audio: Any, rate: int) -> Array:
        if audio is None:
            raise InputError("Whisper needs audio: a path, a file object, an array, or the result of encode")
        longest = self.weights.encoder.mel_frames * mel.HOP
        with Recording(audio, rate) as recording:
            if len(recording) > longest:  # transformers would drop the rest, silently
                raise InputError(
                    f"{recording.name}: {len(recording) / mel.RATE:.2f} s is more than the "
                    f"{longest / mel.RATE:g} s that the model hears at once; use transcribe or embed"
                )
            return recording.whole()

    # Transcription.

    @cached_property
    def passes(self) -> Passes:
        heads = checkpoint.alignment_heads(self.folder_with("generation_config.json"), self.weights.decoder)
        return Passes(self.ops, self.scheduler, self.weights, self.tokenizer.controls, heads)

    def events(self, audios: Iterable[Any], **given: Any) -> Generator[Event, None, None]:
        unset = {name for name in ("language", "task") if given.get(name) is None}
        options = whisper_options(**self.default_options | {k: given[k] for k in given if k not in unset})
        decoding = self.decoding(options)
        detector = self.detector if options.vad and not options.sequential else None

        def begin(recording: Recording) -> Transcription:
            if options.sequential:
                return Sequential(decoding)
            return Chunked(decoding, detector is not None, recording.live)

        most = options.batch_size or (MAX_BATCH_SIZE if self.ops.on_gpu else CPU_BATCH_SIZE)
        size = self.max_batch_size(most, self.net.context, options.num_rows, options.batch_size)
        call = LongForm(self.scheduler, begin, detector, size, options.sample_rate, options.clips)
        return call.events(audios)

    def detect_language(self, audio: AudioInput, *, sample_rate: int = 16000) -> dict[str, float]:
        """Each language's probability in the first minutes of speech, likeliest first; or nothing."""
        if len(self.languages) == 1:
            raise InputError("this model knows only English, so it cannot detect a language")
        poll = LanguagePoll(self.decoding(whisper_options(sample_rate=sample_rate)))
        call = LongForm(self.scheduler, lambda _: poll, self.detector, POLLED_CHUNKS, sample_rate)
        with closing(call.events([audio])) as events:
            for _, event in takewhile(lambda _: len(poll.votes) < POLLED_CHUNKS, events):
                if isinstance(event, Exception):
                    raise event
        odds = zip(CODES, (np.sum(poll.votes, axis=0) / np.sum(poll.votes)).tolist()) if poll.votes else ()
        return dict(sorted(odds, key=lambda item: -item[1]))

    def decoding(self, options: Options) -> Decoding:
        """Refuses what this checkpoint cannot do."""
        encoder, decoder, languages = self.weights.encoder, self.weights.decoder, self.languages
        token_ids([i for i in options.suppress_tokens if i >= 0], self.net.vocabulary, "suppress_tokens")
        if encoder.mel_frames != mel.WINDOW_FRAMES:
            raise InputError("transcribe needs a model that hears 30 s at once; this one has generate only")
        if len(languages) == 1 and (options.task == "translate" or options.language not in (None, "en")):
            wish = "translate" if options.task == "translate" else f"transcribe {options.language}"
            raise InputError(f"this model knows only English and cannot {wish}; use one without .en")
        if options.language not in (None, *languages):
            raise InputError(f"this model has no token for the language {options.language}; use large-v3")
        if options.task == "translate" and encoder.mel_bins == 128 and len(decoder.blocks) <= 4:
            warnings.warn(
                "turbo was not trained to translate, and mostly answers in the spoken language; "
                "use large-v3, medium or small",
                stacklevel=3,
            )
        if not options.fp16 and self.ops.dtype.itemsize < 4:
            warnings.warn("fp16=False comes too late; give dtype='float32' to refimpl.load", stacklevel=3)
        return Decoding(self.passes, self.tokenizer, options, multilingual=len(languages) > 1)
