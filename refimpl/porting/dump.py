"""A port's dump: its file, the spellings of its names, and the layouts of its tensors."""

import itertools
import math
import operator
import os
import re
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ..backend import as_dtype
from ..checkpoints.tensors import FLOATS, Entry, read_header
from ..errors import InputError
from ..reference.arrays import Array
from ..reference.mel import WINDOW_FRAMES

FORMAT, VERSION = "refimpl-trace", "1"
KINDS = {
    **FLOATS,
    **{f"{n[0].upper()}{bits}": f"{n}{bits}" for n in ("int", "uint") for bits in (8, 16, 32, 64)},
}
SYNONYMS = {
    "input_ids": "tokens",
    "decoder_input_ids": "tokens",
    "input_features": "mel",
    "drop": "h.0.input",
    **dict.fromkeys(["proj_out", "lm_head", "coch_head", "language_model.lm_head"], "logits"),
}


def key(name: str) -> str:
    """What all spellings of a name share. They differ by wrapper modules, and in what they call the head."""
    name = ".".join(part for part in name.split(".") if part not in ("model", "transformer"))
    return SYNONYMS.get(name, name)


class Dump:
    """Tensors by name, read one at a time and never unpickled."""

    def __init__(self, port: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        self.readers: Mapping[str, Callable[[], Any]]
        if isinstance(port, Mapping):
            self.origin, self.readers = "the dump", {name: partial(port.__getitem__, name) for name in port}
        elif isinstance(port, str | os.PathLike):
            self.origin, self.readers = str(port), open_file(Path(port))
        else:
            raise InputError(f"a dump is a path or a mapping from names to arrays, not {type(port).__name__}")
        self.spellings: dict[str, list[str]] = {}
        for name in self.readers:
            self.spellings.setdefault(key(str(name)), []).append(name)

    def find(self, name: str) -> list[str]:
        """The dump's own names for one of ours."""
        return self.spellings.get(key(name), [])

    def read(self, name: str) -> Array:
        try:
            x = np.asarray(self.readers[name]())
        except (ValueError, TypeError, RuntimeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{self.origin}: {name} cannot be read as an array ({error})") from error
        if x.dtype.str[1:] == "V2":  # bfloat16, which loses its name in an .npz
            return x.view(as_dtype("bfloat16"))
        if x.dtype.kind not in "fiu":
            raise InputError(f"{self.origin}: {name} holds {x.dtype}, not real numbers")
        return x


def open_file(path: Path) -> dict[str, Callable[[], Any]]:
    with path.open("rb") as file:
        zipped = file.read(4) in (b"PK\3\4", b"PK\5\6")
    try:
        if zipped:
            archive = np.load(path, allow_pickle=False)
            if any(name.endswith("data.pkl") for name in archive):
                raise InputError(f"{path}: torch.save's pickles are never loaded; save safetensors or .npz")
            return {name: partial(archive.__getitem__, name) for name in archive}
        with safe_open(path, "numpy") as tensors:
            metadata = tensors.metadata() or {}
    except (SafetensorError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: truncated, or not a safetensors or .npz file ({error})") from error
    if metadata.get("format") == FORMAT and (version := metadata.get("version")) != VERSION:
        raise InputError(f"{path}: trace format version {version} is not {VERSION}; upgrade refimpl")
    return {name: partial(read_entry, entry) for name, entry in read_header(path).items()}


def read_entry(entry: Entry) -> Array:
    if entry.kind not in KINDS:
        raise TypeError(f"its type is {entry.kind}")
    return entry.read(as_dtype(KINDS[entry.kind]))


def is_mel(name: str) -> bool:
    return name.partition(".")[0] == "mel"


def layouts(name: str, shape: tuple[int, ...]) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """A view of our tensor, and the orders in which a port may hold its axes, upstream's first."""
    plain = tuple(range(len(shape)))
    if is_mel(name):  # [B,F,n] -> [chunks,3000,n]
        frames = shape[1] if shape[1] % WINDOW_FRAMES else WINDOW_FRAMES
        orders = [(0, 2, 1), plain, (2, 0, 1)]
        return (shape[0] * shape[1] // frames, frames, shape[2]), orders
    if re.search(r"\.conv\d", name):
        return shape, [(0, 2, 1), plain]
    if name.endswith((".q", ".k", "_rot")):  # Llama puts heads before positions, and AuriStream after
        return shape, [plain, (0, 2, 1, 3)] if name.startswith("h.") else [(0, 2, 1, 3), plain]
    return shape, [plain]


def as_upstream(name: str, x: Array) -> Array:
    """One of our tensors in the shape that a forward hook sees."""
    if "projector" in name:
        return x.reshape(-1, x.shape[-1])
    if name.endswith("embed_positions") and "decoder" not in name:
        return x[0]
    view, orders = layouts(name, x.shape)
    return x.reshape(view).transpose(orders[0])


def regroups(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether one shape is the other with neighbouring axes merged, or axes of length 1 added."""
    cuts_a, cuts_b = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (a, b))
    return math.prod(a) == math.prod(b) and (cuts_a <= cuts_b or cuts_b <= cuts_a)


def readings(name: str, port: Array, shape: tuple[int, ...]) -> list[Array]:
    """Each way to read a port's tensor as ours of this shape: none if mis-shaped, two if square."""
    if name.endswith(("embed_positions", "wpe")) and regroups(port.shape, shape[1:]):  # alike in every row
        return [np.broadcast_to(port.reshape(shape[1:]), shape)]
    view, orders = layouts(name, shape)
    held = [(tuple(view[axis] for axis in order), np.argsort(order)) for order in orders]
    return [port.reshape(s).transpose(back).reshape(shape) for s, back in held if regroups(port.shape, s)]
