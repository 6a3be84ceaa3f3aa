import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import refimpl
from refimpl import InputError


def close(x, y):
    return x.shape == y.shape and np.linalg.norm(x - y) <= 1e-5 * np.linalg.norm(y)


def test_names_and_values_are_those_of_transformers_hooks(golden, models):
    stored = load_file(golden / "whisper" / "random.safetensors")
    trace = refimpl.trace(models["whisper"], stored["audio"], stored["tokens"])
    rows = {1500: stored["positions"], 3000: stored["frames"]}
    names = [name for name in stored if name.startswith(("model.", "mel", "proj_out"))]
    assert len(names) > 50
    for name in names:
        x = trace[name][0].T if "conv" in name or name == "mel" else trace[name][0]
        assert close(x[rows.get(len(x), slice(None))], stored[name]), name


@pytest.mark.parametrize("case", ["whisper", "voxtral", "text", "auristream"])
def test_the_traced_run_is_the_models_own(traces, models, inputs, case):
    family, audio, tokens = inputs[case]
    logits = traces[case]["proj_out" if case == "whisper" else "lm_head"][0]
    assert close(logits, models[family].logits(tokens, audio))


def test_shapes_are_upstreams(traces):
    voxtral, auristream = traces["voxtral"], traces["auristream"]
    assert voxtral["mel"].shape == (1, 128, 3000)
    assert voxtral["model.multi_modal_projector"].shape == (375, 96)
    assert voxtral["model.language_model.layers.1.self_attn.k_rot"].shape == (1, 2, 398, 32)
    assert auristream["h.0.attn.q"].shape == auristream["h.0.attn.q_rot"].shape == (1, 20, 2, 80)
    assert auristream["future_heads.1"].shape == (1, 18, 64)


def test_the_file_is_ordinary_safetensors(run, tmp_path):
    trace = run(
        "text", output=tmp_path / "t.safetensors", only=["language_model.model.layers.1.mlp.*_proj", "logits"]
    )
    with safe_open(tmp_path / "t.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "refimpl-trace", "version": "1"}
        assert len(file.keys()) == len(trace) == 5
        assert all(np.array_equal(file.get_tensor(name), x) for name, x in trace.items())


def test_a_stored_trace_of_version_1_still_opens(models):
    report = refimpl.compare(Path(__file__).with_name("version1.safetensors"), models["auristream"])
    assert report.ok and [row.name for row in report.rows] == ["h.0.attn.q_rot", "h.0", "lm_head"]


def test_tokens_have_defaults(models, inputs):
    audio = inputs["whisper"][1]
    tokens = refimpl.trace(models["whisper"], audio, only="logits")["tokens"].tolist()
    assert tokens == [1, *models["whisper"].generate([1], audio, 16).tokens]
    assert refimpl.trace(models["voxtral"], audio, only="mel")["tokens"].tolist() == [
        1,
        3,
        25,
        *[24] * 375,
        4,
        34,
    ]


def test_a_model_loaded_with_coarse_weights_is_read_again(golden, traces):
    assert refimpl.compare(
        traces["auristream"], refimpl.load(golden / "auristream" / "checkpoint", "numpy", "int8")
    ).ok


def test_memory_holds_one_stage_not_the_trace(models, monkeypatch):
    model = models["auristream"]
    blocks = [
        refimpl.load(model.folder, "numpy").weights.blocks[0]._replace(name=f"h.{i}") for i in range(12)
    ]
    monkeypatch.setattr(model, "weights", model.weights._replace(blocks=blocks))
    tracemalloc.start()
    trace = refimpl.trace(model, tokens=[7] * 500)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * trace["h.11"].nbytes  # each block writes 22 times as much


def test_a_run_too_large_for_memory_is_refused(run, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda _: 1000)
    with pytest.raises(InputError, match="shorter clip"):
        run("whisper")


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("whisper", {"tokens": [1]}, "needs audio"),
        ("auristream", {}, "needs tokens"),
        ("auristream", {"audio": np.zeros(9), "tokens": [1]}, "not audio"),
        ("auristream", {"tokens": [1], "only": "nothing*"}, "no tensor matches"),
        ("auristream", {"tokens": [1], "precision": "int4"}, "unknown precision"),
        ("auristream", {"tokens": [[1], [1, 2]]}, "one length"),
        ("voxtral", {"tokens": [1, 24]}, "no audio"),
        ("voxtral", {"audio": np.zeros(9), "tokens": [1, 2]}, "needs 375 placeholders"),
    ],
)
def test_a_refused_trace_leaves_no_file(models, tmp_path, family, options, message):
    with pytest.raises(InputError, match=message):
        refimpl.trace(models[family], output=tmp_path / "t.safetensors", **options)
    assert not list(tmp_path.iterdir())
