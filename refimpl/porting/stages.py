"""A model as a list of stages, each a call into reference/, so that any one can be run again alone."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..errors import InputError
from ..model import Model
from ..reference.arrays import Array
from ..reference.layers import Block, block, positions
from ..reference.mel import HOP
from ..reference.weights import Linear, Norm
from ..reference.whisper import Encoder
from .layouts import views
from .steps import Tracer, parent

Inputs = Mapping[str, Array]  # `tokens` [B,T], and `audio` [B,N] or `mel` [windows,3000,M]
NumLogits = Callable[[Linear], int | None]  # at how many positions a head's logits are wanted; None for all


class Stage(NamedTuple):
    part: str  # of the model, as a report lists it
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


def with_ancestors(stages: Sequence[Stage], names: Iterable[str], given: Iterable[str] = ()) -> set[str]:
    """These names, and those of the stages and inputs that lead to them, back to any that is `given`."""
    found = set(names)
    for stage in reversed(stages):
        if stage.name in found and stage.name not in given:
            found.update(stage.needs)
    return found


def entry(part: str, first: str, needs: tuple[str, ...], states: Callable[..., Iterator[Array]]) -> Stage:
    """The state that a model yields before the block named `first`."""
    name = f"{first}.input"
    return Stage(part, (name,), needs, lambda ops, *inputs: ops.see(name, next(states(ops, *inputs))))


def closing(norm: Norm, last: Stage) -> Stage:
    owner = parent(norm.name)
    names = (norm.name,) if owner in ("", "model") else (norm.name, owner)
    return Stage(last.part, names, (last.name,), lambda ops, x: ops.norm(x, norm))


def causal_block(layer: Block, ops: Tracer, x: Array) -> Array:
    return block(ops, layer, x, positions(ops, *x.shape[:2]))


def head_stage(part: str, head: Linear, norm: Norm, kept: slice) -> Stage:
    def predict(ops: Tracer, x: Array) -> Array:
        return ops.linear(x[:, kept], head) if x[:, kept].size else x[:, kept]

    return Stage(part, (head.name,), (norm.name,), predict)


def decoder_stages(
    w: Any,
    states: Callable[..., Iterator[Array]],
    num_logits: NumLogits,
    embedded: tuple[str, ...] = (),
    attended: tuple[str, ...] = (),
    advance: Callable[..., Array] = causal_block,
) -> list[Stage]:
    """Audio, if any, is the stage whose rows are `embedded` among the tokens, or `attended` to by blocks."""

    def begin(ops: Tracer, tokens: Array, audio: Array | None = None) -> Iterator[Array]:
        audio = None if audio is None else audio.reshape(-1, audio.shape[-1])
        return states(ops, w, tokens, positions(ops, *tokens.shape), None, audio)

    stages = [entry("decoder", w.blocks[0].name, ("tokens", *embedded), begin)]
    for layer in w.blocks:
        stages.append(Stage("decoder", (layer.name,), (stages[-1].name, *attended), partial(advance, layer)))
    last = slice(-(num_logits(w.head) or 0), None)  # ports often keep only the last logits
    return [*stages, closing(w.norm, stages[-1]), head_stage("head", w.head, w.norm, last)]


class BasePlan:
    """What a family tells `trace`, `compare` and `vectors`. Its trace.py has a subclass named `Plan`."""

    tiny_config: ClassVar[dict[str, Any]]  # the config.json of its test vector
    activation_names: ClassVar[dict[str, str]] = {}  # upstream's module after each matrix, where it has one
    aliases: ClassVar[dict[str, str | None]] = {}  # others' words for ours; None where we have no such tensor
    encoder: Encoder | None = None

    def __init__(self, model: Model) -> None:
        self.model = model

    def stages(self, inputs: Inputs, num_logits: NumLogits = lambda _: None) -> list[Stage]:
        raise NotImplementedError

    def checked(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """The inputs as the model takes them. Refuses audio and tokens that do not go together."""
        return inputs

    def default_tokens(self, inputs: Inputs) -> list[int]:
        """Empty if there is no default."""
        return []

    def translate(self, name: str, shape: tuple[int, ...]) -> str:
        """Our name for a tensor that `aliases` cannot express."""
        return name

    def as_upstream(self, name: str, x: Array) -> Array:
        """One of our tensors in the shape that a forward hook sees."""
        return x[0] if self.encoder and name == self.encoder.positions.name else views(name, x)[0]

    def count_windows(self, inputs: Inputs) -> int:
        if self.encoder and "audio" in inputs:
            return len(inputs["audio"]) * -(-inputs["audio"].shape[1] // (self.encoder.mel_frames * HOP))
        return len(inputs.get("mel", ()))

    def check_memory(self, inputs: Inputs, kept: bool) -> None:
        """Refuse a run that cannot fit. One stage's tensors exist at once, and all outputs if `kept`."""
        net, working, held = self.model.net, 0, 0
        stacks: list[Any] = [(net.weights.blocks, np.size(inputs.get("tokens", ())), net.vocabulary)]
        if self.encoder:  # a position has 1,200 values in the mel's frames and spectrum
            encoded = self.count_windows(inputs) * self.encoder.mel_frames // 2
            stacks.append((self.encoder.blocks, encoded, 1200))
        for blocks, rows, outer in stacks:
            hidden, width = blocks[0].mlp.up.weight.shape
            working = max(working, 5 * rows * max(hidden + 3 * width, outer))
            held += kept * rows * width * len(blocks)
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else np.inf
        if (needed := 8 * working + 12 * held) > total:
            sizes = f"about {needed / 1e9:.0f} GB of memory, and there are {total / 1e9:.0f} GB"
            raise InputError(f"this run needs {sizes}; use a shorter clip or fewer tokens")
