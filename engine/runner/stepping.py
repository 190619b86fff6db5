"""Decides where the ranks pause, and answers those that wait for a verdict."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from ..records.base import Record
from ..records.commands import Command, Go, Hold, Verdict, Welcome
from ..records.run import AwaitingVerdict, Finding, Paused, Resumed

# A rank that has not paused this long after another may be in a collective, waiting for it.
STRAGGLER_S = 1.0
MAX_QUEUED_KEYS = 20


class PauseCoordinator:
    """Ranks get absolute targets, so that they stop at the same place whenever they are told."""

    def __init__(
        self,
        send: Callable[[int, Command], None],
        first_go: Go | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.paused: dict[int, Paused] = {}
        self.step = 0  # the latest that any rank has reached
        self.backward_calls = 0
        self.stopping = False
        self._send = send
        self._clock = clock
        self._interactive = first_go is not None
        self._go = first_go or Go()
        self._ranks: set[int] = set()
        self._coupled = False  # by collectives
        self._holding = False
        self._pinned: set[int] = set()  # ranks that stay put, since they have something to show
        self._paused_at = 0.0
        self._alarmed = False  # by a finding since the last `Go`
        self._any_finding = False
        self._findings: set[tuple[int, str]] = set()
        self._stepping = self._go.step == 0  # a short move is under way, so keys queue up
        self._queued: deque[Callable[[], None]] = deque(maxlen=MAX_QUEUED_KEYS)

    def joined(self, rank: int, distributed: bool) -> None:
        self._ranks.add(rank)
        self._coupled |= distributed
        self._send(rank, Welcome(rank=rank, go=self._go))
        if self._holding:
            self._send(rank, Hold())

    def left(self, rank: int) -> None:
        self._ranks.discard(rank)
        self.paused.pop(rank, None)

    def pause(self) -> None:
        self._holding, self._stepping = True, False
        self._queued.clear()
        for rank in self._ranks:  # one that looks paused may have been resumed since
            self._send(rank, Hold())

    def run(self, go: Go, *, to_finding: bool = False) -> None:
        self._queued.clear()
        self._start(go)
        self._any_finding = to_finding

    def next_microbatch(self) -> None:
        if self._stepping:
            self._queued.append(self.next_microbatch)
            return
        done = max((p.backward_calls for p in self.paused.values()), default=self.backward_calls)
        self._start(Go(backward_calls=done + 1), stepping=True)

    def next_step(self, track: int | None = None) -> None:
        if self._stepping:
            self._queued.append(lambda: self.next_step(track))
            return
        places = {_position(paused) for paused in self.paused.values()}
        in_line = len(places) == 1 and self.paused.keys() == self._ranks
        if track is not None and (in_line or not self._coupled):
            self._start(Go(track=track), stepping=True)
        else:
            self._start(Go(step=self._next_step_end()), stepping=True)

    def detach(self) -> None:
        """Nobody is watching any more: never pause again."""
        self._interactive = False
        self.run(Go())

    def observe(self, record: Record) -> None:
        if isinstance(record, Finding):
            self._found(record)
        elif isinstance(record, AwaitingVerdict):
            self._give_verdict(record.rank)
        elif isinstance(record, Paused) and record.rank in self._ranks:
            self._has_paused(record)
        elif isinstance(record, Resumed):
            self.paused.pop(record.rank, None)

    def tick(self) -> None:
        stragglers = self.paused and self.paused.keys() != self._ranks
        if not stragglers or self._clock() - self._paused_at < STRAGGLER_S:
            return
        if self._holding and self._coupled and not self._pinned:
            # It may be past this step's end already, but not past the next one's.
            step = max(paused.step for paused in self.paused.values())
            self._start(Go(step=step + 1), stepping=True)
        else:
            self._arrived()

    def _start(self, go: Go, stepping: bool = False) -> None:
        if self.stopping:
            return
        self._go = replace(go, script_pauses=self._interactive)
        self._holding = self._alarmed = self._any_finding = False
        self._stepping = stepping
        self.paused.clear()
        self._pinned.clear()
        for rank in self._ranks:
            self._send(rank, self._go)

    def _next_step_end(self) -> int:
        ends = (paused.step + (paused.point == "step") for paused in self.paused.values())
        return max(ends, default=self.step + 1)

    def _found(self, finding: Finding) -> None:
        key = (finding.id, finding.severity)
        if finding.withdrawn or key in self._findings:
            return
        self._findings.add(key)
        if self._interactive and (finding.severity == "error" or self._any_finding):
            self._alarmed = True
            self.pause()

    def _give_verdict(self, rank: int) -> None:
        if self.stopping:
            self._send(rank, Verdict(action="stop"))
        elif self._alarmed:
            self._pinned.add(rank)
            self._send(rank, Verdict(action="pause"))
        else:
            self._send(rank, Verdict(action="continue"))

    def _has_paused(self, paused: Paused) -> None:
        self.paused[paused.rank] = paused
        self._paused_at = self._clock()
        if paused.point == "script":  # the other ranks come to the same line, or wait for this one
            self._pinned.add(paused.rank)
            self._stepping = False
            self._queued.clear()
        elif not self._holding and len(self._ranks) > 1:
            if self._go.condition:
                self._pinned.add(paused.rank)
            if self._go.condition or _overshot(paused, self._go):
                self.pause()
        if self._holding and self._coupled:
            self._catch_up()
        if self.paused.keys() == self._ranks:
            self._arrived()

    def _catch_up(self) -> None:
        """Move the ranks that paused early on to where the furthest one stands."""
        lead = max(self.paused.values(), key=_position)
        mid_step = lead.point != "step"
        go = Go(step=lead.step, backward_calls=lead.backward_calls if mid_step else None)
        for rank, paused in list(self.paused.items()):
            if rank not in self._pinned and _position(paused) < _position(lead):
                del self.paused[rank]
                self._send(rank, go)

    def _arrived(self) -> None:
        self._stepping = False
        if self._queued:
            self._queued.popleft()()


def _position(paused: Paused) -> tuple[int, bool, int]:
    ended = paused.point == "step"
    return paused.step, ended, 0 if ended else paused.microbatch


def _overshot(paused: Paused, go: Go) -> bool:
    """Whether the target came too late, so that each rank pauses wherever it happens to be."""
    if go.backward_calls is not None:
        return paused.backward_calls > go.backward_calls
    return go.step is not None and paused.step > go.step
