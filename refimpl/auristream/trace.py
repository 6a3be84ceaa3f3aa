"""AuriStream's stages and names, for the porting kit."""

from typing import ClassVar

from ..porting.stages import BasePlan, Inputs, NumLogits, Stage, decoder_stages, head_stage
from ..reference import auristream
from ..reference.arrays import Array
from .model import AuriStream

TINY = {"vocab_size": 64, "n_embd": 160, "n_layer": 2, "n_head": 2, "n_pred_steps": 3, "bias": True}


class Plan(BasePlan):
    model: AuriStream
    tiny_config: ClassVar = {"model_type": "AuriStream", **TINY}
    activation_names: ClassVar = {"c_fc": "gelu"}
    aliases: ClassVar = {"coch_head": "logits", "drop": "h.0.input", "mlp.dropout": "mlp", "rotary": None}

    def stages(self, inputs: Inputs, num_logits: NumLogits = lambda _: None) -> list[Stage]:
        w = self.model.weights
        stages = decoder_stages(w, auristream.states, num_logits)
        for j, head in enumerate(w.future_heads):  # upstream leaves out the rows that have no target
            stages.append(head_stage("future heads", head, w.norm, slice(num_logits(head) or -1 - j)))
        return stages

    def as_upstream(self, name: str, x: Array) -> Array:
        """Its queries and keys keep positions before heads, as ours do."""
        return x
