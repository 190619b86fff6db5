"""Decides where the ranks pause, and answers those that wait for a verdict."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..records.autograd import NonFinite
from ..records.base import Record
from ..records.commands import Attend, Command, Go, Hold, Verdict, Welcome
from ..records.loop import Step
from ..records.run import AwaitingVerdict, Finding, Hello, Paused, Resumed
from ..records.spikes import Spike

# A rank that has not paused this long after another may be in a collective, waiting for it.
STRAGGLER_S = 1.0
# Before weights are spoilt to free a rank that may only be slow. NCCL's timeout is ten minutes.
LAGGARD_S = 30.0
MAX_QUEUED_KEYS = 20
NAN_RULE = "non-finite"
PAUSES_AT = {  # for each value of --pause-on
    "never": (),
    "error": ("error",),
    "warning": ("error", "warning"),
    "spike": ("error", "warning", "spike"),
}


@dataclass(eq=False)
class Cause:
    """Of a pause that no viewer has asked for."""

    name: str
    is_shared: bool = False  # gradients carry a NaN to every rank, also of other launchers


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
        self.cause: Cause | None = None
        self.is_late = False  # the ranks could be gathered only a step after it
        self.awaits_first_nan = True  # later ones pause a run only as new findings
        self._send = send
        self._clock = clock
        self._is_driven = first_go is not None
        self._pause_on = "error" if self._is_driven else "never"
        self._attend: Attend | None = None
        self._unseen: set[int] = set()  # the job's ranks that have not joined us
        self._stepped: dict[int, int] = {}  # by rank, the step of its latest update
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
        if self._attend:
            self._send(rank, self._attend)
        if self._holding:
            self._send(rank, Hold())

    def left(self, rank: int) -> None:
        self._ranks.discard(rank)
        self.paused.pop(rank, None)
        self._stepped.pop(rank, None)
        if not self._ranks:
            self._unseen.clear()
            self._coupled = False  # the next script may be of another kind

    def attend(self, pause_on: str, is_driven: bool, command: Attend) -> None:
        """Who is there has changed, and with it what pauses the run."""
        self._pause_on, self._is_driven = pause_on, is_driven
        if command != self._attend:
            self._attend = command
            for rank in self._ranks:
                self._send(rank, command)

    @property
    def has_ranks_elsewhere(self) -> bool:
        """Those of a job's other launchers, which no pause of ours reaches."""
        return bool(self._unseen)

    @property
    def is_settled(self) -> bool:
        """Whether all ranks are paused, and will stay where they are."""
        return self.paused.keys() == self._ranks and not (
            self.has_ranks_elsewhere and self._is_short_of_the_update()
        )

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

    def observe(self, record: Record) -> None:
        if isinstance(record, Step):
            self._stepped[record.rank] = record.step
        elif isinstance(record, Finding):
            self._found(record)
        elif isinstance(record, Spike) and "spike" in PAUSES_AT[self._pause_on]:
            self._alarm(Cause("a spike"))
        elif isinstance(record, NonFinite):
            self._saw_nan(record)
        elif isinstance(record, Hello) and record.distributed:
            self._unseen = set(range(record.world_size)) - self._ranks
        elif isinstance(record, AwaitingVerdict):
            self._give_verdict(record.rank)
        elif isinstance(record, Paused) and record.rank in self._ranks:
            self._has_paused(record)
        elif isinstance(record, Resumed):
            self.paused.pop(record.rank, None)

    def tick(self) -> None:
        waited_s = self._clock() - self._paused_at
        if not self.paused or self.is_settled or waited_s < STRAGGLER_S:
            return
        step = max(paused.step for paused in self.paused.values())
        if not (self._holding and self._coupled):
            self._arrived()
        elif self._is_short_of_the_update():
            there = {rank for rank, paused in self.paused.items() if paused.point != "backward"}
            self._gather(self._ranks - there, step)
        elif not self._pinned:
            # It may be past this step's end already, but not past the next one's.
            cause = self.cause
            self._start(Go(step=step + 1), stepping=True)
            self.cause = cause
        elif not self._is_driven and (waited_s > LAGGARD_S or self._has_gone_past(step)):
            self.is_late = True  # unless it is freed, its collective times out and ends the job
            self._gather(self._ranks, step + 1)
        else:
            self._arrived()

    def _is_short_of_the_update(self) -> bool:
        """A rank that has an alarm to show can go on as far as that with its weights unharmed."""
        return self._alarmed and any(p.point == "backward" for p in self.paused.values())

    def _has_gone_past(self, step: int) -> bool:
        return any(self._stepped.get(rank, -1) >= step for rank in self._ranks - self.paused.keys())

    def _gather(self, ranks: set[int], step: int) -> None:
        """Before an update, every collective that shares the step's gradients is over."""
        for rank in () if self.stopping else ranks:
            self.paused.pop(rank, None)
            self._send(rank, Go(step=step, update=True))
        self._paused_at = self._clock()

    def _start(self, go: Go, stepping: bool = False) -> None:
        if self.stopping:
            return
        self._go = replace(go, script_pauses=self._is_driven and self._pause_on != "never")
        self.cause, self.is_late = None, False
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
        is_nan = (finding.rule, finding.severity) == (NAN_RULE, "error")
        self.awaits_first_nan &= not is_nan
        if finding.severity in PAUSES_AT[self._pause_on] or self._any_finding:
            self._alarm(Cause(finding.rule, is_shared=is_nan))

    def _saw_nan(self, record: NonFinite) -> None:
        """Only the rank on which a NaN arose reports it, and the others may be there before it."""
        if self._coupled and record.outcome == "harm" and not record.scaled:
            if self.awaits_first_nan and self._pause_on != "never":
                self._alarm(Cause(NAN_RULE, is_shared=True))
            self.awaits_first_nan = False

    def _alarm(self, cause: Cause) -> None:
        self._alarmed = True
        self.cause = self.cause or cause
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
