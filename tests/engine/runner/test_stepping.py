"""The pauses against simulated ranks, whose messages are delayed and whose backwards are joint."""

import random
from collections import deque

import pytest

from engine.records.commands import Attend, Go, Hold, Verdict, Welcome
from engine.records.run import AwaitingVerdict, Finding, Paused, Resumed
from engine.runner.stepping import STRAGGLER_S, PauseCoordinator

MICROBATCHES = 2
POINTS = MICROBATCHES + 1  # in a step


class Rank:
    def __init__(self, number):
        self.number, self.inbox, self.outbox = number, deque(), deque()
        self.points, self.paused, self.held, self.go = 0, None, False, None

    def poll(self):
        while self.inbox:
            command = self.inbox.popleft()
            if isinstance(command, Hold):
                self.held = True
                continue
            self.go, self.held = command.go if isinstance(command, Welcome) else command, False
            if self.paused:
                self.paused = None
                self.outbox.append(Resumed(rank=self.number))

    def advance(self, ranks):
        step, index = divmod(self.points, POINTS)
        ended = index == MICROBATCHES
        if self.paused:
            self.poll()
            return
        if not ended and any(r.points - bool(r.paused) < self.points for r in ranks):
            return  # in a collective that another rank has not entered
        self.points += 1
        self.poll()
        microbatch = min(index + 1, MICROBATCHES)
        calls, go = step * MICROBATCHES + microbatch, self.go
        if (
            self.held
            or (go.step is not None and step + ended > go.step)
            or (go.backward_calls is not None and calls >= go.backward_calls)
            or (go.track is not None and ended)
        ):
            place = {"step": step, "microbatch": microbatch, "backward_calls": calls}
            self.paused = Paused(rank=self.number, point="step" if ended else "backward", **place)
            self.outbox.append(self.paused)


class World:
    def __init__(self, size, seed):
        self.random, self.time_s = random.Random(seed), 0.0
        self.ranks = [Rank(number) for number in range(size)]
        self.pauses = PauseCoordinator(self.send, Go(step=0), lambda: self.time_s)
        for number in range(size):
            self.pauses.joined(number, distributed=size > 1)

    def send(self, rank, command):
        self.ranks[rank].inbox.append(command)

    def run(self, moves):
        for _ in range(moves):
            rank = self.random.choice(self.ranks)
            if self.random.random() < 0.7:
                rank.advance(self.ranks)
            elif rank.outbox:
                self.pauses.observe(rank.outbox.popleft())
            self.time_s += STRAGGLER_S / 200
            self.pauses.tick()

    def settle(self):
        self.run(1500)
        places = {
            r.paused and (r.paused.step, r.paused.point, r.paused.microbatch) for r in self.ranks
        }
        assert len(places) == 1 and None not in places
        return places.pop()


@pytest.mark.parametrize("size", [1, 2, 4])
def test_keys_move_all_ranks_by_exactly_what_was_asked(size):
    world = World(size, seed=size)
    assert world.settle() == (0, "step", 2)
    world.pauses.next_microbatch()
    assert world.settle() == (1, "backward", 1)
    world.pauses.next_step()
    assert world.settle() == (1, "step", 2)
    for track in (0, None, 0):  # faster than the ranks can answer
        world.pauses.next_step(track)
    world.pauses.next_microbatch()
    assert world.settle() == (5, "backward", 1)
    world.pauses.run(Go(step=9))
    assert world.settle() == (9, "step", 2)


@pytest.mark.parametrize("size", [2, 3])
def test_a_pause_at_any_moment_brings_all_ranks_to_one_place(size):
    for seed in range(100):
        world = World(size, seed)
        world.pauses.run(Go())
        world.run(world.random.randrange(200))
        world.pauses.pause()
        step, point, _ = world.settle()
        world.pauses.next_step()
        assert world.settle() == (step + (point == "step"), "step", 2)


def finding(id=0, severity="error", **fields):
    return Finding(rule="non-finite", severity=severity, step=0, message="", id=id, **fields)


def answers(first_go, *events):
    sent = []
    pauses = PauseCoordinator(lambda rank, command: sent.append(command), first_go)
    pauses.joined(0, distributed=False)
    for event in events:
        event(pauses) if callable(event) else pauses.observe(event)
    return [command for command in sent[1:] if not isinstance(command, Go)]


def test_only_a_new_error_pauses():
    def resume(pauses):
        pauses.run(Go())

    waits = AwaitingVerdict()
    assert answers(Go(), finding()) == [Hold()]
    assert answers(Go(), finding(severity="warning"), waits) == [Verdict(action="continue")]
    repeat = (finding(), waits, resume, finding(count=2), waits)
    assert answers(Go(), *repeat) == [Hold(), Verdict(action="pause"), Verdict(action="continue")]


def test_running_to_a_finding_pauses_at_a_warning_too():
    warning = finding(severity="warning")
    assert answers(Go(), lambda pauses: pauses.run(Go(), to_finding=True), warning) == [Hold()]


def test_without_a_dashboard_nothing_pauses():
    assert answers(None, finding(), AwaitingVerdict()) == [Verdict(action="continue")]
    nobody = Attend(verdicts="never", keeps_step=False)
    events = lambda pauses: pauses.attend("never", False, nobody), finding(), AwaitingVerdict()
    assert answers(Go(), *events) == [nobody, Verdict(action="continue")]


def test_a_rank_that_shows_an_error_is_never_moved_on_to_join_the_others():
    sent, time_s = [], 0.0
    pauses = PauseCoordinator(
        lambda rank, command: sent.append((rank, command)), Go(), lambda: time_s
    )
    pauses.joined(0, distributed=True)
    pauses.joined(1, distributed=True)
    place = {"step": 3, "microbatch": 1, "backward_calls": 4}
    for record in (
        finding(rank=1),
        AwaitingVerdict(rank=1),
        Paused(rank=1, point="before-update", **place),
    ):
        pauses.observe(record)
    time_s += 10 * STRAGGLER_S
    pauses.tick()
    pauses.observe(Paused(rank=0, point="step", **place))
    assert (0, Hold()) in sent and not any(isinstance(command, Go) for _, command in sent)
