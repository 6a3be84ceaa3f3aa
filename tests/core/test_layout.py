"""Imports run one way, families keep to their folders, and the product leans on no framework."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from refimpl.families import FAMILIES

ROOT = Path(__file__).parents[2]
SOURCE = sorted((ROOT / "refimpl").rglob("*.py"))
FOLDERS = {name.lower() for name in FAMILIES.values()}
# Each may import only from the lines above its own. docs/architecture.md draws the same order.
LAYERS = [
    "reference errors output",
    "frameworks arrayfiles dtw",
    "backend",
    "registry checks",
    "audio checkpoints engine formats bench",
    "transcript archive vad testing",
    "progress model",
    "transcription embedding",
    "families",
    "porting",
    "whisper auristream",
    "voxtral",
    "server",
    "cli",
    "__init__ __main__",
]
LEVEL = {name: level for level, line in enumerate(LAYERS) for name in line.split()}
FORBIDDEN = {"torch", "transformers", "jax", "triton", "pickle", "whisper", "mistral_common"}


def imports(path):
    """The dotted names that a file imports when it runs, at the top or inside a function."""
    package = path.relative_to(ROOT).parts[:-1]
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [
        node for node in tree.body if "TYPE_CHECKING" not in ast.dump(getattr(node, "test", ast.Pass()))
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) + 1 - node.level]) if node.level else []
            yield from (
                [*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names
            )


def module_of(path):
    return path.relative_to(ROOT).with_suffix("").parts


def test_imports_run_one_way():
    wrong = [
        f"{path} imports {'.'.join(name)}"
        for path in SOURCE
        for name in imports(path)
        if name[0] in ("refimpl_backends", "cupy")
        or (name[0] == "refimpl" and name[1] != (own := module_of(path)[1]) and LEVEL[name[1]] >= LEVEL[own])
    ]
    assert not wrong


def test_no_modules_import_each_other_in_a_cycle():
    modules = {module_of(path): path for path in SOURCE}
    graph = {
        module: {tuple(name[:n]) for name in imports(path) for n in range(len(name) + 1)} & set(modules)
        for module, path in modules.items()
    }
    assert len(list(TopologicalSorter(graph).static_order())) == len(modules)


def test_only_the_table_names_a_family():
    for path in SOURCE:
        if module_of(path)[1] not in {*FOLDERS, "families"}:
            nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            names = {node.value.lower() for node in nodes if isinstance(getattr(node, "value", None), str)}
            assert not names & FOLDERS, path


@pytest.mark.parametrize("folder", ["refimpl", "backends"])
def test_no_framework_is_imported(folder):
    found = {name[0] for path in (ROOT / folder).rglob("*.py") for name in imports(path)}
    assert "numpy" in found and not found & FORBIDDEN


def test_the_reference_never_asks_which_backend_it_is_on():
    for path in (ROOT / "refimpl" / "reference").glob("*.py"):
        assert not any(word in path.read_text() for word in ("ops.name", "on_gpu", "xp.__name__")), path
