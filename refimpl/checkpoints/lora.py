"""LoRA adapters as peft saves them, merged into the base model's tensors as those are read."""

import math
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import CheckpointError
from .files import ADAPTER, ADAPTER_CONFIG, read_json, shard_names
from .hub import Check, is_snapshot, locate
from .tensors import Tensors, canonical

# The settings that the merge uses, that the stored tensors show, or that matter only in training.
KNOWN = re.compile(
    "r|lora_alpha|use_rslora|(rank|alpha|layers)_pattern|(target|exclude)_modules|layers_to_transform|bias|"
    "modules_to_save|base_model_name_or_path|revision|task_type|auto_mapping|peft_version|inference_mode|"
    "lora_dropout|fan_in_fan_out|megatron_core|qalora_group_size|eva_config|ensure_weight_tying"
)
# The other initialisations, such as PiSSA, change the base's weights too.
ONE_OF = {"peft_type": ("LORA",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


def adapter_config(folder: Path) -> dict[str, Any]:
    """Any setting that is on and that we do not know is another variant of PEFT."""
    config = read_json(folder / ADAPTER_CONFIG)
    for key in [*ONE_OF, *config]:
        if (value := config.get(key)) and not KNOWN.fullmatch(key) and value not in ONE_OF.get(key, ()):
            raise CheckpointError(
                f"{folder / ADAPTER_CONFIG}: {key} = {value!r} is not supported, only plain LoRA; "
                "merge the adapter with peft's merge_and_unload and save the model"
            )
    return config


def locate_base(folder: Path, check: Check, cache: str | None) -> Path:
    """The folder that holds an adapter's base. As in transformers, a local folder's own weights come first.

    A hub repo's come last, since they are often the result of merging this adapter already.
    """
    config, has_weights = adapter_config(folder), bool(shard_names(folder))
    if has_weights and not is_snapshot(folder):
        return folder
    name, revision = str(config.get("base_model_name_or_path")), config.get("revision") or "main"
    try:
        base = locate(name, {}, check, cache, revision)
    except CheckpointError as error:
        if has_weights:
            return folder
        raise CheckpointError(f"{folder / ADAPTER_CONFIG}: base_model_name_or_path: {error}") from error
    if base != folder and (base / ADAPTER_CONFIG).exists():
        raise CheckpointError(f"{folder}: its base, {base}, has an adapter too; merge that one first")
    return base


class MergedTensors(Tensors):
    """The base's tensors, each plus its `scale * B @ A`, or replaced by a copy that the adapter holds."""

    def __init__(self, base: Path, folder: Path, model_config: dict[str, Any], uploaded: bool) -> None:
        """`model_config` gets a new vocab_size if the adapter was trained with added tokens."""
        super().__init__(base, uploaded)
        self.config, self.origin = adapter_config(folder), f"{folder} with its base"
        self.adapter = self.open([folder / ADAPTER])
        for key in list(self.adapter):
            if ".modules_to_save." in key and key.replace(".modules_to_save.", ".") in self.adapter:
                self.unread.discard(self.adapter.pop(key))  # a second copy, which peft does not load either
            elif (name := re.sub(r"\.(base_layer|original_module)\.", ".", key)) != key:
                # A wrapped layer's own weights go into the base's, so that a tied head follows them.
                self.unread.discard(self.entries.get(name))
                self.entries[name] = self.adapter.pop(key)
        for key, entry in (self.entries | self.adapter).items():
            if key.endswith("embed_tokens.weight") and entry.path.name == ADAPTER and entry.shape:
                (model_config.get("text_config") or model_config)["vocab_size"] = entry.shape[0]

    def tie(self, head: str, table: str) -> bool:
        """peft runs a tied pair's adapters apart, so the pair stays one matrix only if neither has one."""
        modules = canonical(f"{head}."), canonical(f"{table}.")
        return super().tie(head, table) and not any(key.startswith(modules) for key in self.adapter)

    def read(self, name: str, shape: tuple[int, ...], kept: Container[str] = ()) -> NDArray[Any]:
        if (key := canonical(name)) in self.adapter:  # one of `modules_to_save`, or a trained bias
            self.unread.discard(self.entries.get(key))
            weight = self.take(self.adapter, name, shape)
        else:
            weight = super().read(name, shape, kept)
        module = key.removesuffix(".weight")
        embedding = f"{module}.lora_embedding_A" in self.adapter
        a, b = (f"{module}.lora_embedding_{x}" if embedding else f"{module}.lora_{x}.weight" for x in "AB")
        if a not in self.adapter:
            return weight
        path = self.adapter[a].name.removeprefix("base_model.model.").rpartition(".lora_")[0]
        rank = self.setting(path, "r", "rank_pattern")
        alpha = self.setting(path, "lora_alpha", "alpha_pattern")
        scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        outputs, *inputs = shape[::-1] if embedding else shape  # a convolution's inputs are [channels, taps]
        wide = np.float64 if weight.dtype == np.float64 else np.float32  # 16 bits would round the update away
        down = self.take(self.adapter, a, (rank, *inputs)).astype(wide).reshape(rank, -1)
        taps = [1] * len(inputs[1:])
        up = self.take(self.adapter, b, (outputs, rank, *taps)).astype(wide).reshape(-1, rank)
        merged: NDArray[Any] = (down.T @ (scale * up.T) if embedding else (scale * up) @ down).reshape(shape)
        merged += weight
        return merged

    def setting(self, path: str, key: str, patterns: str) -> Any:
        """The value of the first pattern that matches the end of a module's path, or else that of `key`."""
        try:
            listed = (self.config.get(patterns) or {}).items()
            found = (value for pattern, value in listed if re.fullmatch(rf"(.*\.)?({pattern})", path))
            value = next(found, self.config.get(key, 8))
            if math.isfinite(value) and (key != "r" or (type(value) is int and value > 0)):
                return value
        except (AttributeError, TypeError, OverflowError, re.error):
            pass
        raise CheckpointError(f"{self.origin}: {key} or {patterns} in {ADAPTER_CONFIG} is not valid")
