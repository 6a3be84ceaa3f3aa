"""Each kernel against the reference op."""

import numpy as np
import pytest

from refimpl.reference.ops import ArrayOps
from refimpl.reference.quantization import quantize
from refimpl.reference.sampling import Rules
from refimpl.registry import open_backend
from refimpl.testing import Plain, doctor

HALVES = ["float16", "bfloat16"]
CHECKS = {doctor.title(op, pinned): (op, pinned) for op, pinned in doctor.CHECKS}


def check_case(ops, op, case=None, **pinned):
    """`pinned` fixes the choices of the op's builder in refimpl/testing/cases.py."""
    error, allowed = doctor.measure(ops, op, case or doctor.case_for(ops, op, **pinned))
    assert error <= allowed


def without_fallback(dtype, monkeypatch):
    ops = open_backend("cuda", dtype)
    monkeypatch.setattr(type(ops), "reference", property(lambda _: pytest.fail("a reference op was used")))
    return ops


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("op", "pinned"), CHECKS.values(), ids=CHECKS)
def test_kernel_agrees_with_the_reference(op, pinned, dtype, monkeypatch):
    check_case(without_fallback(dtype, monkeypatch), op, **pinned)


@pytest.mark.parametrize(("arch", "processors"), [(90, 2), (90, 132), (80, 1), (75, 132)])
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in CHECKS
        if any(word in name for word in ("attend", "keys=200", "length=1 ", "length=530"))
    ],
)
def test_every_shape_of_launch(name, arch, processors, monkeypatch):
    """A newer card also runs the code written for older ones."""
    ops, (op, pinned) = without_fallback("float16", monkeypatch), CHECKS[name]
    if arch == 90 != ops.device.arch or arch > ops.device.arch:
        pytest.skip("this card cannot run that code")
    ops.device.arch, ops.device.processors = arch, processors
    check_case(ops, op, **pinned)


@pytest.mark.parametrize("arch", [89, 90])
@pytest.mark.parametrize(
    ("op", "pinned"),
    doctor.FP8_CHECKS + [check for check in doctor.CHECKS if check[0] == "attend_to_encoder"],
)
def test_fp8_with_scales_in_cublas_and_after_it(op, pinned, arch, emulated, monkeypatch):
    if not emulated and open_backend("cuda").device.arch < 89:
        pytest.skip("this card has no fp8")
    ops = without_fallback("fp8", monkeypatch)
    if emulated:
        ops.device.arch = arch
    check_case(ops, op, **pinned)


@pytest.mark.parametrize(("keys", "batch"), [(1, 1), (15, 9), (16, 2), (17, 2), (1500, 1), (33, 70)])
def test_attention_to_the_encoder_at_the_edges_of_its_tiles(keys, batch, monkeypatch):
    check_case(
        without_fallback("float16", monkeypatch),
        "attend_to_encoder",
        length=1,
        heads=2,
        keys=keys,
        batch=batch,
    )


def test_attention_to_the_encoder_rescales_when_a_late_key_stands_out():
    ops = open_backend("cuda", "float16")
    ops.device.processors = 1  # so that one block takes all the keys
    case = doctor.case_for(ops, "attend_to_encoder", length=1, heads=2, keys=200, batch=1)
    case["states"][:, :100] /= 8
    case["states"][:, 170] *= 8
    check_case(ops, "attend_to_encoder", case)


@pytest.mark.parametrize("past", [0, 1, 127, 128, 129, 255, 256])
def test_decode_attention_at_the_edges_of_a_split(past):
    check_case(open_backend("cuda"), "attend", length=1, past=past)


@pytest.mark.parametrize("length", [2, 5, 63, 64, 65, 129, 193])
def test_prefill_at_the_edges_of_a_tile(length):
    check_case(open_backend("cuda"), "attend", length=length, past=64)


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
    check_case(open_backend("cuda"), "next_token", rules=rules)


@pytest.mark.parametrize("rules", [Rules(top_k=3), Rules(top_p=0.01), Rules(top_k=100, top_p=0.5)])
def test_filters_treat_ties_as_the_reference_does(rules):
    logits = np.random.default_rng(0).integers(0, 4, (21, 1300)).astype("float32")
    check_case(open_backend("cuda"), "next_token", logits=logits, rules=rules)


@pytest.mark.parametrize(
    ("op", "pinned"),
    [
        ("norm_linear", {"length": 3, "width": 20, "act": "gelu", "shift": True}),
        ("fused_linear", {"length": 3, "width": 40, "act": None, "storage": "int8"}),
        ("attend", {"length": 1, "past": 9, "size": 24}),
        ("cross_attention", {"length": 9, "keys": 9, "size": 144}),
        ("capture_graph", {"length": 2, "width": 20, "outputs": 20}),  # it runs without a graph
    ],
)
def test_uncovered_shapes_use_the_reference(op, pinned):
    check_case(open_backend("cuda"), op, **pinned)


@pytest.mark.parametrize("op", ["layer_norm", "norm_linear"])
def test_norms_survive_outliers_whose_squares_overflow_float16(op):
    ops, more = open_backend("cuda", "float16"), {"act": None, "shift": True} if op == "norm_linear" else {}
    case = doctor.case_for(ops, op, length=3, width=1280, **more)
    case["x"] = np.random.default_rng(0).normal(0, 30, case["x"].shape).astype("float16")
    case["x"][..., 7], case["gain"][7] = 60000, 4
    check_case(ops, op, case)


def test_the_check_notices_a_wrong_kernel(monkeypatch):
    ops = open_backend("cuda")
    monkeypatch.setattr(ops, "embed", lambda *args, embed=ops.embed: embed(*args) * np.float16(1.01))
    with pytest.raises(AssertionError):
        check_case(ops, "embed")


@pytest.mark.parametrize(("op", "dtype"), [("fused_linear", "bfloat16"), ("fp8_linear", "fp8")])
@pytest.mark.parametrize(("act", "residual"), [(None, True), ("gelu", False)])
def test_hoppers_matmul_in_all_its_forms(op, dtype, act, residual):
    if not open_backend("cuda").on_hopper:
        pytest.skip("needs Hopper")
    ops = open_backend("cuda", dtype)
    ops.always_hopper_matmul, ops.device.processors = True, 4
    check_case(ops, op, length=520, width=144, outputs=272, act=act, residual=residual)
    assert any(key[0] == "hopper_matmul" for key in ops.kernels)


def test_token_frames_break_ties_as_the_host_does():
    ops = open_backend("cuda")
    case = doctor.case_for(ops, "token_frames")
    case["attention"][0, 10:20, 100:] = 0
    check_case(ops, "token_frames", case)


def test_an_fp8_mlp_is_the_same_with_its_activation_left_to_the_second_matmul(emulated):
    if not emulated and open_backend("cuda").device.arch < 89:
        pytest.skip("this card has no fp8")
    ops, rng = open_backend("cuda", "fp8"), np.random.default_rng(0)
    with ops.active():
        plain = Plain(ops)
        up, down = (
            plain.matrix(bits, rng.normal(size=len(bits)), scale)
            for bits, scale in (
                quantize(np, rng.normal(0, 0.1, shape), "fp8") for shape in [(320, 96), (96, 320)]
            )
        )
        given = (
            plain.put(rng.normal(size=(1, 9, 96))),
            plain.norm(np.ones(96), np.zeros(96)),
            up,
            "gelu",
            down,
        )
        got, expected = plain.get(ops.feed_forward(*given)), plain.get(ArrayOps.feed_forward(ops, *given))
    assert np.array_equal(got, expected)
