"""Why a run ended, and the record that says so."""

import signal
from dataclasses import dataclass

from ..records.run import RunEnded, Status
from .processes import signal_name
from .ranks import Ranks

SIGNAL_BASE = 128  # as shells report a process that a signal killed


@dataclass
class Ending:
    stop_reason: str = ""  # why we stopped the script
    probe_stop_reason: str = ""  # why its probe did, as for --max-steps
    interrupted: bool = False  # by the user's own Ctrl-C

    def record(self, return_code: int, ranks: Ranks, duration_s: float) -> RunEnded:
        killer = signal_name(-return_code) if return_code < 0 else None
        code = SIGNAL_BASE - return_code if killer else return_code
        status: Status
        if self.stop_reason:
            status, message = "stopped", self.stop_reason
            # Our own KeyboardInterrupt, or a collective that our stop broke, is not its failure.
            ours = code == SIGNAL_BASE + signal.SIGINT or (code == 1 and ranks.distributed)
            if ours and not self.interrupted:
                code, killer = 0, None
        elif code:
            status, message = "failed", ranks.first_failure()
        else:
            message = self.probe_stop_reason
            status = "stopped" if message else "completed"
        backward_calls, optimizer_steps = ranks.counts()
        return RunEnded(
            status=status,
            exit_code=code,
            signal=killer,
            message=message,
            backward_calls=backward_calls,
            optimizer_steps=optimizer_steps,
            duration_s=duration_s,
        )
