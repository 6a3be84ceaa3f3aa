"""A model as a list of stages, each a call into models/, so that any one can be run again alone."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..reference import auristream, mel, voxtral, whisper
from ..reference.arrays import Array
from ..reference.layers import block, positions
from ..reference.weights import Linear, Norm
from .steps import Tracer, parent

Rows = Callable[[Linear], int | None]  # how many positions of a head's logits are wanted; None for the usual


class Stage(NamedTuple):
    names: tuple[str, ...]  # of its output. `run` reports the first; the others are modules that end with it.
    needs: tuple[str, ...]  # `audio`, `tokens`, or earlier stages' first names
    run: Callable[..., Array]  # (tracer, *needs) -> output

    @property
    def name(self) -> str:
        return self.names[0]

    def __call__(self, ops: Tracer, values: Mapping[str, Array]) -> Array:
        inputs = (
            values[name] if name in ("audio", "tokens") else ops.widen(values[name]) for name in self.needs
        )
        with ops.active(), np.errstate(all="ignore"):  # a port's values, and mistakes, may overflow
            x = self.run(ops, *inputs)
            for name in self.names[1:]:
                x = ops.see(name, x)
        return x


def encoder_of(weights: Any) -> whisper.Encoder | None:
    return getattr(weights, "encoder", None)


def padded(samples: Array, frames: int) -> Array:  # [B,N] -> [B, a whole number of windows]
    return np.pad(samples, ((0, 0), (0, -samples.shape[1] % (frames * mel.HOP))))


def front_end(ops: Tracer, samples: Array, bins: int, frames: int) -> Array:
    return mel.log_mel(ops, padded(samples, frames), bins)


def everywhere(ops: Tracer, x: Array) -> Array:  # [B,T,...] -> [B,T]
    return positions(ops, *x.shape[:2])


def entry(first: Any, needs: tuple[str, ...], states: Callable[..., Iterator[Array]]) -> Stage:
    """What a model yields before its `first` block."""
    name = f"{first.name}.input"
    return Stage((name,), needs, lambda ops, *inputs: ops.see(name, next(states(ops, *inputs))))


def closing(norm: Norm, last: str) -> Stage:
    owner = parent(norm.name)
    names = (norm.name,) if owner in ("", "model") else (norm.name, owner)
    return Stage(names, (last,), lambda ops, x: ops.norm(x, norm))


def encoder_stages(w: whisper.Encoder) -> list[Stage]:
    shape = (w.mel_frames, w.mel_bins)
    stages = [
        Stage(("mel",), ("audio",), lambda ops, x: ops.call("mel", front_end, x, w.mel_bins, w.mel_frames)),
        entry(w.blocks[0], ("mel",), lambda ops, x: whisper.encoder_states(ops, w, x.reshape(-1, *shape))),
    ]
    for layer in w.blocks:
        stages.append(Stage((layer.name,), (stages[-1].name,), lambda ops, x, w=layer: block(ops, w, x)))
    return [*stages, closing(w.norm, stages[-1].name)]


def decoder_stages(
    w: Any, states: Callable[..., Iterator[Array]], audio: str | None, rows: Rows
) -> list[Stage]:
    crosses, heard = isinstance(w, whisper.TextDecoder), (audio,) if audio else ()

    def begin(ops: Tracer, tokens: Array, audio: Array | None = None) -> Iterator[Array]:
        audio = None if audio is None else audio.reshape(-1, audio.shape[-1])
        return states(ops, w, tokens, everywhere(ops, tokens), None, audio)

    def advance(layer: Any, ops: Tracer, x: Array, encoded: Array | None = None) -> Array:
        if encoded is None:
            return block(ops, layer, x, everywhere(ops, x))
        memory = next(whisper.cross_kv(ops, w._replace(blocks=(layer,)), encoded))
        return whisper.decoder_block(ops, layer, x, everywhere(ops, x), None, memory)

    def predict(head: Linear, kept: slice, ops: Tracer, x: Array) -> Array:
        return ops.linear(x[:, kept], head) if x[:, kept].size else x[:, kept]

    stages = [entry(w.blocks[0], ("tokens", *heard * (not crosses)), begin)]
    for layer in w.blocks:
        stages.append(Stage((layer.name,), (stages[-1].name, *heard * crosses), partial(advance, layer)))
    stages.append(closing(w.norm, stages[-1].name))
    # Ports often keep the last logits only. Upstream's future heads leave out the rows that have no target.
    heads = [(w.head, slice(-(rows(w.head) or 0), None))]
    heads += [(h, slice(rows(h) or -1 - j)) for j, h in enumerate(getattr(w, "future_heads", ()))]
    return stages + [Stage((h.name,), (w.norm.name,), partial(predict, h, kept)) for h, kept in heads]


def stages_of(w: Any, inputs: Mapping[str, Array], rows: Rows = lambda _: None) -> list[Stage]:
    if isinstance(w, auristream.AuriStream):
        return decoder_stages(w, auristream.states, None, rows)
    if isinstance(w, voxtral.Llama):
        return decoder_stages(w, voxtral.states, None, rows)
    stages = encoder_stages(w.encoder)
    if isinstance(w, whisper.Whisper):
        return stages + decoder_stages(w.decoder, whisper.states, stages[-1].name, rows)
    second = w.projector.second.name
    stages.append(
        Stage(
            (second, parent(second)), (stages[-1].name,), lambda ops, x: voxtral.project(ops, w.projector, x)
        )
    )
    listens = "tokens" in inputs and (inputs["tokens"] == w.decoder.audio_token).any()
    return stages + decoder_stages(w.decoder, voxtral.states, second if listens else None, rows)


def count_windows(w: Any, inputs: Mapping[str, Array]) -> int:
    if (encoder := encoder_of(w)) is None:
        return 0
    if "audio" in inputs:
        return len(inputs["audio"]) * -(-inputs["audio"].shape[1] // (encoder.mel_frames * mel.HOP))
    return len(inputs.get("mel", ()))


def agreed(w: Any, inputs: dict[str, Array]) -> dict[str, Array]:
    """The inputs as the model hears them. Refuses audio and tokens that do not go together."""
    if isinstance(w, whisper.Whisper) and "audio" in inputs:
        length = w.encoder.mel_frames * mel.HOP
        if inputs["audio"].shape[1] > length:
            warnings.warn(f"one pass of Whisper hears the first {length / mel.RATE:g} s only", stacklevel=2)
            inputs = inputs | {"audio": inputs["audio"][:, :length]}
    windows, tokens = count_windows(w, inputs), inputs.get("tokens")
    if windows and tokens is not None:
        if isinstance(w, whisper.Whisper) and windows not in (1, len(tokens)):
            raise InputError(
                f"the audio is a batch of {windows}, but the tokens are a batch of {len(tokens)}"
            )
        if isinstance(w, voxtral.Voxtral):
            found, wanted = (tokens == w.decoder.audio_token).sum(), windows * w.chunk_rows
            if found != wanted:
                raise InputError(f"the audio needs {wanted} placeholders in the tokens, which hold {found}")
    return inputs


def check_memory(w: Any, inputs: Mapping[str, Array], kept: bool) -> None:
    """Refuse a run that cannot fit. One stage's tensors exist at once, and every stage's output if `kept`."""
    stacks = [(getattr(w, "decoder", w), np.size(inputs.get("tokens", ())), True)]
    if encoder := encoder_of(w):
        stacks.append((encoder, count_windows(w, inputs) * len(encoder.positions.weight), False))
    working = held = 0
    for stack, rows, predicts in stacks:
        hidden, width = stack.blocks[0].mlp.up.weight.shape
        outer = len(stack.head.weight) if predicts else 1200  # the logits, or the mel's frames
        widest = max(hidden + 3 * width, outer)
        working, held = max(working, 5 * rows * widest), held + kept * rows * width * len(stack.blocks)
    needed = 8 * working + 12 * held
    if hasattr(os, "sysconf") and needed > (
        total := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    ):
        raise InputError(
            f"this run needs about {needed / 1e9:.0f} GB of memory, and there are {total / 1e9:.0f} GB; "
            "use a shorter clip or fewer tokens"
        )
