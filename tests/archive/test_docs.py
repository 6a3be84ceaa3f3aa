import re

import pytest
from pages import ROOT, blocks, run

from refimpl import cli


@pytest.mark.parametrize("page", ["subtitles.md", "archives.md"])
def test_the_examples_of_a_page(page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    text = (ROOT / "docs" / page).read_text("utf-8")
    run(*blocks(f"docs/{page}", "python"))
    assert "morning train" in capsys.readouterr().out
    commands = re.findall(r"^(?:cat .*\| )?refimpl (transcribe .*)", text, re.MULTILINE)
    assert commands and all(cli.parse(command.split()).audio for command in commands)
