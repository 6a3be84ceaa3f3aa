"""Reads a checkpoint folder: its JSON files, and its safetensors one tensor at a time."""

import json
import math
import re
from collections.abc import Collection, Container
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from ..backend import as_dtype
from ..errors import CheckpointError
from ..reference.arrays import Array

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
TOKENIZERS = ["tokenizer.json", "vocab.json"]
FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}

ORIGINAL = "load the model that it was converted from, such as large-v3"
OTHER_FORMATS = {  # by a pattern for one of its files
    r"model\.bin": f"a CTranslate2 (faster-whisper) model; {ORIGINAL}",
    r".*ggml.*\.bin|.*\.gguf": f"a ggml (whisper.cpp) model; {ORIGINAL}",
    r"adapter_model\.bin": "a pickled adapter, which is never loaded; save it with peft as safetensors",
    r"(?!training_args).*\.(bin|pth|ckpt)": (
        "a pickled checkpoint (.bin), which is never loaded; save it with transformers as safetensors"
    ),
    r".*\.pt": (
        "a pickled openai-whisper checkpoint (.pt), which is never loaded; give a size such as large-v3, "
        "or convert a fine-tune with transformers' convert_openai_to_hf.py"
    ),
    r"weights\.(npz|safetensors)": f"an MLX model; {ORIGINAL}",
    r".*\.onnx": f"an ONNX model; {ORIGINAL}",
}


def refuse_other_formats(origin: object, names: Collection[str]) -> None:
    """Given the files of a folder or repo, names its format unless it has the safetensors that we read."""
    if ADAPTER_CONFIG in names and ADAPTER not in names:
        names = [name for name in names if name.startswith("adapter_")]
    if not {SINGLE, INDEX, ADAPTER}.intersection(names):
        for pattern, what in OTHER_FORMATS.items():
            if any(re.fullmatch(pattern, name) for name in names):
                raise CheckpointError(f"{origin}: this is {what}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path}: not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path}: expected a JSON object")
    return value


def optional_json(folder: Path | None, name: str) -> dict[str, Any]:
    """Empty if the checkpoint has no such file."""
    return read_json(folder / name) if folder and (folder / name).exists() else {}


def generation_config(folder: Path | None) -> dict[str, Any]:
    return optional_json(folder, "generation_config.json")


def shard_names(folder: Path) -> list[str]:
    """The files that hold the weights. Others, such as a consolidated second copy, are never opened."""
    if (folder / SINGLE).exists():  # it wins over an index, as in transformers
        return [SINGLE]
    if not (folder / INDEX).exists():
        return []
    shards = read_json(folder / INDEX).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or any(Path(str(name)).name != name for name in names):
        raise CheckpointError(f"{folder / INDEX}: weight_map must name files in the same folder")
    return sorted(set(names))


class Entry(NamedTuple):
    path: Path
    kind: str
    shape: tuple[int, ...]
    offset: int

    def read(self, dtype: np.dtype[Any], mapping: Array | None = None) -> Array:
        """A copy, or a view if the whole file's `mapping` is given."""
        size = math.prod(self.shape) * dtype.itemsize
        if mapping is None or self.offset % dtype.itemsize:  # BLAS cannot use unaligned numbers
            raw = np.fromfile(self.path, np.uint8, size, offset=self.offset)
        else:
            raw = mapping[self.offset : self.offset + size]
        return raw.view(dtype).reshape(self.shape)


def read_header(path: Path) -> dict[str, Entry]:
    try:
        with safe_open(path, "numpy"):  # checks the header against the file's length
            pass
    except FileNotFoundError as error:
        raise CheckpointError(f"{path}: this weights file is missing") from error
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path}: truncated or not a safetensors file ({error})") from error
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {
        name: Entry(path, item["dtype"], tuple(item["shape"]), 8 + size + item["data_offsets"][0])
        for name, item in header.items()
    }


class Tensors:
    """A folder's tensors. Only `immutable` files are ever mapped: saving over one would change the model."""

    def __init__(self, folder: Path, immutable: bool = False) -> None:
        self.origin, self.immutable = str(folder), immutable
        self.mapping = cache(lambda path: np.asarray(np.memmap(path, mode="c")))
        shards = shard_names(folder) or [SINGLE]
        self.entries = {
            name: entry for shard in shards for name, entry in read_header(folder / shard).items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    @property
    def parameters(self) -> int:
        return sum(math.prod(entry.shape) for entry in self.entries.values())

    def read(self, name: str, shape: tuple[int, ...], kept: Container[str] = ()) -> Array:
        """`kept` names the types that the caller keeps uncopied. Mapping others would count them twice."""
        if (entry := self.entries.get(name)) is None:
            raise CheckpointError(f"{self.origin}: tensor {name} is missing")
        if entry.shape != shape:
            raise CheckpointError(
                f"{self.origin}: tensor {name} has shape {list(entry.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        if entry.kind not in FLOATS:
            raise CheckpointError(
                f"{self.origin}: tensor {name} is {entry.kind}; quantised checkpoints are not supported"
            )
        mapped = self.immutable and FLOATS[entry.kind] in kept
        return entry.read(as_dtype(FLOATS[entry.kind]), self.mapping(entry.path) if mapped else None)
