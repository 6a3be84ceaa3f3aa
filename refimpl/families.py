"""`refimpl.load`, and the table of model families. A family's folder has a `model` and a `bench` module."""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .backend import Ops
from .checkpoints import hub
from .checkpoints.files import ADAPTER, ADAPTER_CONFIG, check_settings, read_json
from .checkpoints.lora import MergedTensors, locate_base
from .checkpoints.synthetic import RandomTensors
from .checkpoints.tensors import Tensors
from .errors import CheckpointError, InputError
from .registry import Backend, open_backend

# The start of config.json's model_type, and the family's class. Its folder is that name in lower case.
FAMILIES = {"whisper": "Whisper", "voxtral": "Voxtral", "llama": "Voxtral", "auristream": "AuriStream"}
SIZES = ("tiny", "base", "small", "medium")
ALIASES = {
    **{size + en: f"openai/whisper-{size}{en}" for size in SIZES for en in ("", ".en")},
    **{size: f"openai/whisper-{size}" for size in ("large-v2", "large-v3", "large-v3-turbo")},
    "large-v1": "openai/whisper-large",
    "large": "openai/whisper-large-v3",
    "turbo": "openai/whisper-large-v3-turbo",
    **{name: f"distil-whisper/{name}" for name in ("distil-large-v3", "distil-large-v3.5")},
    "voxtral-mini": "mistralai/Voxtral-Mini-3B-2507",
    "voxtral-small": "mistralai/Voxtral-Small-24B-2507",
}

if TYPE_CHECKING:
    from .auristream.model import AuriStream
    from .voxtral.model import Voxtral
    from .whisper.model import Whisper

    class AnyModel(Whisper, Voxtral, AuriStream):  # type: ignore[misc]
        """A checkpoint's family is known only once it is read, so type checkers see all their methods."""


def family_module(family: str, name: str) -> Any:
    """A module of a family's folder, imported only when it is needed."""
    return import_module(f".{family.lower()}.{name}", __package__)


def family_of(config: dict[str, Any], origin: object) -> type["AnyModel"]:
    kind = str(config.get("model_type"))
    name = next((name for prefix, name in FAMILIES.items() if kind.lower().startswith(prefix)), None)
    if name is None:
        *others, last = dict.fromkeys(FAMILIES.values())
        raise CheckpointError(f"{origin}: model_type {kind!r} is not {', '.join(others)} or {last}")
    if config.get("quantization_config") or config.get("quantization"):
        raise CheckpointError(
            f"{origin}: quantised checkpoints are not supported; load the original with dtype int8"
        )
    family = getattr(family_module(name, "model"), name)
    family.check_config(config)
    return family


def load(
    name_or_folder: str | os.PathLike[str],
    backend: Backend = "auto",
    dtype: object = None,
    *,
    cache_dir: str | None = None,
) -> "AnyModel":
    """Open a Whisper, Voxtral or AuriStream checkpoint: a folder, a hub name, or a size such as "base".

    `backend` is auto, numpy, cpu, cupy, cuda or cuda:N; an array module such as `jax.numpy` or `torch`; or
    an `Ops` instance. `dtype` is float64, float32, float16, bfloat16, int8 or fp8; by default the cuda
    backend computes in 16 bits and the others in float32.
    """

    def check(folder: Path) -> tuple[dict[str, Any], type["AnyModel"], Ops]:
        config = read_json(folder / "config.json")
        family = family_of(config, name_or_folder)
        return config, family, open_backend(backend, dtype, family.half)

    cache_dir = cache_dir and os.path.expanduser(cache_dir)
    folder = hub.locate(name_or_folder, ALIASES, check, cache_dir)
    has_adapter = (folder / ADAPTER_CONFIG).exists() or (folder / ADAPTER).exists()
    base = locate_base(folder, check, cache_dir) if has_adapter else folder
    config, family, ops = check(base)
    for each in {folder, base}:
        check_settings(each)
    tensors = MergedTensors(base, folder, config, ops.on_gpu) if has_adapter else Tensors(folder, ops.on_gpu)
    with ops.loading(tensors.parameters):
        model = family(ops, tensors, config, folder)
    tensors.refuse_unread()
    model.cache_dir, model.base_folder = cache_dir, base
    return model


def published_sizes() -> dict[str, tuple[dict[str, Any], float]]:
    """Each size's config.json and its parameter count."""
    return {
        size: item for name in FAMILIES.values() for size, item in family_module(name, "bench").SIZES.items()
    }


def load_random(size: str, backend: Backend = "auto", dtype: object = None) -> "AnyModel":
    """A model of a published size with random weights. It has no tokenizer."""
    if size not in (sizes := published_sizes()):
        raise InputError(f"unknown size {size!r}; choose from {', '.join(sizes)}")
    config, parameters = sizes[size]
    family = family_of(config, size)
    ops = open_backend(backend, dtype, family.half)
    with ops.loading(int(parameters)):
        return family(ops, RandomTensors(ops.mutable, int(parameters), family.half), config, None)
