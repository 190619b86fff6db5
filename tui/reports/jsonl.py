"""`--format jsonl`: one strict JSON object a line. docs/json.md describes the fields."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from engine.records.base import Record
from engine.records.loop import Params
from engine.records.names import Names
from engine.records.plain import Plain
from engine.records.run import Finding, Output, RunEnded

MAX_LINE_CHARACTERS = 65536  # a longer line of output comes in several records
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def plain(value: Any) -> Any:
    """As JSON can hold it: with every field of a record, and non-finite numbers as strings."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, str):  # a path that is not UTF-8 holds surrogates, which parsers refuse
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, Plain):
        value = value.as_dict()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value


def finding_fields(finding: Finding) -> dict[str, Any]:
    fields = plain(finding)
    del fields["params"]  # ids for the dashboard; `subjects` has the names
    return fields


class JsonLines:
    """A sink. `write` gets whole lines, each with its newline."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._names: defaultdict[int, Names] = defaultdict(Names)
        self._unfinished: dict[tuple[int, str], Output] = {}
        self._written: dict[int, Finding] = {}
        self._recounted: dict[int, Finding] = {}

    def __call__(self, record: Record) -> None:
        if isinstance(record, Output):
            self._output(record)
        elif isinstance(record, Finding):
            self._finding(record)
        elif record.PUBLIC:
            if isinstance(record, RunEnded):
                self.finish()
            kind = record.JSON_TYPE or record.TAG
            self._line({"type": kind, **self._fields(record)})

    def finish(self) -> None:
        """Write what is held back. `RunEnded` does so; a recording that was cut has none."""
        for output in self._unfinished.values():
            self._lines(output, [output.text])
        for finding in self._recounted.values():
            self._line({"type": "finding", **finding_fields(finding)})
        self._unfinished.clear()
        self._recounted.clear()

    def _fields(self, record: Record) -> dict[str, Any]:
        names, fields = self._names[record.rank], plain(record)
        names.observe(record)
        if isinstance(record, Params):
            for info in fields["params"]:
                info["name"] = names.param(info.pop("id"))
                if info["master_of"] is not None:
                    info["master_of"] = names.param(info["master_of"])
            return fields
        for holder in fields.get("groups", [fields]):
            for column in holder.keys() & {"params", "estimated"}:
                holder[column] = [names.param(param) for param in holder[column]]
        return fields

    def _finding(self, finding: Finding) -> None:
        """Written when found, upgraded or withdrawn, and again at the end if it has changed."""
        last = self._written.get(finding.id)
        if last and (last.severity, last.withdrawn) == (finding.severity, finding.withdrawn):
            self._recounted[finding.id] = finding
            return
        self._written[finding.id] = finding
        self._recounted.pop(finding.id, None)
        self._line({"type": "finding", **finding_fields(finding)})

    def _output(self, output: Output) -> None:
        key = (output.rank, output.stream)
        start = self._unfinished.pop(key, None)
        *ended, rest = ((start.text if start else "") + output.text).split("\n")
        lines = [f"{line}\n" for line in ended]
        if len(rest) >= MAX_LINE_CHARACTERS:
            lines.append(rest)
        elif rest:
            self._unfinished[key] = replace(output, text=rest)
        self._lines(output, lines)

    def _lines(self, output: Output, lines: list[str]) -> None:
        fields = {"type": "output", "rank": output.rank, "step": output.step}
        head = _encode({**fields, "stream": output.stream}).removesuffix("}")
        if lines:
            self._write("".join(f'{head},"text":{_encode(line)}}}\n' for line in lines))

    def _line(self, fields: dict[str, Any]) -> None:
        self._write(_encode(fields) + "\n")
