import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from media import encode, signal

from refimpl import InputError
from refimpl.archive import Input, Outputs, gather, outputs
from refimpl.archive.outputs import LEDGER

WAV = encode("wav", signal(0.1), 16000)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*paths, content=WAV):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return paths


def names(*paths, out="out"):
    found = Outputs(inputs := gather(paths, pytest.fail), Path(out))
    return [str(next(found.paths(item, "txt")).relative_to(out).with_suffix("")) for item in inputs]


def test_a_folder_gives_what_holds_audio():
    make("in/b.MP3", "in/sub/a.wav", "in/dictation.001", "in/.hidden.wav", "in/.git/a.wav")
    make("in/broken.mp3", "in/notes.txt", "in/cover.jpg", "in/README", content=b"words")
    os.symlink("..", "in/sub/loop")
    os.mkfifo("in/pipe.wav")
    found = [item.path for item in gather(["in", "./in/b.MP3"], pytest.fail)]
    assert found == ["in/b.MP3", "in/broken.mp3", "in/dictation.001", "in/sub/a.wav"]


def test_what_is_missing_is_named_and_the_rest_kept():
    os.mkdir("bare")
    failures = []
    assert len(gather(["gone.wav", "bare", *make("a.wav")], failures.append)) == 1
    assert [str(error).partition(":")[0] for error in failures] == ["gone.wav", "bare"]


def test_outputs_mirror_the_folder():
    make("in/a.wav", "in/x/a.wav", "in/x/v1.2.wav")
    assert names("in") == ["a", "x/a", "x/v1.2"]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["talk.mp3", "talk.wav"], ["talk.mp3", "talk.wav"]),
        (["mon/talk.mp3", "tue/talk.mp3"], ["mon-talk", "tue-talk"]),
        (["a/x/t.mp3", "b/x/t.mp3"], ["t-1", "t-2"]),
        (["a/Talk.mp3", "b/talk.wav"], ["Talk.mp3", "talk.wav"]),
        (["x/t.mp3", "y/t.wav", "z/t.mp3.wav"], ["x-t", "t.wav", "t.mp3.wav"]),
    ],
)
def test_one_stem_is_never_shared(paths, expected):
    assert names(*make(*paths)) == expected
    assert names(*paths[::-1]) == expected[::-1]
    assert [names(os.path.abspath(path))[0] for path in paths] == expected


def test_a_later_run_does_not_take_an_earlier_name():
    assert names(*make("in/talk.mp3")) == ["talk"]
    make("in/talk.flac")
    assert names("in") == ["talk.flac", "talk"]
    assert names(*make("other/talk.mp3")) == ["talk.mp3"]


def test_no_input_is_an_output():
    make("a.txt", "b.wav", "b.srt", "c.wav")
    os.symlink("c.wav", "c.vtt")
    assert names("a.txt", "b.wav", "b.srt", "c.wav", out=".") == ["a.txt", "b.wav", "b.srt", "c.wav"]


def test_runs_side_by_side_do_not_share():
    paths = make(*(f"{i}/x/talk.wav" for i in range(8)))
    with ThreadPoolExecutor(8) as pool:
        claimed = [name for [name] in pool.map(names, paths)]
    assert len(set(claimed)) == 8
    assert names(*paths) == claimed


def test_a_version_1_ledger_even_with_a_torn_line():
    make("monday/talk.mp3", "tuesday/talk.mp3", "new.mp3")
    os.mkdir("out")
    shutil.copy(Path(__file__).with_name("outputs_v1.jsonl"), Path("out", LEDGER))
    with Path("out", LEDGER).open("a") as ledger:
        ledger.write('\n{"version": 1, "output": "../escape", "input": "../new.mp3"}\n{"version": 1, "outp')
    assert names("tuesday/talk.mp3", "monday/talk.mp3", "new.mp3") == ["talk.mp3", "talk", "new"]
    Path("out", LEDGER).write_text('{"version": 3, "output": "a", "input": "b"}')
    with pytest.raises(InputError, match="version 3"):
        names("new.mp3")


def test_naming_takes_work_in_proportion_to_the_inputs(monkeypatch):
    calls, key = [], outputs.key
    monkeypatch.setattr(outputs, "key", lambda name: calls.append(name) or key(name))
    inputs = [Input(f"{i}/x/talk.wav", Path("talk.wav")) for i in range(500)]
    assert next(Outputs(inputs, Path("out")).paths(inputs[-1], "txt")).name == "talk-500.txt"
    assert len(calls) < 30 * len(inputs)
