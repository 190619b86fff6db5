"""When to look for news, and when to paint it. Training shares the cores with us."""

import os
import time

IDLE_POLL_S = 0.1
EAGER_POLL_S = 0.01
EAGER_FOR_S = 0.5  # after a key, whose effect should show as soon as it arrives
FRAME_GAPS_S = (0.1, 1.5)  # the shortest and the longest
FEW_CORES = 4
CPU_SHARE_OF_FEW = 0.03  # of one core: with none to spare, our time is training's loss
CPU_SHARE_OF_MANY = 0.15


def _cpu_share() -> float:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return CPU_SHARE_OF_FEW if (cores or 1) <= FEW_CORES else CPU_SHARE_OF_MANY


class Pacer:
    """Spaces frames by what the last ones cost."""

    def __init__(self) -> None:
        self._share = _cpu_share()
        self._eager_until = 0.0
        self._painted_at = 0.0
        self._cpu_before_s: float | None = None
        self._costs_s = [0.0, 0.0]

    def key_pressed(self) -> None:
        self._eager_until = time.monotonic() + EAGER_FOR_S
        self._cpu_before_s = None

    @property
    def is_eager(self) -> bool:
        return time.monotonic() < self._eager_until

    @property
    def poll_s(self) -> float:
        return EAGER_POLL_S if self.is_eager else IDLE_POLL_S

    def frame_is_due(self) -> bool:
        if self._cpu_before_s is not None:  # by now Textual has done its part of the frame
            self._costs_s = [self._costs_s[-1], time.thread_time() - self._cpu_before_s]
            self._cpu_before_s = None
        shortest_s, longest_s = FRAME_GAPS_S
        gap_s = min(max(min(self._costs_s) / self._share, shortest_s), longest_s)
        return time.monotonic() - self._painted_at >= gap_s

    def frame_begins(self) -> None:
        self._painted_at, self._cpu_before_s = time.monotonic(), time.thread_time()
