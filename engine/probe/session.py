"""Wires the probe of one process together, and sees it through the life of that process."""

import atexit
import functools
import os
import sys
from collections.abc import Sequence
from types import TracebackType

from ..records.commands import Settings
from ..records.run import Leaving
from .capsules.keeper import Keeper
from .checks.registry import CHECKS
from .compat import features, old_saved
from .compat.compiler import never_compiled
from .compat.features import Feature
from .compat.modes import unobserved
from .compat.patches import Patches
from .control.connection import Connection
from .control.link import RunnerLink
from .control.questions import Questions
from .control.safe_points import SafePoints
from .hooks import (
    clips,
    deepspeed,
    forward,
    grad_scaler,
    loaders,
    loads,
    loggers,
    loop_calls,
    losses,
    schedulers,
)
from .hooks.backward import BackwardHook
from .hooks.optimizers import OptimizerHook
from .hooks.safe_point import enter_step
from .script import syntax
from .startup import endings, writes
from .startup.redirect import redirect_cuda
from .tensors.readback import Readback
from .training.backwards import Backwards
from .training.calls import Calls
from .training.changes import LastChanges
from .training.check import Check
from .training.context import Context
from .training.dispatch import Dispatcher
from .training.events import Exit
from .training.gradient_calls import GradientCalls
from .training.guard import Guard
from .training.state import LoopState
from .training.steps import Steps

MAX_CORE_FAILURES = 5  # one odd backward need not end the watching, but a run of them does

current: "Probe | None" = None


class Probe:
    def __init__(self, settings: Settings, link: RunnerLink) -> None:
        self.settings = settings
        self.guard = Guard(self._failed)
        readback = Readback(self.guard.failed)
        self.connection = Connection(link, readback, self.finish)
        self.state = LoopState(self.connection, readback, settings)
        # For the scenario API's calls, which are checks that the script itself asks for.
        self.context = Context(self.state, settings, self.guard.run, self.guard.suspended)
        self._changes = LastChanges()
        questions = Questions(self.guard, self.state, self._changes)
        self._checks = Dispatcher(self.state, settings, self.guard)
        resumed = functools.partial(self._checks.notify, "resumed")
        self.safe_points = SafePoints(
            self.state, self.connection, questions, settings, self._runner_gone, resumed
        )
        self.connection.on_send = self.safe_points.record_sent
        self._calls = Calls(self.state, self._checks.notify)
        self._patches = Patches(self.guard)
        self._failures = 0
        self._has_ended = False

    def install(self, checks: Sequence[type[Check]] = CHECKS) -> None:
        global current
        current = self
        settings, state, patches = self.settings, self.state, self._patches
        redirect_cuda(settings.device, patches, self.connection.unchecked)
        self._list_missing()
        syntax.note_start()
        notify, safe_point = self._checks.notify, self.safe_points.reach
        backwards = Backwards(state, notify)
        steps = Steps(state, notify, backwards, self._changes)
        calls = self._calls
        gradient_calls = GradientCalls(state, notify, lambda: enter_step(state, safe_point, True))
        BackwardHook(state, backwards, steps, calls, gradient_calls, safe_point).install(patches)
        OptimizerHook(state, steps, calls, gradient_calls, safe_point).install(patches)
        forward.install(patches, state, calls, self.switch_off)
        losses.install(patches, calls)
        loaders.install(patches, state, calls)
        loads.install(patches, calls)
        schedulers.install(patches, calls)
        loggers.install(patches, state)
        clips.install(patches, calls, state.clipping)
        grad_scaler.install(patches, state, steps, safe_point)
        deepspeed.install(patches, state, steps, safe_point)
        loop_calls.install(patches, calls, writes.note_written, with_functions=settings.gradcheck)
        never_compiled(writes.audit)
        old_saved.observe_pack_hooks(patches, self.connection.unchecked)
        state.sites.stamper.install(patches)
        state.sites.set_stamping(features.has(Feature.BACKWARD))
        self._checks.start(checks)
        if settings.replay:
            from .capsules.replay import Replay

            self._checks.start([Replay], state, self.connection, patches, self.safe_points)
        elif settings.capsule_folder and settings.capsules != "off":
            self._checks.start([Keeper], state, self.connection)

    def uninstall(self) -> None:
        global current
        self.switch_off()
        self._patches.undo()
        current = None

    def switch_off(self) -> None:
        self._checks.close()
        self.guard.switch_off()
        self.state.sites.close()

    def _list_missing(self) -> None:
        settings = self.settings
        is_wanted = {
            Feature.OPTIONAL: False,
            Feature.TRACE: settings.trace_step is not None,
            Feature.GRADCHECK: settings.gradcheck,
            Feature.REDIRECTION: settings.device is not None,
        }
        for path, feature in features.MISSING.items():
            text = f"{feature.value}: {features.lack(path)}"
            if feature in (Feature.BACKWARD, Feature.STEPS):
                self.connection.unwatched(text)
            elif is_wanted.get(feature, True):
                self.connection.unchecked(feature.value, text)

    def _failed(self, cause: str) -> None:
        if self.state.has_lost_device():
            return
        self._failures += 1
        if self._failures < MAX_CORE_FAILURES:
            self.connection.unchecked("core", f"part of a step: the probe failed ({cause})")
        elif self._failures == MAX_CORE_FAILURES:
            self._give_up(f"the probe failed ({cause})")

    def _give_up(self, why: str) -> None:
        self.switch_off()
        self.state.readback.abandon()
        self.connection.unwatched(f"everything from step {self.state.clock.step} on: {why}")

    def _runner_gone(self) -> None:
        if problem := self.connection.link.problem:
            self._give_up(problem)
        elif self.settings.max_steps is None:
            self.switch_off()
        else:  # steps are still counted, so that the limit holds
            self._checks.close()

    def script_ending(self, traceback: TracebackType | None) -> None:
        if not self._has_ended:
            self._has_ended = True
            self.guard.enter(self._end_script, Exit(traceback, self.safe_points.has_stopped))

    @unobserved
    def _end_script(self, ending: Exit) -> None:
        self.guard.run(self._calls.end_evaluation)
        self.guard.run(self.state.readback.drain)
        self.state.scaling.release()
        self.state.tracks.settle()  # which names the modules, if no backward has yet
        self._checks.notify("script_ended", ending)
        self.connection.link.flush()

    def finish(self) -> None:
        # A daemon thread may be paused for good with the lock.
        if self.guard.lock.acquire(timeout=1):
            try:
                self.script_ending(getattr(sys, "last_traceback", None))
                self.guard.enter(self._end_process)
                self.switch_off()
            finally:
                self.guard.lock.release()

    @unobserved
    def _end_process(self) -> None:
        connection = self.connection
        self.guard.run(self.state.readback.drain)
        self._checks.notify("process_ended")
        if connection.is_connected:
            connection.emit(Leaving(error=endings.last_error()))
        self.guard.run(self.state.readback.drain)
        connection.link.flush()
        if connection.link.problem:
            self._runner_gone()

    def after_fork(self) -> None:
        self.guard.after_fork()
        self.connection.start_again()
        self.state.after_fork()
        self.safe_points.reset()


def attach(settings: Settings) -> None:
    """Watches this process from now until it exits."""
    probe = Probe(settings, RunnerLink(settings.socket))
    try:
        probe.install()
    except BaseException:
        probe.uninstall()
        raise
    atexit.register(probe.finish)
    os.register_at_fork(after_in_child=probe.after_fork)
    endings.listeners.append(probe.script_ending)
    endings.watch_script_run()
    endings.watch_spawned_ranks()
