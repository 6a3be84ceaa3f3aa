"""Test vectors for any language: safetensors files and a manifest. docs/testing.md has the format."""

import json
from collections.abc import Container, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from ..backend import Ops, as_dtype
from ..checkpoints.files import optional_json
from ..checkpoints.synthetic import RandomTensors
from ..engine.rows import unpack
from ..errors import InputError
from ..families import FAMILIES, family_module, family_of
from ..reference.arrays import Array
from ..reference.mel import RATE, WINDOW_FRAMES
from ..testing.cases import BUILDERS, Case, draw
from ..testing.properties import allowed_error, expected
from ..testing.tolerance import is_float
from .api import PRECISIONS, plan_for, trace
from .measure import MARGIN, rounding
from .mistakes import sinusoids

FORMAT, VERSION = "refimpl-vectors", 1
FLOATS = ("float32", "float16", "bfloat16")
MAX_VALUES = 12_000  # in the inputs of an op's case
Outputs = dict[str, tuple[Array, dict[str, float]]]  # each expected tensor, and its tolerance by precision


def exact_in_16_bits(x: Array) -> Array:
    return x.astype(as_dtype("bfloat16")).astype(np.float16).astype(np.float32)


def save_case(folder: Path, name: str, arguments: dict[str, Any], outputs: Outputs) -> dict[str, object]:
    """Writes one file, and gives its entry in the manifest."""
    inputs = {key: x for key, x in arguments.items() if isinstance(x, np.ndarray)}
    tensors = inputs | {f"expected.{key}": x for key, (x, _) in outputs.items()}
    plain = {key: x.astype("<f4" if is_float(x) else "<i4", order="C") for key, x in tensors.items()}
    save_file(plain, folder / (file := f"{name}.safetensors"))
    return {
        "file": file,
        "inputs": list(inputs),
        "options": {key: value for key, value in arguments.items() if key not in inputs},
        "outputs": {f"expected.{key}": tolerances for key, (_, tolerances) in outputs.items()},
    }


def small_cases(op: str) -> Iterator[Case]:
    """Each of these makes some choice, of a size or an option, that none before it did."""
    seen: set[tuple[str, object]] = set()
    for seed in range(80):
        case = draw(op, "bfloat16", seed, **({"draws": 1} if op == "sample" else {}))
        if case.size <= MAX_VALUES and not seen.issuperset(case.choices.items()):
            seen.update(case.choices.items())
            yield case


def op_entries(folder: Path, op: str) -> Iterator[dict[str, object]]:
    for number, case in enumerate(small_cases(op)):
        short = {key: exact_in_16_bits(x) for key, x in case.items() if is_float(x) and x.itemsize == 2}
        typed = {
            kind: case.but(**{key: x.astype(as_dtype(kind)) for key, x in short.items()}) for kind in FLOATS
        }
        allowed, case = {kind: allowed_error(op, typed[kind], kind) for kind in FLOATS}, typed["float32"]
        outputs = {
            key: (x, allowed if is_float(x) else dict.fromkeys(FLOATS, 0.0))
            for key, x in expected(op, case).items()
        }
        if op == "next_token":  # its packed state and its rules, field by field
            case |= unpack(case.pop("state"))._asdict() | case.pop("rules")._asdict()
        yield {"op": op, **save_case(folder, f"ops/{op}-{number}", case, outputs)}


class TinyTensors(RandomTensors):
    """Makes up each tensor that a model asks for. Gains and biases are far enough from 1 and 0 to matter."""

    def __init__(self) -> None:
        self.parameters, self.rng, self.made = 0, np.random.default_rng(0), dict[str, Array]()

    def read(self, name: str, shape: tuple[int, ...], kept: Container[str] = ()) -> Array:
        if shape[0] == WINDOW_FRAMES // 2:  # the encoder's positions
            return self.made.setdefault(name, sinusoids(*shape).astype(np.float32))
        std = 0.3 if len(shape) == 1 else np.prod(shape[1:]) ** -0.5
        x = self.rng.normal(len(shape) == 1 and name.endswith("weight"), std, shape)
        return self.made.setdefault(name, exact_in_16_bits(x))


def model_entry(folder: Path, family: str) -> dict[str, object]:
    """The expected values are the float64 reference's, and the tolerances those of `compare`."""
    config, tensors = family_module(family, "trace").Plan.tiny_config, TinyTensors()
    plan = plan_for(model := family_of(config, family)(Ops(), tensors, config, None))
    (checkpoint := folder / "models" / family).mkdir(parents=True, exist_ok=True)
    (checkpoint / "config.json").write_text(json.dumps(config, indent=1))
    save_file(tensors.made, checkpoint / "model.safetensors", {"format": "pt"})

    time = np.arange(RATE) / RATE
    sweep = 0.3 * np.sin(2 * np.pi * 3000 * time**2) + tensors.rng.normal(0, 0.02, RATE)
    audio = exact_in_16_bits(sweep) if plan.encoder else None
    prompt = [] if audio is None else plan.default_tokens({"audio": audio[None]})
    tokens = np.array(prompt + tensors.rng.integers(30, 64, 20).tolist())
    stages = plan.stages({})
    ends = [s.name for s in stages if not any(s.name in t.needs for t in stages if t.part == s.part)]
    runs = {kind: trace(model, audio, tokens, only=ends, precision=kind) for kind in PRECISIONS}

    def allowed(name: str, kind: str) -> float:
        exact = runs["float64"][name]
        noise = np.abs(runs[kind][name].astype(np.float64) - exact).max()
        return MARGIN[kind] * float(max(noise, rounding(kind) * np.abs(exact).max()))

    outputs = {name: (runs["float64"][name], {kind: allowed(name, kind) for kind in MARGIN}) for name in ends}
    entry = save_case(folder, f"models/{family}", {"audio": audio, "tokens": tokens}, outputs)
    return {"model": family, "checkpoint": f"models/{family}", **entry}


def write_vectors(folder: Path) -> int:
    """Gives the number of cases."""
    if any(folder.glob("*")) and optional_json(folder, "manifest.json").get("format") != FORMAT:
        raise InputError(f"{folder}: it holds other files; name a new or empty folder")
    (folder / "ops").mkdir(parents=True, exist_ok=True)
    cases = [entry for op in BUILDERS for entry in op_entries(folder, op)]
    cases += [model_entry(folder, family.lower()) for family in dict.fromkeys(FAMILIES.values())]
    manifest = {"format": FORMAT, "version": VERSION, "refimpl": version("refimpl"), "cases": cases}
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1))
    return len(cases)
