import csv
import io

import numpy as np
import pytest

import refimpl
from refimpl.cli import main

IDS = np.random.default_rng(0).integers(64, size=90)


@pytest.fixture
def run(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("one.npy", IDS[None])
    np.save("two.npy", IDS.reshape(2, 45))

    def run(command, model=folder):
        status = main([*command.split(), "--model", str(model), "--backend", "cpu"])
        return status, *capsys.readouterr()

    return run


def test_score(run, model):
    scores = model.score(IDS, window=32, hop=8)
    status, out, err = run("score one.npy --window 32 --hop 8")
    rows = list(csv.DictReader(io.StringIO(out), delimiter="\t"))
    assert (status, err, list(rows[0])) == (0, "", ["index", "time", "token", "surprisal", "entropy"])
    assert [rows[7][name] for name in ("index", "time", "token")] == ["7", "0.035", str(IDS[7])]
    np.testing.assert_allclose([float(row["surprisal"]) for row in rows], scores.surprisal, atol=1e-6)
    np.testing.assert_allclose([float(row["entropy"]) for row in rows], scores.entropy, atol=1e-6)


def test_score_of_a_batch_to_files(run, model):
    assert run("score two.npy --bits -o s.npz") == run("score two.npy --bits -o s.csv") == (0, "", "")
    bits, table = (
        model.score(IDS[45:]).surprisal / np.log(2),
        np.genfromtxt("s.csv", delimiter=",", names=True),
    )
    with np.load("s.npz") as stored:
        assert stored["unit"] == "bits"
        np.testing.assert_allclose(stored["surprisal"][1], bits, rtol=1e-6)
    np.testing.assert_allclose(table["surprisal"][table["sequence"] == 1], bits, atol=1e-5)


def test_generate(run, model):
    flags = "-n 12 --temperature 0.9 --top-k 9 --top-p 0.9 --seed 3 --window 48"
    rows = model.generate(IDS.reshape(2, 45), None, 12, 0.9, 9, 0.9, 3, window=48, return_logits=True)
    _, out, _ = run(f"generate two.npy {flags}")
    assert [list(map(int, line.split())) for line in out.splitlines()] == [row.tokens for row in rows]
    assert run(f"generate two.npy {flags} -o new.npy --logits logits.npy") == (0, "", "")
    assert np.load("new.npy").tolist() == [row.tokens for row in rows]
    assert np.array_equal(np.load("logits.npy")[1], rows[1].logits)


@pytest.mark.parametrize(
    ("command", "total"),
    [("generate one.npy -n 20 --window 8", 20), ("score one.npy", 89), ("embed one.npy -o e.npz", 90)],
)
def test_progress(run, command, total):
    assert f"{total}/{total}" in run(f"{command} --progress")[2]


def test_embed(run, model, tmp_path):
    (tmp_path / "w.csv").write_text("start;end;word\n0,1;0,2;so\n0;0,45;all\n")
    command = "embed one.npy --layers 0-1,-1 --normalize l2 --hop 8 --window 16 --intervals w.csv"
    assert run(f"{command} -o e.safetensors") == (0, "", "")
    stored, frames = (
        refimpl.load_embeddings("e.safetensors"),
        model.embed(IDS, "all", normalize="l2", window=16),
    )
    np.testing.assert_allclose(stored.states[:, 0], frames[:, 20:40].mean(axis=1), atol=1e-6)
    assert (stored.labels, stored.layers.tolist(), stored.metadata["hop"]) == (["so", "all"], [0, 1, 2], 8)


def test_embed_goes_on_after_a_bad_file(run, tmp_path):
    (tmp_path / "b").mkdir()
    np.save("b/one.npy", IDS[:30])
    np.save("bad.npy", [999])
    np.save("lone.npy", IDS)
    for stem in ("one", "bad"):
        (tmp_path / f"{stem}.tsv").write_text(f"0\t0.1\t{stem}\n")
    status, _, err = run("embed one.npy bad.npy lone.npy b/one.npy --intervals {stem}.tsv -o out")
    assert (status, [line.split(":")[1] for line in err.splitlines()]) == (1, [" bad.npy", " lone.tsv"])
    stored = [refimpl.load_embeddings(path) for path in (tmp_path / "out").glob("*.npz")]
    assert sorted(one.metadata["input"] for one in stored) == ["b/one.npy", "one.npy"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("embed one.npy -o e.csv", "ends in .npz or .safetensors"),
        ("embed one.npy two.npy -o e.npz", "need a folder"),
        ("embed two.npy -o e.npz", "two.npy"),
        ("embed gone.npy -o e.npz", "gone.npy: no such file"),
        ("embed one.npy -o gone/e.npz", "gone/e.npz: No such file"),
        ("embed one.npy --layers 9 -o e.npz", "9 is unknown"),
        ("embed one.npy --overlap 2 -o e.npz", "unknown option 'overlap'"),
        ("score one.npy -o one.npy", "ends in .tsv"),
        ("score one.npy --hop 0 -o s.tsv", "hop must be"),
        ("score one.npy --hop 2.5", "hop must be a whole number"),
        ("generate one.npy -o one.npy", "would be overwritten"),
        ("generate one.npy -o a.npy --logits a.npy", "would be overwritten"),
        ("generate one.npy --top-p 2 -o a.npy", "top_p"),
    ],
)
def test_one_line_and_no_output(run, tmp_path, command, message):
    status, out, err = run(command)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one.npy", "two.npy"]


def test_a_column_of_tokens_gets_a_message(run):
    np.save("column.npy", IDS[:, None])
    status, out, err = run("score column.npy")
    assert (status, out) == (1, "") and "column.npy: the shape [90, 1]" in err


def test_other_families_do_not_score(run, golden):
    assert "does not work with Whisper" in run("score one.npy", golden / "whisper" / "checkpoint")[2]
