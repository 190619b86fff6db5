"""What the page says in words and tables."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from engine.history import History
from engine.records.layers import Layers
from engine.records.run import Finding
from engine.records.setup import Setup
from engine.records.spikes import Spike

from .... import wording
from ....text import clean, counted, duration, number
from ...text import ending

CONTEXT_LINES = 4  # on each side of a finding's line
MAX_SOURCE_CHARACTERS = 300  # in a line
FIRST_OF_A_RULE = 5  # findings that come ahead of any rule's later ones
LAST_OUTPUT_LINES = 30
MAX_LAYERS_IN_ORDER = 1_000  # more may not fit, so those with a note then come first


class Verdict(NamedTuple):
    tone: str  # "error", "warning" or "good"
    headline: str
    ending: str


def verdict(history: History, is_whole: bool) -> Verdict:
    """It is "good" only for a run that was seen to train, in full, and to end well."""
    state = history.state()
    end = state.end
    counts: Counter[str] = Counter(finding.severity for finding in history.findings())
    trained = state.step is not None or bool(end and (end.backward_calls or end.optimizer_steps))
    parts = [counted(counts[noun], noun) for noun in ("error", "warning") if counts[noun]]
    if failed := sum(gate.status == "failed" for gate in history.gates()):
        parts.append(counted(failed, "failed gate"))
    if not history.is_watched():
        parts.append("not watched in full" if trained else "not watched")
    elif not (parts or trained):
        parts.append("no training seen")
    tone = "error" if counts["error"] or failed else "warning" if parts or not is_whole else "good"
    headline = ", ".join(parts) or "no findings"
    if not is_whole:
        headline += " in an incomplete recording"
    if end is None:
        reached = "" if state.step is None else f"; it reached step {state.step}"
        return Verdict(tone, headline, f"the run's end is not known{reached}")
    if end.status == "failed":
        tone, headline = "error", f"the script failed; {headline}"
    work = f"{counted(end.optimizer_steps, 'optimizer step')}, "
    work += counted(end.backward_calls, "backward")
    return Verdict(tone, headline, f"{ending(end)} after {duration(end.duration_s)}: {work}")


def findings(history: History) -> list[Finding]:
    """Errors first. One rule's many findings cannot crowd those of another off the page."""
    seen: Counter[str] = Counter()

    def order(finding: Finding) -> tuple[bool, bool]:
        seen[finding.rule] += 1
        return seen[finding.rule] > FIRST_OF_A_RULE, finding.severity != "error"

    return sorted(history.findings(), key=order)


def by_rule(found: list[Finding]) -> list[list[Finding]]:
    groups = defaultdict(list)
    for finding in found:
        groups[finding.rule, finding.severity].append(finding)
    return list(groups.values())


def source_lines(history: History, finding: Finding) -> list[tuple[int, str]]:
    """With their numbers. Empty if the recording lacks the finding's own line."""
    lines, at = (history.source(finding.file or "") or "").split("\n"), finding.line or 0
    if not (0 < at <= len(lines) and lines[at - 1].strip()):
        return []
    first = max(at - CONTEXT_LINES, 1)
    near = [
        (line, code[:MAX_SOURCE_CHARACTERS] + "…" * (len(code) > MAX_SOURCE_CHARACTERS))
        for line, code in enumerate(map(str.rstrip, lines[first - 1 : at + CONTEXT_LINES]), first)
    ]
    filled = [index for index, (_, code) in enumerate(near) if code]
    return near[filled[0] : filled[-1] + 1]


def last_output(history: History) -> list[str]:
    """Only of a script that failed, for its traceback."""
    end = history.state().end
    lines = history.output()[-LAST_OUTPUT_LINES:] if end and end.status == "failed" else []
    return [clean(line.text, multiline=True) for line in lines]


def spike_cause(spike: Spike) -> str:
    layer = wording.spike_layer(spike)
    if layer and spike.layer_times:
        layer += f" (×{number(spike.layer_times, 2)})"
    return "; ".join(filter(None, (wording.spike_rows(spike), layer)))


class Layer(NamedTuple):
    name: str
    values: tuple[float | None, ...]  # rms, max, the shares that are zero and saturated, gradient
    note: str


def layers(history: History) -> tuple[Layers, list[Layer]] | None:
    """The last measurement on the first rank that has one."""
    measured = (one for rank in history.ranks() for one in history.snapshots(Layers, rank=rank))
    if (record := next(measured, None)) is None:
        return None
    notes = {s.layer: f"jumped first at step {s.step}" for s in history.spikes()}
    notes |= {name: f.rule for f in history.findings() for name in f.subjects}
    columns = record.rms, record.abs_max, record.zero_share, record.saturated_share, record.grad_rms
    rows = []
    for name, values in zip(record.names, zip(*columns, strict=False), strict=False):
        is_finite = all(math.isfinite(value or 0) for value in values)
        rows.append(Layer(name, values, notes.get(name, "" if is_finite else "not finite")))
    if len(rows) > MAX_LAYERS_IN_ORDER:
        rows.sort(key=lambda row: not row.note)
    return record, rows


def setups(history: History) -> list[Setup]:
    """Ranks mostly train the same model, so each is taken from the first rank that has it."""
    by_model: dict[str, Setup] = {}
    for rank in history.ranks():
        for setup in history.snapshots(Setup, rank=rank):
            by_model.setdefault(setup.model, setup)
    return list(by_model.values())
