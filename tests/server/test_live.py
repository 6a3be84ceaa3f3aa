"""`refimpl transcribe - --live`, as a process on a pipe that stays open."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from media import encode

from refimpl.audio import read
from refimpl.cli import main
from refimpl.cli.live import with_partial_transcript
from refimpl.transcript import Segment


@contextmanager
def live(*flags):
    command = [sys.executable, "-m", "refimpl", "transcribe", "-", "--live", "-m", "tiny", "--backend", "cpu"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*command, *flags], bufsize=0, **pipes) as process:
        (watchdog := threading.Timer(120, process.kill)).start()
        yield process
        watchdog.cancel()


def read_until(pipe, word):
    text = ""
    while word not in text:
        line = pipe.readline().decode()
        assert line, text
        text += line
    return text


@pytest.fixture
def said(clip):
    """A clip and a pause, as s16le."""
    return lambda name, pause: np.pad(read(clip(name)) * 32767, (0, 16000 * pause)).astype("<i2").tobytes()


def test_text_comes_at_a_pause_and_ctrl_c_loses_nothing(said):
    with live("--raw", "-f", "json") as process:
        process.stdin.write(said("garden", 2))
        first = read_until(process.stdout, "house")
        process.stdin.write(said("letter", 0) + b"\0")  # no pause follows, and the pipe stays open
        process.send_signal(signal.SIGINT)
        segments = [json.loads(line) for line in (first + process.stdout.read().decode()).splitlines()]
        assert (process.wait(), process.stderr.read()) == (130, b"")
    assert [segment["id"] for segment in segments] == list(range(len(segments)))
    assert "mail" in segments[-1]["text"] and segments[-1]["start"] > len(said("garden", 1)) / 32000


def test_a_container_gives_cues_until_the_pipe_ends(clip):
    data = encode("mp3", np.concatenate([read(clip("garden")), np.zeros(32000), read(clip("letter"))]), 16000)
    with live("-f", "srt") as process:
        process.stdin.write(data[: len(data) * 2 // 3])
        assert read_until(process.stdout, "house").startswith("1\n00:00:00,")
        rest, errors = process.communicate(data[len(data) * 2 // 3 :])
    assert (process.returncode, errors) == (0, b"") and b"mail" in rest


def test_sigterm_saves_the_file(said, tmp_path):
    with live("--raw", "-o", tmp_path / "talk.vtt") as process:
        process.stdin.write(said("garden", 2))
        read_until(process.stderr, "house")
        process.terminate()
        assert process.wait() == 143
    assert "potatoes" in (tmp_path / "talk.vtt").read_text()


def test_what_came_before_a_failure_is_kept():
    segment, error = Segment(0, 0, 1.0, 2.0, " Hello.", [], 0.0, 0.0, 0.0, 0.0), OSError()
    *events, (_, result) = with_partial_transcript(iter([(0, segment), (0, error)]))
    assert events == [(0, segment), (0, error)] and (result.text, result.duration) == (" Hello.", 2.0)


@pytest.mark.parametrize(
    "flags", ["a.wav --live", "- --raw", "- --live --sequential", "- --live --max-line-count 2"]
)
def test_what_cannot_be_live_is_refused(flags, capsys):
    assert main(["transcribe", *flags.split()]) == 1
    assert "live" in capsys.readouterr().err
