import errno
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from refimpl import cli
from refimpl.archive.outputs import LEDGER
from refimpl.cli import transcribing
from refimpl.formats import FORMATS
from refimpl.transcript import Progress, Segment, Transcript

CLIPS = Path(__file__).parents[1] / "clips"


class Parrot:
    """Says each input's name, and finishes the last first. It shows what the command asks of a model."""

    has_word_timestamps = has_temperature_fallback = True

    suffix = ""

    def __init__(self):
        self.loads, self.heard, self.after_segment = [], [], lambda: None

    def events(self, audios, **options):
        self.options = options
        self.heard += audios
        for index, audio in reversed(list(enumerate(audios))):
            segment = Segment(0, 0, 0.0, 1.0, f" {audio}{self.suffix}", [], 0.0, 0.0, 1.0, 0.0)
            yield index, Progress(0.5, 1.0)
            yield index, segment
            self.after_segment()
            yield index, Transcript(segment.text, [segment], "en", 1.0)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.ogg", "b.ogg", "x/a.ogg"):
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(CLIPS / "yes.ogg", name)
    Path("bad.mp3").write_text("not audio")


@pytest.fixture
def parrot(monkeypatch):
    model = Parrot()
    monkeypatch.setattr(transcribing, "load_model", lambda args, _: model.loads.append(args) or model)
    return model


@pytest.fixture
def run(capsys):
    def run(line, *more):
        try:
            status = cli.main(["transcribe", *line.split(), *map(str, more)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def outputs(folder="out"):
    return {str(p.relative_to(folder)): p.read_text() for p in Path(folder).rglob("[!.]*") if p.is_file()}


OPENAI = """--model tiny --model_dir cache --device cpu --output_dir out --output_format all --verbose False
--task transcribe --language German --temperature 0.5 --best_of 5 --beam_size 5 --patience 1.5
--length_penalty 0.6 --suppress_tokens -1 --initial_prompt Hello --carry_initial_prompt True
--condition_on_previous_text False --fp16 False --temperature_increment_on_fallback 0.25
--compression_ratio_threshold None --logprob_threshold -1.0 --no_speech_threshold 0.6 --word_timestamps True
--prepend_punctuations ( --append_punctuations ) --highlight_words False --max_line_width 40
--max_line_count 2 --max_words_per_line None --threads 0 --clip_timestamps 0,5
--hallucination_silence_threshold 2"""


@pytest.mark.parametrize("flags", [OPENAI, OPENAI.replace("_", "-")], ids=["underscores", "hyphens"])
def test_every_flag_of_openai_whisper(flags, parrot, run):
    assert run(f"a.ogg {flags}") == (0, "", "")
    assert sorted(outputs()) == sorted(f"a.{suffix}" for suffix in FORMATS)
    assert parrot.options["temperature"] == (0.5, 0.75, 1.0)
    assert parrot.options["compression_ratio_threshold"] is None
    assert parrot.options["condition_on_previous_text"] is False
    assert (parrot.loads[0].backend, parrot.loads[0].dtype) == ("cpu", "float32")


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("a.ogg b.ogg", {}),
        ("--word_timestamps a.ogg b.ogg", {"word_timestamps": True}),
        ("--word-timestamps false a.ogg b.ogg", {"word_timestamps": False}),
        ("a.ogg --sequential b.ogg --word_timestamps=True", {"sequential": True, "word_timestamps": True}),
        ("a.ogg b.ogg --temperature_increment_on_fallback None", {"temperature": 0.0}),
        ("a.ogg b.ogg -f srt", {"word_timestamps": True}),
        ("a.ogg b.ogg -f srt --max_line_count 2", {"word_timestamps": True}),
        ("a.ogg b.ogg -f srt --cue-per-segment", {}),
        ("a.ogg b.ogg -f srt --sequential", {"sequential": True}),
        (
            "a.ogg b.ogg -f srt --sequential --max-line-width 20",
            {"sequential": True, "word_timestamps": True},
        ),
    ],
)
def test_only_given_options_are_passed_and_no_file_is_swallowed(line, options, parrot, run):
    assert run(line)[0] == 0
    assert (parrot.heard, parrot.options) == (["a.ogg", "b.ogg"], options)


def test_switches_that_openai_whisper_has_only_in_python():
    args = cli.parse(["transcribe", "--no-vad", "a.ogg", "--without_timestamps", "--suppress-blank", "False"])
    assert (args.audio, args.vad, args.without_timestamps, args.suppress_blank) == (
        ["a.ogg"],
        False,
        True,
        False,
    )
    assert cli.parse(["transcribe", "--vad", "a.ogg"]).vad and "vad" not in cli.parse(["transcribe", "a.ogg"])


@pytest.mark.parametrize(("gpu", "model"), [(False, "base"), (True, "large-v3-turbo")])
def test_the_default_model_is_named(gpu, model, parrot, run, monkeypatch):
    monkeypatch.setattr(transcribing, "open_backend", lambda *_: SimpleNamespace(on_gpu=gpu, name="it"))
    status, out, err = run("a.ogg")
    assert (status, out, parrot.loads[0].model) == (0, "a.ogg\n", model)
    assert model in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "give an audio file"),
        ("gone.wav", "gone.wav: no such file"),
        ("bad.mp3", "bad.mp3: not an audio"),
        ("a.ogg --language Klingon", "Klingon"),
        ("a.ogg --beam_size 0", "beam_size"),
        ("a.ogg --temperature nan", "temperature"),
        ("a.ogg --temperature_increment_on_fallback -1", "increment"),
        ("a.ogg --clip_timestamps 5,x", "clip_timestamps"),
        ("a.ogg --max_line_width 0", "max_line_width"),
        ("a.ogg --highlight_words --word_timestamps False", "highlight"),
        ("a.ogg --skip-existing", "needs -o"),
        ("a.ogg --word_timestamps Ture", "Ture"),
        ("a.ogg -f doc", "doc"),
        ("a.ogg -o b.ogg/", "b.ogg: cannot write"),
        ("a.ogg -o talk.csv", "talk.csv: the formats are"),
        ("a.ogg -o b.ogg/below", "cannot write"),
    ],
)
def test_refusals_are_one_line_and_come_before_the_model(line, cause, parrot, run):
    status, out, err = run(line)
    assert status and not out and not parrot.loads
    assert cause in err and err.count("\n") == 1


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_folder(parrot, run):
    os.mkdir("out", 0o555)
    assert run("a.ogg -o out") == (1, "", "refimpl: out: cannot write to this folder: Permission denied\n")
    assert not parrot.loads


def test_segments_are_printed_at_once_and_inputs_in_order(parrot, run, capsys):
    seen = []
    parrot.after_segment = lambda: seen.append(capsys.readouterr().out)
    run("a.ogg -f srt --cue-per-segment")
    assert seen == ["1\n00:00:00,000 --> 00:00:01,000\na.ogg\n\n"]
    parrot.after_segment = lambda: None
    assert run("a.ogg b.ogg")[1] == "==> a.ogg <==\na.ogg\n==> b.ogg <==\nb.ogg\n"
    rows = [json.loads(line) for line in run("a.ogg b.ogg -f json")[1].splitlines()]
    assert [(row["file"], row["text"]) for row in rows] == [("a.ogg", " a.ogg"), ("b.ogg", " b.ogg")]


def test_the_bar_stays_on_standard_error(parrot, run):
    _, out, err = run("a.ogg --progress")
    assert out == "a.ogg\n" and " 50%|" in err
    assert "%|" not in run("a.ogg")[2]


def test_standard_output_is_utf8_in_any_locale(parrot, monkeypatch):
    os.rename("a.ogg", "語.ogg")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert cli.main(["transcribe", "語.ogg"]) == 0
    assert sys.stdout.buffer.getvalue() == "語.ogg\n".encode()


def test_skip_existing_knows_whose_output_it_is(parrot, run):
    run("a.ogg -o out")
    Path("out/a.txt").write_text("corrected")
    assert run("x/a.ogg a.ogg -o out --skip-existing")[0] == 0
    assert outputs() == {"a.txt": "corrected", "x-a.txt": "x/a.ogg\n"}
    run("a.ogg -o out -f all --skip-existing")
    assert len(outputs()) == 6 and outputs()["a.txt"] == "corrected"
    parrot.loads.clear()
    assert run("a.ogg x/a.ogg -o out --skip-existing")[0] == 0
    assert not parrot.loads


def test_a_strangers_file_is_kept_and_does_not_count_as_done(parrot, run):
    Path("a.txt").write_text("my notes")
    status, _, err = run("a.ogg -f all --skip-existing")
    assert status == 0 and "warning: a.txt" in err and "--overwrite" in err
    assert (Path("a.txt").read_text(), Path("a.2.txt").read_text()) == ("my notes", "a.ogg\n")
    assert "skipping 1 of 1" in run("a.ogg -f all --skip-existing")[2]
    run("a.ogg -f all")
    assert Path("a.txt").read_text() == "my notes" and not Path("a.3.txt").exists()
    run("a.ogg -f all --overwrite")
    assert Path("a.txt").read_text() == "a.ogg\n"


def test_a_rerun_replaces_only_what_is_untouched(parrot, run):
    run("a.ogg -f all -o out")
    before = outputs()
    os.chmod("out/a.vtt", 0o444)
    os.chmod("out/a.tsv", 0o600)
    parrot.suffix = " again"
    parrot.after_segment = lambda: Path("out/a.srt").write_text("corrected")  # even while it runs
    run("a.ogg -f all -o out")
    found = outputs()
    assert (found["a.srt"], found["a.vtt"]) == ("corrected", before["a.vtt"])
    assert {name for name in found if "again" in found[name]} == {
        "a.txt",
        "a.tsv",
        "a.json",
        "a.2.srt",
        "a.2.vtt",
    }
    assert os.stat("out/a.tsv").st_mode & 0o777 == 0o600


def test_a_name_that_stands_in_is_never_another_inputs(parrot, run):
    shutil.copy("a.ogg", "a.2.ogg")
    os.mkdir("out")
    Path("out/a.txt").write_text("mine")
    run("a.ogg -o out")
    run("a.2.ogg -o out --skip-existing")
    assert outputs() == {"a.txt": "mine", "a.2.txt": "a.ogg\n", "a.2.2.txt": "a.2.ogg\n"}


def test_a_file_named_by_o_is_replaced_unless_it_is_read_only(parrot, run):
    for mode, flags, text in [(0o644, "", "a.ogg\n"), (0o444, "", "mine"), (0o444, "--overwrite", "a.ogg\n")]:
        Path("t.txt").unlink(missing_ok=True)
        Path("t.txt").write_text("mine")
        os.chmod("t.txt", mode)
        assert run(f"a.ogg -o t.txt {flags}")[0] == (text == "mine")
        assert Path("t.txt").read_text() == text


@pytest.mark.parametrize("folder", ["out.v2", "base.en", "talk.csv/"])
def test_a_folder_may_have_a_dot(folder, parrot, run):
    assert run(f"a.ogg -o {folder}")[0] == 0 and outputs(folder) == {"a.txt": "a.ogg\n"}


def test_an_archive_with_a_version_1_ledger_resumes_and_loses_nothing(parrot, run):
    for folder in ("monday", "tuesday", "out"):
        os.mkdir(folder)
        shutil.copy("a.ogg", f"{folder}/talk.mp3" if folder != "out" else "c.ogg")
    shutil.copy(Path(__file__).with_name("outputs_v1.jsonl"), Path("out", LEDGER))
    Path("out/talk.txt").write_text("perhaps corrected")
    both = "monday/talk.mp3 tuesday/talk.mp3 -o out"
    assert run(f"{both} --skip-existing")[0] == 0 and parrot.heard == ["tuesday/talk.mp3"]
    parrot.suffix = " again"
    run(both)
    assert outputs() == {
        "talk.txt": "perhaps corrected",
        "talk.2.txt": "monday/talk.mp3 again\n",
        "talk.mp3.txt": "tuesday/talk.mp3 again\n",
    }


@pytest.mark.parametrize("flags", ["", "-f json", "-o out", "--progress", "--no\x1b[2J", "-f \x1b"])
def test_file_names_reach_the_terminal_as_text(flags, parrot, run):
    name = "e\x1b[31m\n\x9b\u202e\udcff.ogg"
    shutil.copy("a.ogg", name)
    parrot.events = lambda audios, **_: ((i, Transcript("")) for i in range(len(audios)))
    _, out, err = run(flags, name, "b.ogg", f"gone{name}")
    assert "\\u001b" in err or "\\x1b" in err
    assert not set(out + err) & set("\x1b\x9b\u202e\udcff") and "m\n" not in out + err
    assert flags != "-f json" or json.loads(out.splitlines()[0])["file"] == name


def test_an_unexpected_error_is_one_line_and_never_status_1(parrot, run):
    parrot.after_segment = lambda: json.loads("[" * 100_000)
    status, _, err = run("a.ogg -m tiny")
    assert status == 2 and "unexpected RecursionError" in err and err.count("\n") == 1


def test_a_full_disk_stops_the_run_and_keeps_the_old_output(parrot, run, monkeypatch):
    def fill(path, data):
        with path.open("wb") as file:
            file.write(data[:2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run("b.ogg -o out")
    parrot.suffix = " again"
    monkeypatch.setattr(Path, "write_bytes", fill)
    assert run("a.ogg b.ogg -o out -m tiny") == (1, "", "refimpl: out/b.txt: No space left on device\n")
    assert sorted(os.listdir("out")) == [LEDGER, "b.txt"] and outputs() == {"b.txt": "b.ogg\n"}


def test_a_bad_file_does_not_stop_the_rest(whisper_tiny, run):
    shutil.copy(CLIPS / "river.ogg", "x/river.ogg")
    soundfile.write("x/empty.wav", np.zeros(0), 16000)
    os.remove("x/a.ogg")
    status, out, err = run("x bad.mp3 gone.wav -o out -f all --highlight_words -m", whisper_tiny.folder)
    assert (status, out) == (1, "")
    assert "bad.mp3: not an audio" in err and "gone.wav: no such file" in err
    found = outputs()
    assert len(found) == 10 and found["empty.txt"] == ""
    assert "heavy rain" in found["river.txt"] and "<u>horses</u>" in found["river.vtt"]


def command(whisper_tiny, *arguments):
    return [sys.executable, "-m", "refimpl", "transcribe", *arguments, "-m", whisper_tiny.folder]


def test_standard_input(whisper_tiny):
    audio = (CLIPS / "river.ogg").read_bytes()
    done = subprocess.run(command(whisper_tiny, "-"), input=audio, capture_output=True, check=True)
    assert b"heavy rain" in done.stdout and not done.stderr


def test_a_run_that_is_interrupted_and_killed_loses_nothing(whisper_tiny, run):
    shutil.copytree(CLIPS, "in", ignore=shutil.ignore_patterns("yes*", "thanks*"))
    flags = "in -f all --language en --batch-size 1"
    assert run(f"{flags} -o whole -m", whisper_tiny.folder)[0] == 0
    whole, kept = outputs("whole"), {}
    for how, status in [(signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        arguments = command(whisper_tiny, *flags.split(), "-o", "out", "--skip-existing")
        with subprocess.Popen(
            arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        ) as process:
            while len(outputs()) == len(kept) and process.poll() is None:
                time.sleep(0.002)
            process.send_signal(how)
        assert process.returncode == status
        assert len(kept) < len(outputs()) < len(whole) and outputs().items() <= whole.items()
        kept = {name: os.stat(f"out/{name}").st_ino for name in outputs()}
    assert run(f"{flags} -o out --skip-existing -m", whisper_tiny.folder)[0] == 0
    assert outputs() == whole
    assert kept == {name: os.stat(f"out/{name}").st_ino for name in kept}


def test_a_plain_transcript_with_a_cached_model_imports_no_heavy_library(whisper_tiny):
    whisper_tiny.transcribe("a.ogg")  # which fetches the voice detector
    line = [sys.executable, "-m", "refimpl", "transcribe", "a.ogg", "-m", "tiny", "--backend", "cpu"]
    done = subprocess.run([line[0], "-v", *line[1:]], capture_output=True, text=True, check=True)
    imported = set(re.findall(r"^import '([\w.]+)'", done.stderr, re.MULTILINE))
    assert "av" in imported
    assert not imported & {"huggingface_hub.file_download", "icu4py", "scipy", "tiktoken", "tqdm", "wcwidth"}
