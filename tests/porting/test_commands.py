import json
import re
import shlex
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from refimpl.cli import main


@pytest.fixture
def command(golden, tmp_path, monkeypatch, capsys):
    """Runs a command on the tiny AuriStream. Gives the status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        return main(
            [*line.split(), "--model", str(golden / "auristream" / "checkpoint")]
        ), *capsys.readouterr()

    return run


@pytest.mark.parametrize("tokens", ["3,1,4", "3 1 4", "ids.npy"])
def test_trace_then_compare(command, tokens):
    np.save("ids.npy", [3, 1, 4])
    assert command(f"trace --tokens {tokens} --only h.? --only logits -o t.safetensors")[:2] == (0, "")
    status, out, _ = command("compare t.safetensors")
    assert status == 0 and out.endswith("No divergence in 3 tensors, at float32.\n")
    result = json.loads(command("compare t.safetensors --json")[1])
    assert (result["ok"], result["first"], result["cause"]) == (True, None, None)
    assert [row["name"] for row in result["rows"]] == ["h.0", "h.1", "lm_head"]


def test_a_divergence_exits_1_with_strict_json_and_a_plot(command, traces, tmp_path):
    np.savez("port.npz", **traces["auristream"] | {"h.1": np.nan * traces["auristream"]["h.1"]})
    status, out, _ = command("compare port.npz --json --plot errors.svg")
    result = json.loads(out, parse_constant=pytest.fail)
    assert (status, result["ok"], result["first"]) == (1, False, "h.1")
    assert "noise floor" in (tmp_path / "errors.svg").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare absent.npz", "absent.npz: No such file"),
        ("compare empty.npz", "nothing to compare"),
        ("compare port.npz --precision int4", "unknown precision"),
        ("compare port.npz --plot errors.doc", "cannot be saved"),
        ("compare port.npz --plot port.npz/errors.png", "Not a directory"),
    ],
)
def test_an_error_exits_2_with_one_line(command, traces, line, message):
    np.savez("port.npz", **traces["auristream"])
    np.savez("empty.npz", tokens=[1])
    status, _, err = command(line)
    assert status == 2 and message in err and err.count("\n") == 1


def hostile_files(trace):
    with (
        zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("h.0.npy", "w") as file,
    ):
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (2**26,)}
        )
        file.writelines([bytes(2**20)] * 256)
    np.savez_compressed("port.npz", **trace)
    whole = bytearray(Path("port.npz").read_bytes())
    whole[300:900] = bytes(600)
    Path("damaged.npz").write_bytes(whole)
    with zipfile.ZipFile("header.npz", "w") as archive:
        archive.writestr("tokens.npy", b"\x93NUMPY\x01\x00\x10\x27" + b"[" * 10_000)
    Path("nested.json").write_bytes(nested := b'{"a":' * 100_000)
    Path("nested.safetensors").write_bytes(len(nested).to_bytes(8, "little") + nested)


def test_hostile_and_damaged_files_get_one_line_and_never_exit_1(command, traces):
    hostile_files(traces["auristream"])
    for line, message in {
        "bomb.npz": "would unpack to 268 MB",
        "damaged.npz": "damaged",
        "header.npz": "damaged",
        "nested.json": "not a safetensors",
        "nested.safetensors": "not a safetensors",
        "port.npz --rename nested.json": "not valid JSON",
    }.items():
        status, _, err = command(f"compare {line}")
        assert status == 2 and message in err and err.count("\n") == 1 and len(err) < 400, err


def test_a_plot_without_matplotlib_names_the_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in command("compare port.npz --plot errors.png")[2]


def test_a_trace_does_not_overwrite_its_input(command):
    np.save("ids.npy", [3])
    assert command("trace --tokens ids.npy -o ids.npy")[0] == 1
    assert np.load("ids.npy") == [3]


def test_the_manuals_worked_example(golden, tmp_path, monkeypatch, capsys):
    page = (golden.parent / "docs" / "porting.md").read_text()
    section = page.split("## A worked example")[1].split("\n## ")[0]
    trace, port, compare, shown = re.findall(r"```\w*\n(.*?)```", section, re.DOTALL)[:4]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(golden.parent / "examples")
    assert main(shlex.split(trace)[1:]) == 0
    exec(port, {})
    assert main(shlex.split(compare)[1:]) == 1
    numbers = r"\d\.\de[-+]\d\d"  # their last digits depend on the BLAS
    assert re.sub(numbers, "", capsys.readouterr().out) == re.sub(numbers, "", shown)
    exec(re.sub(r"(?m)^gelu = .*", "from scipy.special import ndtr; gelu = up * ndtr(up)", port), {})
    assert main(shlex.split(compare)[1:]) == 0


def test_the_manuals_links_reach_real_functions(golden):
    docs = golden.parent / "docs"
    links = re.findall(r"\[`(\w+)`\]\((\.\./\S+\.py)\)", (docs / "porting.md").read_text())
    assert len(links) > 5
    assert [name for name, path in links if f"def {name}(" not in (docs / path).read_text()] == []
