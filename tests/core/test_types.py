"""mypy accepts a user's right calls, and rejects each slip."""

import re
import subprocess
import sys

from pages import ROOT

PROGRAM = """
from pathlib import Path

import numpy as np

import refimpl
from refimpl.reference.ops import ArrayOps

model, ops = refimpl.load("base", backend=np), ArrayOps()
result = model.transcribe(Path("talk.wav"), language="de", word_timestamps=True)
text: str = result.segments[0].text + result.render("srt") + model.chat("Hello").text
tokens: list[int] = model.generate([1, 2], np.zeros(9), 5, stop_tokens=()).tokens
tokens = model.generate([[1], [2]])[0].tokens
shape = model.logits([1, 2], model.encode("talk.wav")).shape + model.embed("talk.wav", bins=2).shape
pieces: list[str] = [*model.chat("Hello", stream=True), *(segment.text for segment in model.stream(b""))]
surprisal = model.score([1, 2]).surprisal.mean()

model.transcirbe("talk.wav")  # slip
model.transcribe(42)  # slip
model.transcribe("talk.wav", langauge="de")  # slip
result.segments[0].strat  # slip
model.generate([1]).toknes  # slip
model.chat("Hello").txet  # slip
model.embed("talk.wav").shpae  # slip
model.weights.decoder.haed  # slip
ops.xp.sqrtt(np.ones(1))  # slip
ops.gelu(np.ones(1)).astyp  # slip
refimpl.lod("base")  # slip
"""


def test_slips_are_errors(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", path]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    rejected = {int(line) for line in re.findall(r"program\.py:(\d+): error", report)}
    assert rejected == {n for n, line in enumerate(PROGRAM.splitlines(), 1) if "# slip" in line}, report
