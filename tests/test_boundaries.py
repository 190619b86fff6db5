"""Who may import what."""

import ast

import pytest

from tests.support.processes import ROOT

VIEWS = {"textual", "click", "plotext", "rich", "tui"}
TORCH = {"torch", "engine.probe", "engine.oracles"}
FORBIDDEN = {
    "engine": VIEWS,
    "engine/records": TORCH | {"engine.rules", "engine.runner"},
    "engine/rules": TORCH | {"engine.runner"},
    "engine/history": TORCH | {"engine.recording", "engine.runner"},
    "engine/recording": TORCH | {"engine.runner"},
    "engine/runner": TORCH,
    "engine/probe": {"engine.runner"},
    "engine/oracles": {"torch", "engine.probe", "engine.rules", "engine.runner"},
    "tui": TORCH,
    "tui/reports": {"textual", "plotext", "tui.dashboard"},
    "scenarios": VIEWS | {"engine.probe", "engine.records", "engine.rules", "engine.runner"},
}


def imports(folder):
    """Each as (file, absolute name, whether it was written relative)."""
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    for file in files:
        package = file.relative_to(ROOT).parts[:-1]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name, False) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) - node.level + 1] if node.level else ()
                module = ".".join(filter(None, (*base, node.module)))
                yield from ((file, f"{module}.{a.name}", bool(node.level)) for a in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_forbidden_imports(folder):
    prefixes = tuple(f"{name}." for name in FORBIDDEN[folder])
    assert [(f, name) for f, name, _ in imports(folder) if f"{name}.".startswith(prefixes)] == []


def test_engine_imports_itself_only_relatively():
    own = [(f, relative) for f, name, relative in imports("engine") if name.startswith("engine")]
    assert [file for file, relative in own if not relative] == []


def test_plotext_stays_behind_one_module():
    assert len({file for file, name, _ in imports("tui") if name.startswith("plotext")}) == 1
