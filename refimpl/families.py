"""`refimpl.load`."""

import os
from importlib import import_module
from pathlib import Path
from typing import Any

from .checkpoints import hub
from .checkpoints.files import Tensors, read_json
from .checkpoints.synthetic import PUBLISHED, RandomTensors
from .errors import CheckpointError, InputError
from .registry import open_backend

# By the start of config.json's model_type, so that a family can refuse its own variants by name.
FAMILIES = {"whisper": "Whisper", "voxtral": "Voxtral", "llama": "Voxtral", "auristream": "AuriStream"}


def family_of(config: dict[str, Any], origin: object) -> Any:
    kind = str(config.get("model_type"))
    name = next((name for prefix, name in FAMILIES.items() if kind.lower().startswith(prefix)), None)
    if name is None:
        raise CheckpointError(f"{origin}: model_type {kind!r} is not Whisper, Voxtral or AuriStream")
    if config.get("quantization_config") or config.get("quantization"):
        raise CheckpointError(
            f"{origin}: quantised checkpoints are not supported; load the original with dtype int8"
        )
    family = getattr(import_module(f".{name.lower()}.model", __package__), name)
    family.check_config(config)
    return family


def load(
    name_or_folder: str | os.PathLike[str],
    backend: str = "auto",
    dtype: object = None,
    *,
    cache_dir: str | None = None,
) -> Any:
    """Open a Whisper, Voxtral or AuriStream checkpoint: a folder, a hub name, or a size such as "base".

    `backend` is auto, numpy, cpu, cupy, cuda or cuda:N. `dtype` is float64, float32, float16, bfloat16
    or int8; by default the cuda backend computes in 16 bits and the others in float32.
    """

    def check(folder: Path) -> tuple[dict[str, Any], Any, Any]:
        config = read_json(folder / "config.json")
        family = family_of(config, name_or_folder)
        return config, family, open_backend(backend, dtype, family.half)

    cache_dir = cache_dir and os.path.expanduser(cache_dir)
    folder = hub.locate(name_or_folder, check, cache_dir)
    config, family, ops = check(folder)
    tensors = Tensors(folder, immutable=hub.is_snapshot(folder))
    with ops.loading(tensors.parameters):
        model = family(ops, tensors, config, folder)
    model.cache_dir = cache_dir
    return model


def load_random(size: str, backend: str = "auto", dtype: object = None) -> Any:
    """A model of a published size with random weights. It has no tokenizer."""
    if size not in PUBLISHED:
        raise InputError(f"unknown size {size!r}; choose from {', '.join(PUBLISHED)}")
    config, parameters = PUBLISHED[size]
    family = family_of(config, size)
    ops = open_backend(backend, dtype, family.half)
    with ops.loading(int(parameters)):
        return family(ops, RandomTensors(ops, int(parameters), family.half), config, None)
