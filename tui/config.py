"""Settings from the `[tool.tui]` table of the user's pyproject.toml."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.conditions import ConditionError, names_in, parse_condition
from engine.rules import RULES
from engine.rules.ledger import Ignore

from .cli.errors import Refusal, suggestion
from .reports.gates import KINDS, Gate
from .reports.outcome import FAILING

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

KEYS = ("ignore", "fail-on", *KINDS)


@dataclass(frozen=True)
class Config:
    ignores: tuple[Ignore, ...] = ()
    fail_on: str = "error"
    gates: tuple[Gate, ...] = ()
    warning: str = ""


def parse_ignore(text: str, where: str) -> Ignore:
    rule, colon, glob = (part.strip() for part in text.partition(":"))
    names = [kind.name for kind in RULES]
    if rule not in names:
        raise Refusal(f"{where}: no rule is called {rule!r}. {suggestion(rule, names)}")
    if colon and not glob:
        raise Refusal(f"{where}: {text!r} has no pattern after the colon")
    return Ignore(rule, glob or "*")


def parse_gates(given: Mapping[str, Any], where: str = "--") -> tuple[Gate, ...]:
    """`given` has the conditions by kind. In a message, the kind follows `where`."""
    gates = []
    for kind in KINDS:
        texts = given.get(kind, ())
        texts = [texts] if isinstance(texts, str) else texts
        if not isinstance(texts, list | tuple) or not all(isinstance(t, str) for t in texts):
            raise Refusal(f'{where}{kind} must be a list of strings, such as ["loss > 5"]')
        for text in texts:
            try:
                parse_condition(text)
            except ConditionError as error:
                raise Refusal(f"{where}{kind}: {error}") from None
            if not names_in(text):
                raise Refusal(f"{where}{kind}: {text!r} names no value, such as loss")
            gates.append(Gate(kind, text.strip()))
    return tuple(gates)


def load_config(*folders: Path) -> Config:
    """From the nearest pyproject.toml with the table, at or above each folder in turn."""
    for folder in folders:
        for path in (parent / "pyproject.toml" for parent in (folder, *folder.parents)):
            try:
                text = path.read_text(encoding="utf-8-sig")
            except FileNotFoundError:
                continue
            except OSError as error:
                return Config(warning=f"{path} was not read: {error.strerror}")
            except UnicodeDecodeError:
                return Config(warning=f"{path} was not read: TOML must be saved as UTF-8")
            try:
                tools = tomllib.loads(text).get("tool")
            except tomllib.TOMLDecodeError as error:
                if "tool.tui" in text:
                    raise Refusal(f"{path} is not valid TOML: {error}") from None
                continue  # a slip in a file that says nothing to us is no reason not to run
            if isinstance(tools, dict) and "tui" in tools:
                return _from_table(tools["tui"], f"{path}: [tool.tui]")
            if isinstance(tools, dict) and "torch-tui" in tools:
                return Config(warning=f"{path}: rename [tool.torch-tui] to [tool.tui] to use it")
    return Config()


def _from_table(table: Any, where: str) -> Config:
    if not isinstance(table, dict):
        raise Refusal(f"{where} must be a table")
    if "notify" in table:  # the file may be a stranger's, and nobody expects it to run a command
        raise Refusal(f"{where} cannot name a command to run: give --notify on the command line")
    for key in table.keys() - set(KEYS):
        raise Refusal(f"{where} has no key {key!r}. {suggestion(key, KEYS)}")
    ignore, fail_on = table.get("ignore", []), table.get("fail-on", "error")
    if not isinstance(ignore, list) or not all(isinstance(item, str) for item in ignore):
        raise Refusal(f'{where} ignore must be a list of strings, such as ["no-gradient:head.*"]')
    if not isinstance(fail_on, str) or fail_on not in FAILING:
        raise Refusal(f"{where} fail-on cannot be {fail_on!r}. {suggestion(str(fail_on), FAILING)}")
    ignores = tuple(parse_ignore(item, f"{where} ignore") for item in ignore)
    return Config(ignores, fail_on, parse_gates(table, f"{where} "))
