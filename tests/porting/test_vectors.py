"""`refimpl vectors`, read as the manual says: through the manifest alone."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from pages import ROOT
from safetensors.numpy import load_file
from wrong_ops import CASES

import refimpl
from refimpl import testing
from refimpl.backend import Ops, as_dtype
from refimpl.cli import main
from refimpl.engine.rows import FIELDS, unpack
from refimpl.reference.sampling import Rows, Rules, Timestamps

FROZEN = Path(__file__).with_name("vectors_version1")


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors") / "new"
    assert main(["vectors", "-o", str(folder)]) == 0
    return folder


def cases(folder, key, value=None):
    listed = json.loads((folder / "manifest.json").read_text())["cases"]
    found = [case for case in listed if key in case and value in (None, case[key])]
    return [(case, load_file(folder / case["file"])) for case in found]


def run(ops, case, stored):
    given, plain = {name: stored[name] for name in case["inputs"]} | case["options"], testing.Plain(ops)
    if case["op"] == "next_token":
        state = np.zeros((FIELDS + given["output_ids"].shape[1], len(given["logits"])), np.int32)
        for field, name in zip(unpack(state), Rows._fields):
            field[...] = given[name]
        given["timestamps"] = given["timestamps"] and Timestamps(*given["timestamps"])
        rules = Rules(*(given[name] for name in Rules._fields))
        return plain.next_token(given["logits"], state, rules, given["num_candidates"])
    if case["op"] == "fp8_linear":
        given["weight"] = given["weight"].astype(np.uint8)
    result = getattr(plain, case["op"])(**given)
    return result if isinstance(result, dict) else {"output": result}


def passes(case, stored, results, precision):
    return all(
        np.abs(results[name.removeprefix("expected.")] - stored[name]).max() <= allowed[precision]
        for name, allowed in case["outputs"].items()
    )


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("op", [op for op in testing.OPS if op != "sample"])
def test_the_reference_passes_in_each_precision(vectors, op, precision):
    ops = Ops()
    ops.dtype = as_dtype(precision)
    found = cases(vectors, "op", op)
    assert len(found) >= 5
    assert [c["file"] for c, stored in found if not passes(c, stored, run(ops, c, stored), precision)] == []


def test_sample_holds_the_probabilities_of_the_draws(vectors):
    for case, stored in cases(vectors, "op", "sample"):
        ids = testing.Plain(Ops()).sample(np.tile(stored["logits"], (4000, 1)), **case["options"])
        shares = np.bincount(ids, minlength=stored["logits"].size) / 4000
        assert np.abs(shares - stored["expected.output"]).max() < 0.04


@pytest.mark.parametrize("name", [name for name, (op, _) in CASES.items() if op != "sample"])
def test_a_wrong_op_fails(vectors, name, monkeypatch):
    op, plant = CASES[name]
    plant(monkeypatch)
    assert not all(passes(c, x, run(Ops(), c, x), "float32") for c, x in cases(vectors, "op", op))


def test_the_files_are_small_and_of_two_types(vectors):
    stored = [x for case in cases(vectors, "file") for x in case[1].values()]
    assert {x.dtype.name for x in stored} == {"float32", "int32"}
    assert max(path.stat().st_size for path in (vectors / "ops").iterdir()) < 250_000


def test_no_tolerance_would_pass_zeros(vectors):
    for case, stored in cases(vectors, "file"):
        for name, allowed in case["outputs"].items():
            assert max(allowed.values()) < (np.abs(stored[name]).max() or 1), case["file"]


@pytest.mark.parametrize("family", ["whisper", "voxtral", "auristream"])
def test_a_model_passes_at_its_own_precision_only(vectors, family):
    ((case, stored),) = cases(vectors, "model", family)
    head = next(name for name in case["outputs"] if name.endswith(("proj_out", "lm_head")))
    for dtype in ["float32", *refimpl.porting.steps.QUANTISED]:
        model = refimpl.load(vectors / case["checkpoint"], "cpu", dtype)
        error = np.abs(model.logits(stored["tokens"], stored.get("audio")) - stored[head]).max()
        assert error <= case["outputs"][head][dtype] < np.abs(stored[head]).max()
        assert (error <= case["outputs"][head]["float32"]) == (dtype == "float32")


def test_the_format_is_still_version_1(vectors):
    def outline(x):
        return {key: outline(value) for key, value in x.items()} if isinstance(x, dict) else type(x)

    old, new = (json.loads((folder / "manifest.json").read_text()) for folder in (FROZEN, vectors))
    assert (new["format"], new["version"]) == ("refimpl-vectors", 1) and outline(old) == outline(new)
    for case in old["cases"]:
        assert outline(case) in map(outline, new["cases"])
    assert all(passes(c, x, run(Ops(), c, x), "float32") for c, x in cases(FROZEN, "op"))


def test_a_folder_with_other_files_is_left_alone(tmp_path, capsys):
    (tmp_path / "manifest.json").write_text("{}")
    assert main(["vectors", "-o", str(tmp_path)]) == 1
    assert "new or empty" in capsys.readouterr().err and (tmp_path / "manifest.json").read_text() == "{}"


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_cpp_example_passes_with_right_ops_and_fails_with_a_wrong_one(vectors, tmp_path):
    def check(source, *folders):
        build = ["c++", "-std=c++17", "-x", "c++", "-", "-o", tmp_path / "check"]
        subprocess.run(build, input=source, text=True, check=True)
        return [subprocess.run([tmp_path / "check", f], capture_output=True, text=True) for f in folders]

    source = (ROOT / "examples" / "check_vectors.cpp").read_text()
    assert [done.returncode for done in check(source, vectors, FROZEN, tmp_path)] == [0, 0, 2]
    tanh = source.replace(
        "std::erf(x / std::sqrt(2.0f))", "std::tanh(0.7978846f * (x + 0.044715f * x * x * x))"
    )
    (done,) = check(tanh, vectors)
    assert done.returncode == 1 and "FAIL ops/gelu" in done.stdout and "softmax" not in done.stdout
