"""Mistakes planted in the reference's ops and weights, by other code than the one that names them."""

import numpy as np
import pytest

import refimpl
from refimpl.porting import diagnose, measure, steps
from refimpl.reference import mel
from refimpl.reference.ops import ArrayOps
from refimpl.reference.weights import LayerNorm

E, D, L = "model.encoder.layers", "model.decoder.layers", "model.language_model.layers"


def edited(tree, name, change):
    """The weights, with the record of that name changed."""
    if not isinstance(tree, tuple):
        return tree
    if getattr(tree, "name", None) == name or name in dict(getattr(tree, "parts", ())):
        return change(tree)
    items = [edited(item, name, change) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)


def weights(name, change):
    return lambda patch, model: patch.setattr(model, "weights", edited(model.weights, name, change))


def code(module, name, wrong):
    """`wrong` takes the right function, then its arguments."""
    right = getattr(module, name)
    return lambda patch, _: patch.setattr(module, name, lambda *args: wrong(right, *args))


def tanh(patch, _):
    def gelu(_, x):
        return x / 2 * (1 + np.tanh(0.7978845608 * x * (1 + 0.044715 * x * x)))

    patch.setattr(ArrayOps, "gelu", gelu)


def scores_times(factor):
    return code(ArrayOps, "attention_scores", lambda right, *args: right(*args) * factor)


def interleaved(_, __, x, inv_freq, pos):
    z = (x[..., ::2] + 1j * x[..., 1::2]) * np.exp(1j * pos[:, :, None, None].astype(x.dtype) * inv_freq)
    return np.stack([z.real, z.imag], axis=-1).reshape(x.shape)


def table(index, value):
    return code(
        mel, "tables", lambda right, *args: [value if i == index else t for i, t in enumerate(right(*args))]
    )


def htk(bins):
    hz = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 8000 / 700), bins + 2) / 2595) - 1)
    return np.stack([np.interp(40 * np.arange(201), hz[i : i + 3], [0, 1, 0]) for i in range(bins)], axis=1)


def floor_by_chunk(right, o, log, _):
    return right(o, log, log.reshape(2, -1).max(axis=1).repeat(3000)[None, :, None])


no_bias = weights(f"{D}.1.fc1", lambda w: w._replace(bias=None))
no_mask = code(ArrayOps, "attention_scores", lambda right, o, q, kv, pos: right(o, q, kv, None))
flipped = weights(
    "model.encoder.conv2", lambda w: w._replace(weight=w.weight.reshape(128, 3, -1)[:, ::-1].reshape(128, -1))
)
reverse = weights("h.1.attn", lambda w: w._replace(inv_freq=-w.inv_freq))
uncentred = code(mel, "centre", lambda _, __, x: np.pad(x, ((0, 0), (0, 400))))
CASES = [  # the cause, the case, how to plant it, and the first tensor that it reaches
    ("tanh GELU", "whisper", tanh, "model.encoder.conv1.gelu"),
    (
        "ReLU for GELU",
        "whisper",
        code(ArrayOps, "gelu", lambda _, o, x: o.relu(x)),
        "model.encoder.conv1.gelu",
    ),
    ("GELU for SiLU", "auristream", code(ArrayOps, "silu", lambda _, o, x: o.gelu(x)), "h.0.mlp.gelu"),
    ("flipped kernel", "whisper", flipped, "model.encoder.conv2"),
    ("missing attention scale", "text", scores_times(32**0.5), f"{L}.0.self_attn.context"),
    ("doubled attention scale", "whisper", scores_times(1 / 8), f"{E}.0.self_attn.context"),
    ("wrong attention scale", "auristream", scores_times(0.7), "h.0.attn.context"),
    ("missing bias", "whisper", no_bias, f"{D}.1.fc1"),
    (
        "transposed weight",
        "auristream",
        weights("h.1.attn.c_proj", lambda w: w._replace(weight=w.weight.T)),
        "h.1.attn.c_proj",
    ),
    ("wrong epsilon", "auristream", weights("h.0.norm1", lambda w: w._replace(eps=1e-5)), "h.0.norm1"),
    ("wrong epsilon", "auristream", weights("ln_f", lambda w: w._replace(eps=0.03)), "ln_f"),
    (
        "LayerNorm for RMSNorm",
        "auristream",
        weights("h.1.norm2", lambda w: LayerNorm(w.gain, 0 * w.gain, 1e-5, w.name)),
        "h.1.norm2",
    ),
    ("RoPE pairing", "text", code(ArrayOps, "rope", interleaved), f"{L}.0.self_attn.q_rot"),
    ("RoPE sign", "auristream", reverse, "h.1.attn.q_rot"),
    (
        "RoPE base",
        "text",
        weights(f"{L}.1.self_attn", lambda w: w._replace(inv_freq=w.inv_freq**0.5)),
        f"{L}.1.self_attn.q_rot",
    ),
    ("missing causal mask", "auristream", no_mask, "h.0.attn.context"),
    (
        "wrong key-head grouping",
        "text",
        code(
            ArrayOps,
            "repeat_kv",
            lambda right, o, x, *rest: right(o, np.tile(x, (1, 1, rest[1] // x.shape[2], 1)), *rest),
        ),
        f"{L}.0.self_attn.context",
    ),
    (
        "swapped gate and up",
        "text",
        weights(f"{L}.1.mlp.up_proj", lambda w: w._replace(weight=np.roll(w.weight, 160, 0))),
        f"{L}.1.mlp.gate_proj",
    ),
    ("uncentred frames", "whisper", uncentred, "mel.frames"),
    ("symmetric window", "voxtral", table(0, np.hanning(400).astype("f4")), "mel.windowed"),
    ("HTK mel scale", "whisper", table(2, htk(80).astype("f4")), "mel.energies"),
    ("per-chunk mel floor", "two chunks", code(mel, "normalise", floor_by_chunk), "mel"),
]


@pytest.fixture
def faulty(models, inputs, run):
    def trace(case, plant, **options):
        model = models[inputs[case][0]]
        with pytest.MonkeyPatch.context() as patch:
            plant(patch, model)
            return run(case, **options), model

    return trace


@pytest.mark.parametrize(("cause", "case", "plant", "first"), CASES, ids=[case[0] for case in CASES])
def test_a_mistake_is_placed_and_named(faulty, cause, case, plant, first):
    dump, model = faulty(case, plant)
    order = list(dump)
    report = refimpl.compare(
        {name: dump[name] for name in order[: order.index(first) + 1] + order[-2:]}, model
    )
    assert (report.ok, report.first, report.cause) == (False, first, cause)

    blocks = [name for name in order if name.split(".")[-1].isdecimal() or name == "ln_f"]
    after = next(name for name in order[order.index(first) :] if name in blocks)
    report = refimpl.compare(
        {
            name: dump[name]
            for name in blocks[: blocks.index(after) + 1] + order[-2:]
            if name in blocks or name in ("audio", "tokens")
        },
        model,
    )
    assert (report.first, report.cause) == (after, cause)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_keys_padded_to_1536_with_no_mask(faulty, precision):
    """As in whisper.cpp's flash attention: 36 more keys score 0, take their share, and add no value."""

    def plant(patch, model):
        def softmax(_, scores):
            e = np.exp(scores.astype("f8"))
            return (e / (e.sum(-1, keepdims=True) + 36 * (scores.shape[-1] == 1500))).astype("f4")

        patch.setattr(steps, "softmax", softmax)

    only = ["*encoder.layers.0.input", "*encoder.layers.0.self_attn"]
    report = refimpl.compare(*faulty("whisper", plant, precision=precision, only=only))
    assert (report.ok, report.cause) == (False, "unmasked key padding")


def test_sinusoids_computed_in_float32_and_stored_in_float16(faulty, models, monkeypatch):
    only = "*encoder.layers.0.self_attn_layer_norm"
    angles = np.arange(1500, dtype="f4")[:, None] * np.exp(
        np.float32(-np.log(1e4) / 63) * np.arange(64, dtype="f4")
    )
    table, name = np.concatenate([np.sin(angles), np.cos(angles)], axis=1), "model.encoder.embed_positions"
    weights(name, lambda w: w._replace(weight=table.astype("f2").astype("f4")))(
        monkeypatch, models["whisper"]
    )
    report = refimpl.compare(*faulty("whisper", weights(name, lambda w: w._replace(weight=table)), only=only))
    assert (report.ok, report.cause) == (False, "computed sinusoids")


def test_one_mistake_fails_one_row(faulty):
    report = refimpl.compare(*faulty("whisper", no_bias))
    assert [row.name for row in report.rows if not row.ok] == [f"{D}.1.fc1"]


def test_an_offset_of_queries_and_keys_shows_only_in_them(faulty):
    dump, model = faulty(
        "text", code(ArrayOps, "rope", lambda right, o, x, inv_freq, pos: right(o, x, inv_freq, pos + 3))
    )
    report = refimpl.compare(dump, model)
    assert (report.first, report.cause) == (f"{L}.0.self_attn.q_rot", "RoPE offset")
    assert "+3" in report.detail
    assert refimpl.compare({name: x for name, x in dump.items() if "_rot" not in name}, model).ok


@pytest.mark.parametrize(
    ("cause", "case", "plant"),
    [
        ("tanh GELU", "whisper", tanh),
        ("RoPE sign", "auristream", reverse),
        ("uncentred frames", "whisper", uncentred),
    ],
)
def test_logits_alone_are_enough(faulty, cause, case, plant):
    assert refimpl.compare(*faulty(case, plant, only="logits")).cause == cause


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_mistakes_stand_out_of_16_bit_noise(faulty, precision):
    report = refimpl.compare(*faulty("text", scores_times(32**0.5), precision=precision, only="*layers.?"))
    assert (report.precision, report.first, report.cause) == (precision, f"{L}.0", "missing attention scale")


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_mistakes_stand_out_of_8_bit_noise(faulty, precision):
    dump, model = faulty("auristream", reverse, precision=precision, only=["h.?", "h.?.attn"])
    report = refimpl.compare(dump, model, precision=precision)
    assert (report.first, report.cause) == ("h.1.attn", "RoPE sign")


def test_frequencies_cast_to_16_bits_are_allowed_and_hide_nothing(faulty):
    def cast(right, o, x, inv_freq, pos):
        return right(o, x, inv_freq.astype("f2").astype("f4"), pos)

    dump, model = faulty("voxtral", code(ArrayOps, "rope", cast), precision="float16", only="*language*")
    dump[f"{L}.1.mlp.up_proj"] = dump[f"{L}.1.mlp.gate_proj"]
    report = refimpl.compare(dump, model)
    assert report.first == f"{L}.1.mlp.up_proj"
    assert "frequencies are rounded to float16" in report.notes[0]


def test_an_epsilon_under_the_tolerance_is_found(faulty):
    report = refimpl.compare(
        *faulty("auristream", weights("ln_f", lambda w: w._replace(eps=1e-5)), only=["h.1", "ln_f"])
    )
    assert (report.first, report.cause) == ("ln_f", "wrong epsilon")


def test_overflow_is_named_whether_or_not_values_stay_finite(models, run, monkeypatch):
    model = models["auristream"]
    monkeypatch.setattr(
        model, "weights", edited(model.weights, "wte", lambda w: w._replace(weight=300 * w.weight))
    )
    dump = run("auristream", precision="float16")
    assert refimpl.compare(dump, model).ok
    x, gain = dump["wte"], model.weights.blocks[0].attention.norm.gain.astype("f2")
    with np.errstate(over="ignore"):
        dump["h.0.norm1"] = x / np.sqrt((x * x).mean(-1, keepdims=True)) * gain
    assert np.isfinite(dump["h.0.norm1"]).all()
    report = refimpl.compare(dump, model)
    assert (report.first, report.cause) == ("h.0.norm1", "fp16 overflow")

    monkeypatch.setattr(
        model, "weights", edited(model.weights, "h.0.mlp.c_fc", lambda w: w._replace(weight=1e5 * w.weight))
    )
    with np.errstate(over="ignore"):
        report = refimpl.compare(run("auristream", precision="float16"), model)
    assert (report.first, report.cause) == ("h.0.mlp.c_fc", "fp16 overflow")
    assert "h.0.mlp.c_fc reaches" in report.detail


def test_an_unknown_mistake_gets_no_name(traces, models):
    dump = dict(traces["auristream"])
    dump["h.1.mlp.c_fc"] = np.roll(dump["h.1.mlp.c_fc"], 1, axis=1)
    report = refimpl.compare(dump, models["auristream"])
    assert (report.first, report.cause, report.detail) == ("h.1.mlp.c_fc", None, "No known mistake fits.")


def test_a_search_that_stops_early_says_so(faulty, monkeypatch):
    monkeypatch.setattr(diagnose, "WORK", 0)
    monkeypatch.setattr(diagnose, "PASSES", 0)
    dump, model = faulty("auristream", reverse, only="logits")
    assert "--exhaustive" in refimpl.compare(dump, model).detail
    assert refimpl.compare(dump, model, exhaustive=True).cause == "RoPE sign"


def test_noise_that_is_small_by_luck_is_drawn_again(run, models, monkeypatch):
    judged = measure.Measurement.judged
    monkeypatch.setattr(measure.Measurement, "judged", lambda *args: judged(*args[:-1], args[-1] / 10))
    dump = run("auristream", precision="bfloat16", only="logits")
    (row,) = refimpl.compare(dump, models["auristream"]).rows
    assert row.ok and row.error / 2 < row.noise < 2 * row.error
