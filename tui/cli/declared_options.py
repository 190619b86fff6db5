"""Finds the options that a script declares, by reading its source and its project's. None is run.

Of an imported module only the parts that the script refers to count, since such a module often has
a command line of its own.
"""

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from engine.runner.excerpts import read_source

MAX_MODULES = 100
# These take an option's spellings: argparse, optparse, click and typer.
_TAKE_SPELLINGS = ("add_argument", "add_option", "option", "Option")
# These make an option of each field of a class, or of each parameter of a function.
_TAKE_DEFINITIONS = (
    *("tyro.cli", "fire.Fire", "typer.run", "simple_parsing.parse", "draccus.parse"),
    *("pyrallis.parse", "jsonargparse.CLI", "jsonargparse.auto_cli"),
)
_PARSERS_OF_DEFINITIONS = ("HfArgumentParser", "TrlParser", "add_arguments")
_DECORATORS = ("command", "wrap")  # typer's, and draccus's and pyrallis's
_OF_TRAINING_ARGUMENTS = {"--seed", "--max-steps"}  # the fields of Hugging Face's that we have too
_READS_ARGUMENTS = re.compile(r"\$\{?[@*1-9]|getopts")  # in a shell script

Definition = ast.FunctionDef | ast.ClassDef


class _Module:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.body = _parse(path)
        self.definitions = {node.name: node for node in self.body if isinstance(node, Definition)}
        self.imports: dict[str, tuple[int, str]] = {}  # by local name: a level and a dotted name
        self.stars: list[tuple[int, str]] = []
        for node in (node for statement in self.body for node in ast.walk(statement)):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    name = alias.name if alias.asname else alias.name.partition(".")[0]
                    self.imports[alias.asname or name] = 0, name
            elif isinstance(node, ast.ImportFrom):
                prefix = f"{node.module}." if node.module else ""
                for alias in node.names:
                    if alias.name == "*":
                        self.stars.append((node.level, prefix))
                    self.imports[alias.asname or alias.name] = node.level, prefix + alias.name

    def full_name(self, node: ast.expr) -> tuple[int, str]:
        """With an imported name replaced by what it stands for."""
        parts: list[str] = []
        while isinstance(node, ast.Attribute):
            parts.insert(0, node.attr)
            node = node.value
        first = node.id if isinstance(node, ast.Name) else "?"
        level, name = self.imports.get(first, (0, first))
        return level, ".".join([name, *parts])


class _Search:
    def __init__(self, roots: Sequence[Path]) -> None:
        self.options: set[str] = set()
        self._roots = roots
        self._modules: dict[Path, _Module] = {}
        self._pending: list[tuple[_Module, ast.AST]] = []
        self._visited: set[ast.AST] = set()
        self._resolved: dict[tuple[Path, int, str], tuple[_Module, Definition] | None] = {}

    def run(self, script: Path) -> set[str]:
        main = self._modules[script] = _Module(script)
        self._pending += [(main, statement) for statement in main.body]
        while self._pending:
            module, tree = self._pending.pop()
            if tree not in self._visited:
                self._visited.add(tree)
                for node in ast.walk(tree):
                    self._look_at(module, node)
        return self.options

    def _look_at(self, module: _Module, node: ast.AST) -> None:
        if isinstance(node, ast.Name | ast.Attribute):
            if found := self._definition(module, node):
                self._pending.append(found)
        elif isinstance(node, ast.FunctionDef):
            calls = (d.func for d in node.decorator_list if isinstance(d, ast.Call))
            names = (module.full_name(call)[1] for call in calls)
            if any(n.endswith(_DECORATORS) and not n.startswith("click.") for n in names):
                self._add_fields(module, node, set())
        elif isinstance(node, ast.Call):
            name = module.full_name(node.func)[1]
            last = name.rpartition(".")[2]
            constants = (given.value for given in node.args if isinstance(given, ast.Constant))
            texts = [value for value in constants if isinstance(value, str)]
            if last in _TAKE_SPELLINGS:
                self.options.update(part for text in texts for part in text.split("/"))
            elif last.startswith("DEFINE_"):  # absl
                self.options.update(f"--{text}" for text in texts[:1])
            elif name in _TAKE_DEFINITIONS or last in _PARSERS_OF_DEFINITIONS:
                for given in (*node.args, *(keyword.value for keyword in node.keywords)):
                    self._add_named(module, given, set())

    def _add_named(self, module: _Module, given: ast.expr, seen: set[Definition]) -> None:
        for node in ast.walk(given):
            if not isinstance(node, ast.Name | ast.Attribute):
                continue
            if found := self._definition(module, node):
                self._add_fields(*found, seen)
            elif module.full_name(node)[1].endswith("TrainingArguments"):
                self.options |= _OF_TRAINING_ARGUMENTS

    def _add_fields(self, module: _Module, node: Definition, seen: set[Definition]) -> None:
        if node in seen:
            return
        seen.add(node)
        if isinstance(node, ast.ClassDef):
            targets = (item.target for item in node.body if isinstance(item, ast.AnnAssign))
            names = [target.id for target in targets if isinstance(target, ast.Name)]
            for base in node.bases:
                self._add_named(module, base, seen)
        else:
            parameters = [*node.args.args, *node.args.kwonlyargs]
            names = [parameter.arg for parameter in parameters]
            if len(parameters) == 1 and (config := parameters[0].annotation):
                self._add_named(module, config, seen)
        self.options.update(f"--{name.replace('_', '-')}" for name in names)

    def _definition(self, module: _Module, node: ast.expr) -> tuple[_Module, Definition] | None:
        if isinstance(node, ast.Name) and node.id in module.definitions:
            return module, module.definitions[node.id]
        level, name = module.full_name(node)
        root = node
        while isinstance(root, ast.Attribute):
            root = root.value
        if isinstance(root, ast.Name) and root.id in module.imports:
            return self._resolve(module, level, name)
        return self._through_stars(module, name)

    def _through_stars(self, module: _Module, name: str) -> tuple[_Module, Definition] | None:
        found = (self._resolve(module, level, prefix + name) for level, prefix in module.stars)
        return next(filter(None, found), None)

    def _resolve(self, user: _Module, level: int, name: str) -> tuple[_Module, Definition] | None:
        key = user.path, level, name
        if key not in self._resolved:
            self._resolved[key] = None  # which ends a cycle of imports
            self._resolved[key] = self._find(user, level, name.split("."))
        return self._resolved[key]

    def _find(
        self, user: _Module, level: int, parts: list[str]
    ) -> tuple[_Module, Definition] | None:
        roots = user.path.parents[level - 1 : level] if level else self._roots
        for count in range(len(parts), 0, -1):
            if module := self._load(next(_files(roots, parts[:count], "__init__.py"), None)):
                wanted = "".join(parts[count : count + 1])
                if wanted in module.definitions:
                    return module, module.definitions[wanted]
                if wanted in module.imports:
                    return self._resolve(module, *module.imports[wanted])
                return self._through_stars(module, wanted) if wanted else None
        return None

    def _load(self, path: Path | None) -> _Module | None:
        if path and path not in self._modules and len(self._modules) < MAX_MODULES:
            module = self._modules[path] = _Module(path)
            self._pending += [(module, node) for node in module.body if _runs_on_import(node)]
        return self._modules.get(path) if path else None


def declared_options(target: Sequence[str]) -> set[str]:
    """`target` is a script's path, or "-m" and a module's name."""
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    roots = [Path.cwd(), *(Path(path).absolute() for path in paths if path)]
    if target[0] == "-m":
        places = [*roots, *(Path(path).absolute() for path in sys.path)]
        script = next(_files(places, target[1].split("."), "__main__.py"), None)
    else:
        script = Path(target[0]).resolve()
        script = script / "__main__.py" if script.is_dir() else script
        roots.insert(0, script.parent)
    return _Search(roots).run(script) if script else set()


def options_of_command(words: Sequence[str], sources: Sequence[str]) -> set[str]:
    """Those that the last words of a command may be meant for. `sources` are the files it runs."""
    options = declared_options(words[words.index("-m") :]) if "-m" in words[:-1] else set()
    for path in sources:
        if path.endswith(".py"):
            options |= declared_options([path])
        elif _READS_ARGUMENTS.search(text := read_source(path) or ""):
            options.update(re.findall(r"--[\w-]+", text))
        elif text:
            break  # nothing gets past this shell script
    return options


def _files(roots: Sequence[Path], parts: Sequence[str], of_a_package: str) -> Iterator[Path]:
    for place in (root.joinpath(*parts) for root in roots):
        yield from filter(os.path.isfile, (place / of_a_package, Path(f"{place}.py")))


def _parse(path: Path) -> list[ast.stmt]:
    """Python itself reports what is wrong with a script."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(read_source(str(path)) or "").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _runs_on_import(node: ast.stmt) -> bool:
    tested = ast.walk(node.test) if isinstance(node, ast.If) else ()
    is_main = any(isinstance(part, ast.Constant) and part.value == "__main__" for part in tested)
    return not is_main and not isinstance(node, Definition)
