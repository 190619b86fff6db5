"""Starts and questions the keeper and the witness, two tiny processes that accompany a run.

A signal does not say who else got it, so they listen too. The witness is in our process group, and
the keeper is in a session of its own, where only a signal to every process of the job finds it.

Once the runner has gone, the keeper reads the script's output, without which its next `print` would
raise. If the witness is killed as well, our whole group was, and the keeper kills the script's.
"""

import enum
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from . import companion
from .streams import Streams

ANSWER_S = 5.0
EXIT_S = 1.0
# All that another program may send to a job to end it or to warn it.
_NAMES = "HUP INT QUIT ABRT USR1 USR2 ALRM TERM URG XCPU VTALRM PROF PWR"
RELAYED = [
    *(
        int(getattr(signal, f"SIG{name}"))
        for name in _NAMES.split()
        if hasattr(signal, f"SIG{name}")
    ),
    *range(getattr(signal, "SIGRTMIN", 0), getattr(signal, "SIGRTMAX", -1) + 1),
]


class Reach(enum.Enum):
    """To whom a signal was sent."""

    RUNNER = enum.auto()
    GROUP = enum.auto()
    EVERY_PROCESS = enum.auto()


class _Companion:
    def __init__(
        self, words: Sequence[str], orders: dict[str, Any], fds: list[int], **options: Any
    ) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(ANSWER_S)
        self._lock = threading.Lock()
        orders = {**orders, "runner": theirs.fileno(), "signals": RELAYED}
        # It inherits the mask, so a signal that comes while it starts waits for its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
        try:
            with theirs, open(companion.__file__, "rb") as program:
                self.process = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-", *words],
                    env={**os.environ, companion.ORDERS_VARIABLE: json.dumps(orders)},
                    stdin=program,
                    pass_fds=[theirs.fileno(), orders["partner"], *fds],
                    **{"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options},
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def tell(self, request: str, numbers: Iterable[int]) -> None:
        with suppress(OSError):
            self._socket.sendall(" ".join([request, *(f"{n:d}" for n in numbers)]).encode() + b"\n")

    def heard(self, numbers: Iterable[int], since: float) -> bool:
        with self._lock, suppress(OSError, IndexError):
            self.tell("heard", numbers)
            return float(self._socket.recv(4096).split()[-1]) > since
        return False

    def dismiss(self) -> None:
        self._socket.close()


class Companions:
    def __init__(self, streams: Streams, folder: str, script_argv: Sequence[str]) -> None:
        """`folder` is the run's private one, which the keeper removes if we cannot."""
        outlets = {c.stream: c.outlet.fd for c in streams.channels if c.outlet}
        targets = [(c.fd, 1 if c.stream == "stdout" else 2) for c in streams.channels]
        keepers_end, witnesses_end = socket.socketpair()
        with keepers_end, witnesses_end:
            # With the script's words on its command line, `pkill -f train.py` finds the keeper too.
            self._keeper = _Companion(
                script_argv,
                {"partner": keepers_end.fileno(), "folder": folder, "targets": targets},
                [channel.fd for channel in streams.channels],
                start_new_session=True,
                **outlets,
            )
            self._witness = _Companion((), {"partner": witnesses_end.fileno()}, [])

    def reach(self, numbers: Sequence[int], since: float) -> Reach:
        """The widest of any of these signals, since that reading of `time.monotonic`."""
        if self._keeper.heard(numbers, since):
            return Reach.EVERY_PROCESS
        return Reach.GROUP if self._witness.heard(numbers, since) else Reach.RUNNER

    def guard(self, leaders: Iterable[int]) -> None:
        """Names the processes whose own groups, if they have any, must not outlive ours."""
        self._keeper.tell("groups", leaders)

    def dismiss(self, wait: bool) -> None:
        """They stay for as long as a background child of the script can still print."""
        both = self._keeper, self._witness
        for each in both:
            each.dismiss()
        for each in both if wait else ():
            with suppress(subprocess.TimeoutExpired):
                each.process.wait(EXIT_S)
