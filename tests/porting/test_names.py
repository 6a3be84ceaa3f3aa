"""Other implementations' names, rename tables, and what a pass must cover."""

import json
import re

import numpy as np
import pytest

import refimpl
from refimpl import InputError
from refimpl.cli import main

E, D, L = "model.encoder.layers", "model.decoder.layers", "model.language_model.layers"


def pick(trace, names):
    """`names` goes from the port's name to ours."""
    inputs = {name: trace[name] for name in ("audio", "tokens") if name in trace}
    return inputs | {theirs: trace[ours] for theirs, ours in names.items()}


def heads_first(x, heads):
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


OPENAI = {
    "encoder.conv1": "model.encoder.conv1",
    "encoder.blocks.0.attn_ln": f"{E}.0.self_attn_layer_norm",
    "encoder.blocks.0.attn.query": f"{E}.0.self_attn.q_proj",
    "encoder.blocks.0.attn.out": f"{E}.0.self_attn.out_proj",
    "encoder.blocks.0.attn": f"{E}.0.self_attn",
    "encoder.blocks.1.mlp_ln": f"{E}.1.final_layer_norm",
    "encoder.blocks.1.mlp.0": f"{E}.1.fc1",
    "encoder.blocks.1.mlp.1": f"{E}.1.activation_fn",
    "encoder.blocks.1.mlp.2": f"{E}.1.fc2",
    "encoder.blocks.1.mlp": f"{E}.1.fc2",
    "encoder.ln_post": "model.encoder.layer_norm",
    "decoder.token_embedding": "model.decoder.embed_tokens",
    "decoder.blocks.0.cross_attn_ln": f"{D}.0.encoder_attn_layer_norm",
    "decoder.blocks.0.cross_attn.key": f"{D}.0.encoder_attn.k_proj",
    "decoder.blocks.0.cross_attn.value": f"{D}.0.encoder_attn.v_proj",
    "decoder.ln": "model.decoder.layer_norm",
    "decoder": "proj_out",
}
MLX_AND_CANDLE = {
    "decoder.blocks.0.mlp1": f"{D}.0.fc1",
    "decoder.blocks.0.mlp2": f"{D}.0.fc2",
    "decoder.blocks.1.mlp_linear1": f"{D}.1.fc1",
    "decoder.blocks.1.mlp_linear2": f"{D}.1.fc2",
    "decoder": "model.decoder",
    "decoder.final_linear": "proj_out",
}
CANDLE_VOXTRAL = {
    "language_model.wte": "model.language_model.embed_tokens",
    "language_model.blocks.0.rms_1": f"{L}.0.input_layernorm",
    "language_model.blocks.0.attn.o_proj": f"{L}.0.self_attn.o_proj",
    "language_model.blocks.1.rms_2": f"{L}.1.post_attention_layernorm",
    "language_model.blocks.1.mlp.c_fc1": f"{L}.1.mlp.gate_proj",
    "language_model.blocks.1.mlp.c_fc2": f"{L}.1.mlp.up_proj",
    "language_model.blocks.1.mlp.c_proj": f"{L}.1.mlp.down_proj",
    "language_model.ln_f": "model.language_model.norm",
}
ONNX = {"encoder_last_hidden_state": "model.encoder", "last_hidden_state": "model.encoder"}


@pytest.mark.parametrize(
    ("case", "family", "names"),
    [
        ("whisper", "whisper", OPENAI | ONNX),
        ("whisper", "whisper", MLX_AND_CANDLE | {"last_hidden_state": "model.decoder"}),
        ("text", "voxtral", CANDLE_VOXTRAL),
    ],
)
def test_known_spellings_need_no_glue(traces, models, case, family, names):
    report = refimpl.compare(pick(traces[case], names), models[family])
    assert report.ok and {row.name for row in report.rows} == set(names)


def test_an_onnx_kv_cache(traces, models):
    dump = pick(traces["whisper"], {})
    for theirs, ours in {"decoder.key": "self_attn.k_proj", "encoder.value": "encoder_attn.v_proj"}.items():
        dump[f"present.1.{theirs}"] = heads_first(traces["whisper"][f"{D}.1.{ours}"], 2)
    assert [row.ok for row in refimpl.compare(dump, models["whisper"]).rows] == [True, True]
    dump = pick(traces["text"], {"present.1.key": f"{L}.1.self_attn.k_rot"})
    dump["present.1.value"] = heads_first(traces["text"][f"{L}.1.self_attn.v_proj"], 2)
    assert [row.ok for row in refimpl.compare(dump, models["voxtral"]).rows] == [True, True]


def test_unknown_tensors_beside_an_unchecked_part_do_not_pass(traces, models):
    dump = pick(traces["whisper"], {"encoder": "model.encoder"})
    report = refimpl.compare(dump, models["whisper"])
    assert report.ok and list(report.coverage.items()) == [
        ("mel", "checked"),
        ("encoder", "checked"),
        ("decoder", "not checked"),
        ("head", "not checked"),
    ]
    dump["output"] = -traces["whisper"]["proj_out"]
    report = refimpl.compare(dump, models["whisper"])
    assert (report.ok, report.first, report.proposed) == (False, None, {"output": "proj_out"})
    assert "No verdict" in str(report) and not report.to_dict()["ok"]
    assert refimpl.compare(dump, models["whisper"], rename={"output": None}).ok


@pytest.mark.parametrize(
    ("case", "family", "name", "states"),
    [
        ("text", "voxtral", "lm_head", ["not run"] * 3 + ["checked"] * 2),
        ("text", "voxtral", f"{L}.1.mlp.up_proj", ["not run"] * 3 + ["partly checked", "not checked"]),
        ("voxtral", "voxtral", "lm_head", ["checked"] * 5),
        (
            "whisper",
            "whisper",
            "model.decoder.embed_tokens",
            ["not checked"] * 2 + ["partly checked", "not checked"],
        ),
        ("auristream", "auristream", "lm_head", ["checked", "checked", "not checked"]),
        ("auristream", "auristream", "future_heads.0", ["checked", "not checked", "partly checked"]),
    ],
)
def test_coverage(traces, models, case, family, name, states):
    report = refimpl.compare(pick(traces[case], {name: name}) | {"other": np.ones(3)}, models[family])
    assert list(report.coverage.values()) == states
    assert report.ok == (set(states) <= {"checked", "not run"})


def test_modules_with_no_tensor_of_ours_do_not_count_as_unknown(traces, models):
    dump = pick(traces["auristream"], {"drop": "h.0.input", "h.0.mlp.dropout": "h.0.mlp"})
    report = refimpl.compare(dump | {"h.0.attn.rotary": np.ones(3)}, models["auristream"])
    assert (report.ok, report.unknown, len(report.rows)) == (True, [], 2)


def test_a_table_is_proposed_from_shapes_and_values(traces, models):
    trace = traces["whisper"]
    names = {"a": f"{E}.1.self_attn.k_proj", "b": f"{D}.0", "c": f"{D}.1", "d": "model.encoder.conv2"}
    dump = pick(trace, names) | {"e": trace["proj_out"][0, -1], "f": np.ones_like(trace[f"{D}.0"])}
    dump["d"], dump["c"] = dump["d"][0].T, 1.01 * dump["c"]
    report = refimpl.compare(dump, models["whisper"])
    assert (report.ok, report.rows, report.proposed) == (False, [], names | {"e": "proj_out"})
    assert refimpl.compare(dump, models["whisper"], rename=report.proposed | {"c": None}).ok


def test_a_table_may_rename_words_and_inputs(traces, models):
    trace = traces["auristream"]
    dump = {"ids": trace["tokens"], "0": trace["wte"]} | {
        f"net.{n}.ffn.up": trace[f"h.{n}.mlp.c_fc"] for n in "01"
    }
    table = {"ids": "tokens", "0": "wte", "net": "h", "ffn.up": "mlp.c_fc", "up": "nothing"}
    report = refimpl.compare(dump, models["auristream"], rename=table)
    assert report.ok and [row.name for row in report.rows] == ["0", "net.0.ffn.up", "net.1.ffn.up"]
    with pytest.raises(InputError, match="rename"):
        refimpl.compare(dump, models["auristream"], rename={"ids": 3})


def test_the_printed_table_works_and_names_stay_text(traces, golden, tmp_path, capsys):
    np.savez(tmp_path / "port.npz", **pick(traces["auristream"], {"\x1b[2J\nout": "lm_head"}))
    command = ["compare", str(tmp_path / "port.npz"), "--model", str(golden / "auristream" / "checkpoint")]
    assert main(command) == 2
    shown = capsys.readouterr().out
    (tmp_path / "names.json").write_text(table := re.search(r"\{.*\}", shown)[0])
    assert json.loads(table) == {"\x1b[2J\nout": "lm_head"}
    assert main([*command, "--rename", str(tmp_path / "names.json")]) == 0
    assert "\x1b" not in shown + capsys.readouterr().out
