"""`--report FILE`: one JSON document about the whole run."""

import json
from typing import Any

from engine.records.run import RunEnded

from .document import Document
from .jsonl import finding_fields, plain
from .outcome import Outcome

VERSION = 1
_OF_A_CAPSULE = ("step", "path", "kind", "cause", "rank", "size_bytes")


class Report(Document):
    def _text(self, end: RunEnded) -> str:
        return json.dumps(self._fields(end), indent=2, allow_nan=False) + "\n"

    def _fields(self, end: RunEnded) -> dict[str, Any]:
        return report_fields(self._outcome, end)


def report_fields(outcome: Outcome, end: RunEnded) -> dict[str, Any]:
    start = outcome.start
    findings = [finding_fields(finding) for finding in outcome.findings]
    for finding in findings:
        del finding["withdrawn"]
    return {
        "version": VERSION,
        "status": end.status,
        "exit_code": end.exit_code,
        "signal": end.signal,
        "message": end.message,
        "argv": plain(start.argv) if start else None,
        "seed": start.seed if start else None,
        "duration_s": round(end.duration_s, 3),
        "backward_calls": end.backward_calls,
        "optimizer_steps": end.optimizer_steps,
        "watched": not outcome.unwatched,
        "findings": findings,
        "gates": plain(outcome.gates.results),
        "spikes": plain(outcome.spikes),
        "spike_count": outcome.spike_count,
        "capsules": [
            {name: plain(getattr(capsule, name)) for name in _OF_A_CAPSULE}
            for capsule in outcome.capsules.values()
            if capsule.kind
        ],
        "unchecked": outcome.unchecked,
    }
