"""Each kernel against the reference op."""

from functools import partial

import numpy as np
import pytest

from refimpl import diagnosis
from refimpl.reference.sampling import Rules
from refimpl.registry import open_backend

HALVES = ["float16", "bfloat16"]


def assert_close(ops, case):
    finding = diagnosis.check(ops, "", case)
    assert finding.ok, finding


def without_fallback(dtype, monkeypatch):
    ops = open_backend("cuda", dtype)
    monkeypatch.setattr(type(ops), "reference", property(lambda _: pytest.fail("a reference op was used")))
    return ops


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", diagnosis.CASES)
def test_kernel_agrees_with_the_reference(name, dtype, monkeypatch):
    assert_close(without_fallback(dtype, monkeypatch), diagnosis.CASES[name])


@pytest.mark.parametrize(("arch", "processors"), [(90, 1), (90, 132), (80, 1), (75, 132)])
@pytest.mark.parametrize("name", [name for name in diagnosis.CASES if "head" in name or "1 row" in name])
def test_every_shape_of_launch(name, arch, processors, monkeypatch):
    """A newer card also runs the code written for older ones."""
    ops = without_fallback("float16", monkeypatch)
    if arch == 90 != ops.device.arch or arch > ops.device.arch:
        pytest.skip("this card cannot run that code")
    ops.device.arch, ops.device.processors = arch, processors
    assert_close(ops, diagnosis.CASES[name])


@pytest.mark.parametrize("past", [0, 1, 127, 128, 129, 255, 256])
def test_decode_attention_at_the_edges_of_a_split(past):
    assert_close(open_backend("cuda"), partial(diagnosis.self_attention, queries=1, past=past, size=64))


@pytest.mark.parametrize("queries", [2, 5, 63, 64, 65, 129])
def test_prefill_at_the_edges_of_a_tile(queries):
    assert_close(open_backend("cuda"), partial(diagnosis.self_attention, queries=queries, past=64, size=64))


@pytest.mark.parametrize(
    "rules",
    [
        Rules(top_k=1),
        Rules(top_k=1300),
        Rules(top_p=0.0),
        Rules(top_p=0.2),
        Rules(suppress=tuple(range(1297)), top_k=9),
    ],
)
def test_filters_at_their_limits(rules):
    assert_close(open_backend("cuda"), partial(diagnosis.next_token, rules=rules, temperature=3.0))


@pytest.mark.parametrize("rules", [Rules(top_k=3), Rules(top_p=0.01), Rules(top_k=100, top_p=0.5)])
def test_filters_treat_ties_as_the_reference_does(rules):
    def tied(ops, draw):
        draw.rng = type(
            "Whole", (), {"normal": lambda _, *args, rng=draw.rng: rng.integers(0, 4, args[-1])}
        )()
        return diagnosis.next_token(ops, draw, rules, temperature=1.0)

    assert_close(open_backend("cuda"), tied)


@pytest.mark.parametrize(
    "case",
    [
        partial(diagnosis.linear, rows=3, inputs=20, act="gelu", norm="layer"),
        partial(diagnosis.linear, rows=3, inputs=40, int8=True),
        partial(diagnosis.self_attention, queries=1, past=9, size=24),
        partial(diagnosis.cross_attention, queries=9, keys=9, size=144),
    ],
)
def test_uncovered_shapes_use_the_reference(case):
    assert_close(open_backend("cuda"), case)


def test_a_step_with_a_reference_op_runs_without_a_graph():
    def case(ops, draw):
        x, w = draw.normal(2, 20), draw.matrix(5, 20)
        step = ops.capture_graph(lambda: ops.linear(x, w))
        x[...] = draw.normal(2, 20)
        return [step()]

    assert_close(open_backend("cuda"), case)


def test_norms_survive_outliers_whose_squares_overflow_float16():
    def case(ops, draw):
        x, norm, w = draw.normal(3, 1280, spread=30), draw.norm("layer", 1280), draw.matrix(48, 1280)
        x[:, 7], norm.gain[7] = 60000, 4
        return [ops.norm(x, norm), ops.norm_linear(x, norm, w)]

    assert_close(open_backend("cuda", "float16"), case)


def test_the_check_notices_a_wrong_kernel(monkeypatch):
    ops = open_backend("cuda")
    monkeypatch.setattr(ops, "embed", lambda *args, embed=ops.embed: embed(*args) * np.float16(1.01))
    assert not diagnosis.check(ops, "", diagnosis.embed).ok
