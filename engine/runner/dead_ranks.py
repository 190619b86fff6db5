"""Tells of a rank that has died while the others go on. Their fate is for their launcher."""

import time

from .ranks import Ranks

ABANDONED_S = 5.0  # most jobs have ended this long after one of their ranks has died


class DeadRanks:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._abandoned_at: float | None = None

    def news(self) -> str:
        """A sentence for the user, once for each death."""
        if not self._ranks.abandoned():
            self._abandoned_at = None
        elif self._abandoned_at is None:
            self._abandoned_at = time.monotonic()
        elif time.monotonic() - self._abandoned_at > ABANDONED_S:
            self._abandoned_at = float("inf")
            fate = self._ranks.first_failure()
            return f"{fate}; waiting for the launcher to end or restart the other ranks"
        return ""
