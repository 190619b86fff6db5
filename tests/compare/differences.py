"""Says in a few lines how two results of one case differ."""

import math
import re
import textwrap
from collections import defaultdict
from itertools import zip_longest

# Summing float32 in another order moves a norm by about this much.
RELATIVE_TOLERANCE = 1e-4
ABSOLUTE_TOLERANCE = 1e-7
VOLATILE_FIELDS = {"pid", "job", "argv", "started_at", "duration_s", "time_s", "step_s"}
VOLATILE_FIELDS |= {"data_s", "forward_s", "backward_s", "optimizer_s"}
VOLATILE_FIELDS |= {"resident_bytes", "reserved_bytes", "host_limit_bytes"}
MAX_FIELDS = 4  # shown for each type of record
MAX_VALUE_CHARS = 240
_ABSENT = "(none)"  # the field is null, or only the other version has it


def between(old, new, findings_only=False):
    """The order of records counts only among those of one type and rank."""
    lines = []
    if old["exit status"] != new["exit status"]:
        lines.append(f"exit status: {old['exit status']} -> {new['exit status']}")
    old, new = _by_type(old["records"]), _by_type(new["records"])
    lines += _findings(_standing(old.pop("finding", [])), _standing(new.pop("finding", [])))
    lines += _unchecked(old.pop("unchecked", []), new.pop("unchecked", []))
    if not findings_only:
        for kind in sorted((old.keys() | new.keys()) - {"source"}):
            lines += _records(kind, old[kind], new[kind])
    return lines


def _by_type(records):
    groups = defaultdict(list)
    for record in sorted(records, key=lambda record: record.get("rank", 0)):
        kept = {k: v for k, v in record.items() if k not in VOLATILE_FIELDS and v is not None}
        groups[kept.pop("type")].append(kept)
    return groups


def _standing(findings):
    """The last version of each finding that was not withdrawn, by rule."""
    rules = defaultdict(list)
    for finding in {finding.get("id", 0): finding for finding in findings}.values():
        if not finding.get("withdrawn"):
            # Which rank's report came first, and so the order of findings, is a race.
            rules[finding["rule"]].append(finding | {"id": None, "rank": None})
    return rules


def _findings(old, new):
    for rule in sorted(old.keys() | new.keys()):
        for before, after in zip_longest(old[rule], new[rule]):
            if before and after:
                for path, *values in _changes(before, after):
                    yield f"~ {rule} {_change(path, *values)}"
            else:
                sign, finding = ("-", before) if before else ("+", after)
                yield f"{sign} {rule} at step {finding['step']}: {_short(finding['message'])}"


def _unchecked(old, new):
    old, new = (
        set({(r.get("rank"), r["key"]): r["text"] for r in records}.values())
        for records in (old, new)
    )
    yield from (f"- unchecked: {_short(text)}" for text in sorted(old - new))
    yield from (f"+ unchecked: {_short(text)}" for text in sorted(new - old))


def _records(kind, old, new):
    """Shows the first change in each field, and counts the records in which that field differs."""
    if len(old) != len(new):
        yield f"{kind}: {len(old)} -> {len(new)} records"
    old, new = _by_position(old), _by_position(new)
    if len(old) == len(new) and (moved := [key for key in old if key not in new]):
        yield f"{kind}: {len(moved)} now come at other steps, first that of step {moved[0][1]}"
    fields = defaultdict(dict)
    for position in (key for key in old if key in new):
        for path, *values in _changes(old[position], new[position]):
            fields[re.sub(r"\[\d+]", "", path)].setdefault(position, _change(path, *values))
    for changes in list(fields.values())[:MAX_FIELDS]:
        (_, step, _), first = next(iter(changes.items()))
        yield f"{kind} {first} ({len(changes)} of {len(old)} records, from step {step})"
    if rest := list(fields)[MAX_FIELDS:]:
        yield f"{kind}: also {', '.join(rest)}"


def _by_position(records):
    """Keys records by rank, step and turn, so that one missing record does not shift the rest."""
    positions, turns = {}, defaultdict(int)
    for record in records:
        where = record.get("rank", 0), record.get("step", 0)
        positions[(*where, turns[where])] = record
        turns[where] += 1
    return positions


def _changes(old, new, path=""):
    """Yields the path and both values of each part that differs."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            inner = f"{path}.{name}" if path else name
            yield from _changes(old.get(name, _ABSENT), new.get(name, _ABSENT), inner)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _changes(*pair, f"{path}[{index}]")
    elif not _same(old, new):
        yield path, old, new


def _same(old, new):
    if isinstance(old, float) and isinstance(new, float):
        close = math.isclose(old, new, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE)
        return close or (math.isnan(old) and math.isnan(new))
    return old == new


def _change(path, old, new):
    return f"{path}: {_short(old)} -> {_short(new)}"


def _short(value):
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return textwrap.shorten(text, MAX_VALUE_CHARS)
