"""A checkpoint's folder: which files it has, and those that are JSON."""

import json
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..errors import CheckpointError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
TOKENIZERS = ["tokenizer.json", "vocab.json"]

FEATURES = {"sampling_rate": 16000, "n_fft": 400, "hop_length": 160, "padding_value": 0, "dither": 0}
PREFERENCES = {"repetition_penalty": 1, "median_filter_width": 7, "max_initial_timestamp_index": 50}
PREFERENCES |= dict.fromkeys(("no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "min_new_tokens"), 0)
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


def require(settings: Mapping[str, Any], only: Mapping[str, object], origin: object) -> None:
    """Refuses a setting that has another value than the one that is implemented."""
    for key, value in only.items():
        if settings.get(key) not in (None, value):
            raise CheckpointError(f"{origin}: {key} {settings[key]!r} is not supported; it must be {value!r}")


def check_settings(folder: Path) -> None:
    """Another spectrogram is refused. A decoding preference that we lack gets a warning."""
    for name in ("preprocessor_config.json", "processor_config.json"):
        settings = optional_json(folder, name)
        if isinstance(features := settings.get("feature_extractor", settings), dict):
            require(features, FEATURES, folder / name)
    settings = optional_json(folder, "config.json") | generation_config(folder)
    if names := [key for key, usual in PREFERENCES.items() if (settings.get(key) or usual) != usual]:
        warnings.warn(f"{folder}: refimpl does not apply its {', '.join(names)}", stacklevel=3)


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
