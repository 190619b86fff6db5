"""`--report FILE`: one JSON document about the whole run."""

import json
from typing import Any

from engine.records.run import RunEnded

from .document import Document
from .jsonl import finding_fields, plain

VERSION = 1


class Report(Document):
    def _text(self, end: RunEnded) -> str:
        return json.dumps(self._document(end), indent=2, allow_nan=False) + "\n"

    def _document(self, end: RunEnded) -> dict[str, Any]:
        start = self._outcome.start
        findings = [finding_fields(finding) for finding in self._outcome.findings]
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
            "watched": not self._outcome.unwatched,
            "findings": findings,
            "spikes": plain(self._outcome.spikes),
            "spike_count": self._outcome.spike_count,
            "unchecked": self._outcome.unchecked,
        }
