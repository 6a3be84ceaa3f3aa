"""The examples of the README and the general pages run, and every link leads somewhere."""

import re
import shlex

import pytest
from pages import ROOT, blocks, run

from refimpl.cli import main

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md")), ROOT / "golden" / "README.md"]


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize(
    ("page", "holds"),
    [
        ("README.md", lambda names: names["states"].shape == (7, 5, 512)),
        ("docs/api.md", lambda names: names["logits"][3:-1].argmax(axis=1).tolist() == names["made"].tokens),
        (
            "docs/frameworks.md",
            lambda names: names["gradient"].shape == (1, 480000) and names["gradient"].any(),
        ),
        ("docs/architecture.md", lambda names: names["Einsum"].name == "einsum"),
    ],
)
def test_python_examples(page, holds):
    assert holds(run(*blocks(page, "python")))


def test_the_readme_shows_real_output(capsys):
    command, notice, *lines, _ = blocks("README.md", "console")[0].splitlines()
    assert main([*shlex.split(command.partition("&& refimpl")[2]), "--backend", "cpu"]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines() == lines and notice in err


def test_the_commands_page():
    assert [main(shlex.split(example)[1:]) for example in blocks("docs/cli.md", "sh")] == [0, 0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor and path.suffix == ".md":
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
