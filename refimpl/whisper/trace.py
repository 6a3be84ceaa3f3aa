"""Whisper's stages, inputs and names, for the porting kit."""

import re
import warnings
from collections.abc import Iterator
from typing import ClassVar

from ..errors import InputError
from ..porting.stages import BasePlan, Inputs, NumLogits, Stage, closing, decoder_stages, entry
from ..porting.steps import Tracer, front_end
from ..reference import whisper
from ..reference.arrays import Array
from ..reference.layers import block, positions
from ..reference.mel import HOP, RATE
from .bench import config
from .model import Whisper

TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")


def encoder_stages(w: whisper.Encoder) -> list[Stage]:
    frames, bins = w.mel_frames, w.mel_bins

    def states(ops: Tracer, mel: Array) -> Iterator[Array]:
        return whisper.encoder_states(ops, w, mel.reshape(-1, frames, bins))

    stages = [
        Stage("mel", ("mel",), ("audio",), lambda ops, x: ops.call("mel", front_end, x, bins, frames)),
        entry("encoder", w.blocks[0].name, ("mel",), states),
    ]
    for b in w.blocks:
        stages.append(Stage("encoder", (b.name,), (stages[-1].name,), lambda ops, x, b=b: block(ops, b, x)))
    return [*stages, closing(w.norm, stages[-1])]


class Plan(BasePlan):
    model: Whisper
    encoder: whisper.Encoder
    tiny_config: ClassVar = config(128, 2) | {"vocab_size": 401} | dict.fromkeys(TOKEN_IDS, 0)
    activation_names: ClassVar = {"fc1": "activation_fn"}
    aliases: ClassVar = {  # openai-whisper's, MLX's and candle's, then ONNX's
        "blocks": "layers",
        "attn": "self_attn",
        "attn_ln": "self_attn_layer_norm",
        "cross_attn": "encoder_attn",
        "cross_attn_ln": "encoder_attn_layer_norm",
        **{"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"},
        "mlp_ln": "final_layer_norm",
        **dict.fromkeys(["mlp.0", "mlp1", "mlp_linear1"], "fc1"),
        "mlp.1": "activation_fn",
        **dict.fromkeys(["mlp.2", "mlp2", "mlp_linear2", "mlp"], "fc2"),
        **dict.fromkeys(["ln", "ln_post"], "layer_norm"),
        "token_embedding": "embed_tokens",
        "positional_embedding": "embed_positions",
        **dict.fromkeys(["final_linear", "decoder.final_linear"], "logits"),
        **dict.fromkeys(["audio_features", "encoder_last_hidden_state", "encoder_hidden_states"], "encoder"),
    }

    def __init__(self, model: Whisper) -> None:
        self.model, self.encoder = model, model.weights.encoder

    def stages(self, inputs: Inputs, num_logits: NumLogits = lambda _: None) -> list[Stage]:
        w = self.model.weights.decoder

        def advance(layer: whisper.DecoderBlock, ops: Tracer, x: Array, encoded: Array) -> Array:
            (kv,) = whisper.cross_kv(ops, w._replace(blocks=(layer,)), encoded)
            return whisper.decoder_block(ops, layer, x, positions(ops, *x.shape[:2]), None, kv)

        decoder = decoder_stages(w, whisper.states, num_logits, (), (self.encoder.norm.name,), advance)
        return encoder_stages(self.encoder) + decoder

    def checked(self, inputs: dict[str, Array]) -> dict[str, Array]:
        if "audio" in inputs and inputs["audio"].shape[1] > (length := self.encoder.mel_frames * HOP):
            warnings.warn(f"one pass of Whisper takes the first {length / RATE:g} s only", stacklevel=2)
            inputs = inputs | {"audio": inputs["audio"][:, :length]}
        if "tokens" in inputs and (count := self.count_windows(inputs)) not in (0, 1, len(inputs["tokens"])):
            raise InputError(f"the audio is a batch of {count}, but the tokens of {len(inputs['tokens'])}")
        return inputs

    def default_tokens(self, inputs: Inputs) -> list[int]:
        """The start token, and the 16 that the model chooses after it."""
        start = self.model.config.get("decoder_start_token_id")
        return [] if start is None else [start, *self.model.generate([start], inputs["audio"][0], 16).tokens]

    def translate(self, name: str, shape: tuple[int, ...]) -> str:
        if name == "decoder" and shape[-1:] == (self.model.net.vocabulary,):  # as in openai-whisper and MLX
            return "logits"
        if name == "last_hidden_state":  # an ONNX export of either half
            return "encoder" if self.encoder.mel_frames // 2 in shape[:-1] else "decoder"
        if cache := re.fullmatch(r"present\.(\d+)\.(en|de)coder\.(key|value)", name):
            return f"decoder.layers.{cache[1]}.{'cross_attn' if cache[2] == 'en' else 'attn'}.{cache[3]}"
        return name
