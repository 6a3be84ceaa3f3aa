"""`refimpl doctor`'s checks: a backend against the numpy reference, at sizes that reach each CUDA kernel."""

from typing import Any

import numpy as np

from ..backend import Ops
from ..reference.arrays import Array
from .cases import Case, draw, dtype_of
from .plain import Plain
from .tolerance import is_float, named

# Two steps of a 16-bit type: a fused op rounds its inputs' products and its result.
TOLERANCES = {"float16": 2**-9, "bfloat16": 2**-6, "float32": 1e-5, "float64": 1e-5}
# What a check does not say is as plain as it can be.
DEFAULTS: dict[str, dict[str, Any]] = {
    "embed": {"batch": 2, "length": 3, "width": 1064, "storage": None},
    "fused_linear": {"batch": 1, "outputs": 56, "storage": None, "bias": True, "residual": False},
    "norm_linear": {"batch": 1, "outputs": 112, "storage": None, "bias": True},
    "fp8_linear": {"batch": 1, "outputs": 64, "bias": True, "residual": False},
    "logits": {"width": 128, "outputs": 203, "storage": None, "bias": False, "shift": True},
    "cross_attention": {"batch": 2, "size": 64, "key_heads": 2, "group": 1, "std": 2},
    "attend_to_encoder": {"batch": 3, "size": 64, "storage": None},
    "attend": {"batch": 2, "size": 64, "key_heads": 2, "group": 1, "std": 2, "rope": True, "base": 1e4},
    "next_token": {"batch": 21, "vocabulary": 1300, "timestamps": False, "top_k": None, "top_p": None},
    "capture_graph": {"batch": 1, "length": 40, "width": 64, "outputs": 64},
}
CHECKS: list[tuple[str, dict[str, Any]]] = [
    ("embed", {"residual": False}),
    ("embed", {"residual": True, "storage": "int8"}),
    ("layer_norm", {"length": 5, "width": 384, "std": 2, "mean": 1.5}),
    ("rms_norm", {"length": 5, "width": 3072, "std": 2, "mean": 1.5}),
    ("fused_linear", {"length": 1, "width": 2336, "outputs": 75, "act": None, "residual": True}),
    ("fused_linear", {"length": 30, "width": 96, "act": "relu"}),
    ("fused_linear", {"length": 70, "width": 200, "outputs": 75, "act": None, "residual": True}),
    ("fused_linear", {"length": 530, "width": 200, "outputs": 264, "act": "gelu"}),
    ("norm_linear", {"length": 5, "width": 1280, "shift": True, "act": "gelu"}),
    ("norm_linear", {"length": 11, "width": 576, "shift": False, "act": "swiglu"}),
    ("norm_linear", {"length": 2, "width": 4096, "shift": False, "act": "silu", "storage": "int8"}),
    ("norm_linear", {"length": 45, "width": 320, "shift": True, "act": None, "storage": "int8"}),
    ("norm_linear", {"length": 150, "width": 128, "shift": False, "act": "swiglu", "storage": "int8"}),
    *(("logits", {"length": rows}) for rows in (3, 40)),
    ("logits", {"length": 33, "outputs": 201}),
    *(("conv1d", {"length": 45, "width": 80, "outputs": 64, "stride": n, "act": "gelu"}) for n in (1, 2)),
    ("cross_attention", {"length": 150, "keys": 200}),
    ("cross_attention", {"length": 40, "keys": 200}),
    ("cross_attention", {"length": 3, "keys": 1500, "key_heads": 1}),
    ("attend_to_encoder", {"length": 1, "keys": 40, "heads": 20}),
    ("attend_to_encoder", {"length": 3, "keys": 200, "heads": 6, "storage": "int8"}),
    ("attend_to_encoder", {"length": 20, "keys": 50, "heads": 2}),
    ("attend", {"length": 140, "past": None, "size": 80}),
    ("attend", {"length": 9, "past": 0, "rope": False}),
    ("attend", {"length": 70, "past": 100, "size": 128, "group": 2}),
    ("attend", {"length": 1, "past": 128, "rope": False}),
    ("attend", {"length": 1, "past": 300, "size": 80}),
    ("attend", {"length": 1, "past": 2100, "size": 128, "group": 4}),
    ("instance_norm", {"batch": 2, "length": 70, "width": 60, "std": 2, "mean": 1.5}),
    ("bilstm", {"batch": 2, "length": 9, "cells": 128}),
    ("next_token", {"num_candidates": 0}),
    ("next_token", {"num_candidates": 3, "timestamps": True}),
    ("next_token", {"top_k": 20, "top_p": 0.6}),
    *((op, {}) for op in ("token_frames", "copy_kv", "capture_graph")),
]
FP8_CHECKS: list[tuple[str, dict[str, Any]]] = [
    ("round_to_fp8", {"length": 17, "width": 160, "std": 300}),
    ("fp8_linear", {"length": 70, "width": 5120, "act": None, "residual": True}),
    ("norm_linear", {"length": 6, "width": 1280, "shift": True, "act": "gelu", "storage": "fp8"}),
]


def checks_for(ops: Ops) -> list[tuple[str, dict[str, Any]]]:
    return CHECKS + FP8_CHECKS * (ops.storage == "fp8")


def title(op: str, pinned: dict[str, Any]) -> str:
    return " ".join([op, *(f"{name}={value}" for name, value in pinned.items() if value is not None)])


def case_for(ops: Ops, op: str, **pinned: Any) -> Case:
    rng = np.random.default_rng(0)
    if op == "token_frames":
        sizes = np.array([(40, 300), (1, 1), (2, 1), (1, 9), (33, 7), (17, 299)])
        return Case(attention=rng.random((len(sizes), 40, 300), np.float32) ** 8, sizes=sizes)
    if op == "copy_kv":
        values = rng.standard_normal((3, 2, 6, 40, 2, 80)).astype(ops.dtype)
        return Case(values=values, copies=[(0, 1, 0, 40), (0, 2, 7, 8), (4, 3, 5, 33), (4, 5, 9, 9)])
    builder = {"capture_graph": "linear", "instance_norm": "layer_norm"}.get(op, op)
    return draw(builder, ops.dtype.name, 0, **{**DEFAULTS.get(op, {}), **pinned})


def distance(got: Array, expected: Array) -> float:
    """The worst row's relative L2 error. It is infinite for NaN, and for any wrong integer."""
    if got.shape != expected.shape or not is_float(expected):
        return 0.0 if np.array_equal(got, expected) else np.inf
    sizes = np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)
    error = np.linalg.norm(got.astype(np.float64) - expected, axis=-1) / sizes
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf).max())


def measure(ops: Ops, op: str, case: Case) -> tuple[float, float]:
    """The backend's error, and the most that is allowed."""
    got, expected = (named(getattr(Plain(each), op)(**case)) for each in (ops, Ops(ops.wide.name)))
    error = max(distance(got[name], expected[name]) for name in expected)
    return error, TOLERANCES[dtype_of(op, ops.dtype.name)]
