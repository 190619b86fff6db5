"""What pauses a run that nobody drives, and for how long, on a clock of the test's own."""

import pytest

from engine.records.autograd import NonFinite
from engine.records.commands import Attend, Go, Hold, Verdict
from engine.records.loop import Step
from engine.records.run import AwaitingVerdict, Finding, Hello, Paused
from engine.records.spikes import Spike
from engine.records.trends import Suspicion
from engine.rules.ledger import Ignore
from engine.runner.attendance import LEFT_S, Attendance, Levers
from engine.runner.plan import RunPlan
from engine.runner.stepping import LAGGARD_S, STRAGGLER_S, PauseCoordinator

ERROR = Finding(rule="non-finite", severity="error", step=3, message="")
WARNING = Finding(rule="zero-lr", severity="warning", step=3, message="", id=1)
SPIKE = Spike(step=3, of="loss", value=9.0, usual=1.0)
REMOTE_NAN = NonFinite(phase="backward", certainty="unknown", maybe_remote=True, outcome="harm")


class Job:
    def __init__(self, ranks=1, world_size=None, **planned):
        self.sent, self.said, self.stops, self.time_s = [], [], [], 0.0
        plan = RunPlan(argv=["train.py"], seed=0, **planned)
        self.pauses = PauseCoordinator(self._send, plan.first_go, lambda: self.time_s)
        say = self.said.append
        levers = Levers(ask=print, type=print, stop=self.stops.append, say=say, announce=say)
        self.attendance = Attendance(plan, self.pauses, levers, lambda: self.time_s)
        size = world_size or ranks
        for rank in range(ranks):
            self.pauses.joined(rank, distributed=size > 1)
            self.pauses.observe(Hello(rank=rank, pid=1, distributed=size > 1, world_size=size))

    def _send(self, rank, command):
        self.sent.append(command)

    def last(self, kind):
        return next((command for command in self.sent[::-1] if isinstance(command, kind)), None)

    def halt(self, *records, rank=0, step=3, point="before-update"):
        for record in (*records, AwaitingVerdict(rank=rank)):
            self.pauses.observe(record)
        where = {"rank": rank, "step": step, "microbatch": 1, "backward_calls": step + 1}
        self.pauses.observe(Paused(point=point, **where))
        self.wait(0)

    def wait(self, seconds):
        self.time_s += seconds
        self.pauses.tick()
        self.attendance.tick()

    def drive(self, is_driven):
        self.attendance.attend(is_viewed=is_driven, is_driven=is_driven)
        self.wait(0)


@pytest.mark.parametrize(
    ("pause_on", "pausing"),
    [
        (None, []),
        ("never", []),
        ("error", [ERROR]),
        ("warning", [ERROR, WARNING]),
        ("spike", [ERROR, WARNING, SPIKE]),
    ],
)
def test_each_level_pauses_at_its_own_and_at_worse(pause_on, pausing):
    for record in (ERROR, WARNING, SPIKE, Suspicion(finding=WARNING)):
        job = Job(pause_on=pause_on)
        job.pauses.observe(record)
        assert bool(job.last(Hold)) == (record in pausing)


def test_a_headless_script_waits_and_keeps_its_batch_only_while_a_viewer_is_there():
    job, free = Job(), Attend(verdicts="never", keeps_step=False)
    assert job.last(Attend) == free
    job.drive(True)
    assert job.last(Attend) == Attend(verdicts="alarms", keeps_step=True)
    job.drive(False)
    assert job.last(Attend) == free


def test_pause_on_never_keeps_a_dashboard_from_idling_the_script():
    job = Job(first_go=Go(), pause_on="never")
    job.attendance.obey(Go())
    job.pauses.observe(ERROR)
    assert job.last(Attend) == Attend(verdicts="never", keeps_step=True)
    assert not job.last(Hold) and not job.last(Go).script_pauses


def test_the_wait_stands_still_while_someone_drives_and_then_begins_again():
    job = Job(pause_on="error", wait_s=100)
    job.halt(ERROR)
    assert job.said == [
        "paused at step 3 on non-finite, before the optimizer writes, for up to 100 s"
    ]
    job.wait(99)
    job.drive(True)
    job.wait(5000)
    job.drive(False)
    job.wait(99)
    assert job.last(Go) is None
    job.wait(1)
    assert job.last(Go) == Go() and "nobody has attached in 100 s" in job.said[-1]


def test_with_no_wait_a_hold_lasts_until_a_viewer_has_been_and_gone():
    job = Job(pause_on="error")
    job.halt(ERROR)
    job.wait(10**6)
    job.drive(True)
    job.drive(False)
    assert job.last(Go) is None
    job.wait(LEFT_S)
    assert job.last(Go) == Go()


def test_a_pause_or_breakpoint_of_the_viewers_own_leaves_with_it():
    job = Job(pause_on="error", wait_s=100)
    job.drive(True)
    job.attendance.obey(Go(step=3))
    job.halt(point="step")
    job.drive(False)
    assert job.last(Go) == Go()


def test_fail_fast_stops_the_script_once_its_hold_is_over():
    job = Job(pause_on="error", wait_s=5, stop_on=("error",))
    job.halt(ERROR)
    assert job.attendance.defers_stop("--fail-fast") and job.stops == []
    job.wait(5)
    assert job.stops == ["--fail-fast"] and job.last(Go) is None


@pytest.mark.parametrize("is_ending", [False, True])
def test_a_signal_ends_a_hold_and_one_to_end_prevents_the_next(is_ending):
    job = Job(pause_on="warning")
    job.halt(WARNING)
    job.attendance.signalled("a signal", is_ending)
    assert job.sent[-1] == Go()
    job.pauses.observe(ERROR)
    assert (job.sent[-1] == Hold()) != is_ending


@pytest.mark.parametrize(
    ("ignores", "action"), [((), "pause"), ((Ignore("non-finite"),), "continue")]
)
def test_a_rank_is_held_at_a_nan_before_the_rank_that_made_it_has_spoken(ignores, action):
    job = Job(ranks=2, pause_on="error", ignores=ignores)
    job.halt(REMOTE_NAN)
    assert job.last(Verdict).action == action


def test_ranks_that_miss_each_other_within_a_step_meet_before_its_update():
    job = Job(ranks=2, pause_on="error")
    job.halt(ERROR, rank=1, point="backward")
    job.wait(STRAGGLER_S)
    assert job.sent[-2:] == [Go(step=3, update=True)] * 2 and job.said == []
    job.halt(rank=0)
    job.halt(rank=1)
    assert "before the optimizer writes" in job.said[0]


def test_a_rank_that_stands_before_its_update_stays_there_while_the_others_come():
    job = Job(ranks=3, pause_on="error")
    job.halt(ERROR, rank=1)
    job.halt(rank=2, point="backward")
    job.wait(STRAGGLER_S)
    assert job.sent.count(Go(step=3, update=True)) == 2 and list(job.pauses.paused) == [1]


@pytest.mark.parametrize("has_stepped", [True, False])
def test_a_rank_that_may_be_in_a_collective_is_freed_and_a_slow_one_waited_for(has_stepped):
    job = Job(ranks=2, pause_on="error")
    job.halt(ERROR, rank=1)
    if has_stepped:
        job.pauses.observe(Step(step=3, track=0, track_step=3))
    job.wait(2 * STRAGGLER_S)
    assert bool(job.last(Go)) == has_stepped
    job.wait(LAGGARD_S)
    assert job.last(Go) == Go(step=4, update=True)
    job.halt(rank=0, step=4)
    job.halt(rank=1, step=4)
    assert "step 4 on non-finite, a step late" in job.said[-1]


@pytest.mark.parametrize(("record", "holds"), [(ERROR, True), (WARNING, False)])
def test_with_ranks_under_other_launchers_only_a_nan_holds(record, holds):
    job = Job(world_size=2, pause_on="warning")
    job.halt(record)
    job.wait(2 * STRAGGLER_S)
    assert (job.last(Go) is None) == holds and ("other launchers" in job.said[0]) != holds
