"""Who may import what, and where torch's private names may be used."""

import ast
import functools
import graphlib
import sys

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
    "engine/probe": {"engine.runner", "engine.rules"},
    "engine/oracles": {"torch.optim", "engine.probe", "engine.rules", "engine.runner"},
    "tui": TORCH,
    "tui/reports": {"textual", "plotext", "tui.dashboard"},
    "scenarios": VIEWS | {"engine.probe", "engine.records", "engine.rules", "engine.runner"},
}

PROBE = ROOT / "engine" / "probe"
CORE = ("compat", "script", "tensors", "graph", "training")
# What each folder of the probe may import of it, beside itself.
MAY_IMPORT = {
    "compat": (),
    "script": ("compat",),
    "tensors": ("compat",),
    "graph": ("compat", "script", "tensors"),
    "training": CORE,
    "hooks": CORE,
    "control": CORE,
    "checks": CORE,
    "capsules": (*CORE, "control"),
    "startup": (*CORE, "hooks", "control", "capsules", "checks", "session", "api"),
}
FROM_OUTSIDE = {
    "checks": ["engine.oracles"],
    "control": ["engine.conditions"],
    "startup": ["engine.python_options"],
}
# Underscored names that are the standard library's, not torch's.
PYTHONS_OWN = {
    "_getframe",
    "_current_frames",
    "_exit",
    "_replace",
    "_asdict",
    "_run_module_as_main",
}
LOOKUPS = {"getattr", "hasattr", "setattr", "attrgetter", "get", "import_module"}
LOOKUPS |= {"private", "private_attribute", "find", "set", "observe"}  # those of compat


def files_in(folder):
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    return files


@functools.cache
def nodes_in(file):
    return list(ast.walk(ast.parse(file.read_text())))


def imports(folder):
    """Each as (file, absolute name, whether it was written relative), wherever in the file."""
    for file in files_in(folder):
        package = file.relative_to(ROOT).parts[:-1]
        for node in nodes_in(file):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name, False) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) - node.level + 1] if node.level else ()
                module = ".".join(filter(None, (*base, node.module)))
                yield from ((file, f"{module}.{a.name}", bool(node.level)) for a in node.names)


def is_within(name, packages):
    return f"{name}.".startswith(tuple(f"{package}." for package in packages))


def file_of(name):
    """The file of ours that an imported module or name comes from, if any."""
    path = ROOT.joinpath(*name.split("."))
    for module in (path, path.parent):
        for file in (module.with_suffix(".py"), module / "__init__.py"):
            if module != ROOT and file.is_file():
                return file
    return None


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_forbidden_imports(folder):
    assert [(f, name) for f, name, _ in imports(folder) if is_within(name, FORBIDDEN[folder])] == []


def test_the_scripts_process_needs_only_torch_and_the_standard_library():
    folders = ("probe", "oracles", "records")
    loaded = [pair[:2] for folder in folders for pair in imports(f"engine/{folder}")]
    own = {"engine", "torch", "typing_extensions", *sys.stdlib_module_names}
    assert {file.name for file, name in loaded if not is_within(name, own)} == {"codec.py"}
    assert [file for file, name in loaded if is_within(name, ["engine.records.codec"])] == []


def test_engine_imports_itself_only_relatively():
    own = [(f, relative) for f, name, relative in imports("engine") if name.startswith("engine")]
    assert [file for file, relative in own if not relative] == []


def test_plotext_stays_behind_one_module():
    assert len({file for file, name, _ in imports("tui") if name.startswith("plotext")}) == 1


def test_there_is_no_import_cycle():
    order = graphlib.TopologicalSorter()
    for file, name, _ in (*imports("engine"), *imports("tui")):
        if imported := file_of(name):
            order.add(file, imported)
    files = list(order.static_order())  # raises CycleError, which lists the cycle
    assert files.index(PROBE / "compat" / "features.py") < files.index(PROBE / "session.py")


@pytest.mark.parametrize("folder", sorted(path.parent.name for path in PROBE.glob("*/__init__.py")))
def test_a_folder_of_the_probe_imports_only_those_beneath_it(folder):
    allowed = [f"engine.probe.{name}" for name in (folder, *MAY_IMPORT[folder])]
    allowed += ["engine.records", "engine.bounded"]
    allowed += FROM_OUTSIDE.get(folder, [])
    ours = [(f, name) for f, name, _ in imports(PROBE / folder) if is_within(name, ["engine"])]
    assert [(file, name) for file, name in ours if not is_within(name, allowed)] == []


def test_checks_never_import_each_other():
    checks = PROBE / "checks"
    across = [
        (file, name)
        for file, name, _ in imports(checks)
        if is_within(name, ["engine.probe.checks"])
        and file != checks / "registry.py"
        and file.relative_to(checks).parts[0] != file_of(name).relative_to(checks).parts[0]
    ]
    assert across == []


def test_no_check_names_the_probe():
    fields = ("id", "attr", "name", "value")  # of a name, an attribute, an import, an annotation
    named = [
        file
        for file in files_in(PROBE / "checks")
        for node in nodes_in(file)
        if any(getattr(node, field, None) == "Probe" for field in fields)
    ]
    assert named == []


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PYTHONS_OWN


def private_names(nodes):
    """Those taken from an object that may be torch's. A file may use what its classes define."""
    own = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("self", "cls")
    }
    for node in nodes:
        names = []
        if isinstance(node, ast.Attribute) and node.attr not in own:
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', None) or ''}.{a.name}" for a in node.names]
            torchs = [path for path in paths if is_within(path.lstrip("."), ["torch"])]
            names = [part for path in torchs for part in path.split(".")]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in LOOKUPS:
            paths = [str(arg.value) for arg in node.args if isinstance(arg, ast.Constant)]
            names = [part for path in paths for part in path.split(".")]
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            names = [str(node.slice.value)]
        yield from ((name, node.lineno) for name in names if is_private(name))


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.anything()",
        "tensor._version",
        "self.model._modules",
        "getattr(node, '_raw_saved_self')",
        "from torch.utils._pytree import tree_leaves",
        "from torch import _foreach_norm",
        "import torch._dynamo",
        "vars(module)['_parameters']",
    ],
)
def test_the_search_for_private_names_sees_each_spelling(source):
    assert len(list(private_names(list(ast.walk(ast.parse(source)))))) == 1


def test_torchs_private_names_are_only_in_compat():
    files = [*files_in(PROBE), *files_in("engine/oracles"), ROOT / "engine" / "__init__.py"]
    found = [
        f"{file.relative_to(ROOT)}:{line}: {name}"
        for file in files
        if file.parent != PROBE / "compat"
        for name, line in private_names(nodes_in(file))
    ]
    assert found == []
