"""Voxtral's stages, inputs and names, for the porting kit. A plain Llama has the decoder's alone."""

import re
from typing import ClassVar

from ..errors import InputError
from ..porting.stages import BasePlan, Inputs, NumLogits, Stage, decoder_stages
from ..porting.steps import parent
from ..reference import voxtral
from ..reference.arrays import Array
from ..whisper.trace import encoder_stages
from .model import Voxtral

TINY = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}


class Plan(BasePlan):
    model: Voxtral
    tiny_config: ClassVar = {
        "model_type": "voxtral",
        "audio_token_id": 24,
        "audio_config": TINY | {"num_attention_heads": 2},
        "text_config": TINY
        | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 101},
    }
    activation_names: ClassVar = {"fc1": "activation_fn", "linear_1": "act"}
    aliases: ClassVar = {
        "language_model.lm_head": "logits",
        "rotary_emb": None,
        # The fields of candle's decoder.
        **{"wte": "embed_tokens", "blocks": "layers", "attn": "self_attn", "ln_f": "norm"},
        **{"rms_1": "input_layernorm", "rms_2": "post_attention_layernorm"},
        **{"c_fc1": "gate_proj", "c_fc2": "up_proj", "c_proj": "down_proj"},
    }

    def __init__(self, model: Voxtral) -> None:
        self.model, self.encoder = model, getattr(model.weights, "encoder", None)

    def stages(self, inputs: Inputs, num_logits: NumLogits = lambda _: None) -> list[Stage]:
        if isinstance(w := self.model.weights, voxtral.Llama):
            return decoder_stages(w, voxtral.states, num_logits)
        names, encoded = (w.projector.second.name, parent(w.projector.second.name)), (w.encoder.norm.name,)
        projector = Stage("projector", names, encoded, lambda ops, x: voxtral.project(ops, w.projector, x))
        text_only = "tokens" in inputs and w.decoder.audio_token not in inputs["tokens"]
        decoder = decoder_stages(w.decoder, voxtral.states, num_logits, () if text_only else names[:1])
        return [*encoder_stages(w.encoder), projector, *decoder]

    def checked(self, inputs: dict[str, Array]) -> dict[str, Array]:
        if (windows := self.count_windows(inputs)) and "tokens" in inputs:
            w = self.model.multimodal
            found, wanted = (inputs["tokens"] == w.decoder.audio_token).sum(), windows * w.chunk_rows
            if found != wanted:
                raise InputError(f"the audio needs {wanted} placeholders in the tokens, which hold {found}")
        return inputs

    def default_tokens(self, inputs: Inputs) -> list[int]:
        """The request for a transcript, in the published vocabulary."""
        if not inputs or self.model.net.audio_token != 24:
            return []
        return [1, 3, 25, *[24] * self.count_windows(inputs) * self.model.multimodal.chunk_rows, 4, 34]

    def translate(self, name: str, shape: tuple[int, ...]) -> str:
        if cache := re.fullmatch(r"present\.(\d+)\.(key|value)", name):  # an ONNX export's KV cache
            layer = f"{'language_model.' if self.encoder else ''}layers.{cache[1]}"
            return f"{layer}.self_attn.{'k_rot' if cache[2] == 'key' else 'v_proj'}"
        return name

    def as_upstream(self, name: str, x: Array) -> Array:
        return x.reshape(-1, x.shape[-1]) if "projector" in name else super().as_upstream(name, x)
