"""All that is known of the training loop in this process. Only `training` changes it."""

import os
import sys
from collections.abc import Callable, Set
from typing import Protocol

from torch.nn import Module

from ...records.base import Record
from ...records.commands import Settings
from ...records.loop import TestStarted
from ...records.run import CAPTURED
from ..compat.lifetimes import never_free
from ..compat.modes import is_capturing, unobserved
from ..graph.sites import Sites
from ..tensors.readback import Readback
from .accumulation import Accumulator, PendingBackward
from .batches import Batches
from .catalog import Catalog
from .clipping import Clipping
from .clock import Clock
from .logbook import Logbook
from .parameters import Track
from .plans import Plans
from .rows import Feed
from .scaling import Scaling
from .scheduler import Income
from .timing import Timing
from .tracks import Tracks

_TEST_VARIABLE = "PYTEST_CURRENT_TEST"


class Outbox(Protocol):
    """The way to the runner."""

    @property
    def world_size(self) -> int: ...

    def connect(self) -> None:
        """This process has begun to train."""

    def emit(self, record: Record) -> None:
        """Sends a record, after those that are still waiting for their values."""

    def unchecked(self, key: str, text: str) -> None:
        """Says what goes unchecked and why. A later text with the same key replaces this one."""

    def alarm(self) -> None:
        """What was just emitted may be an error: wait for the verdict at the next safe point."""


class LoopState:
    def __init__(self, outbox: Outbox, readback: Readback, settings: Settings) -> None:
        self.outbox, self.readback, self.trace_step = outbox, readback, settings.trace_step
        self.income = Income()
        self.catalog = Catalog(outbox.emit, self.income)
        self.tracks = Tracks(self.catalog, outbox.emit, outbox.unchecked)
        self.clock = Clock(self.tracks)
        self.accumulator = Accumulator()
        self.latest_backward: PendingBackward | None = None
        self.unstepped: list[Track] | None = None  # its tracks, until one of them steps
        self.gradients_were_cleared = False  # by a `zero_grad` since that backward
        self.scaling = Scaling(readback, outbox.emit)
        self.clipping = Clipping(readback)
        self.sites = Sites(self.catalog.module_label)
        self.test: str | None = None  # the pytest test that is running
        # The ids of the modules that have been called since this step's first backward, and of
        # those between the last step's and this one's.
        self.called: set[int] = set()
        self.called_earlier: set[int] = set()
        # One for each check that looks inside the module call that is running.
        self.inside: list[Callable[..., None]] = []
        self.batches = Batches()
        self.feed = Feed(self.batches, readback)
        self.timing = Timing(self.clock, outbox.unchecked)
        self.logbook = Logbook(self.clock, readback, outbox.emit, outbox.unchecked)
        self.plans = Plans(outbox.emit)
        self._always_stops = settings.capsules == "full"
        self.attend(settings.await_verdicts, settings.await_verdicts)

    def attend(self, stops_at_faults: bool, keeps_step: bool) -> None:
        """`stops_at_faults`: somebody wants the script held before a bad update, and will pay a
        drain a step for that. `keeps_step`: they may ask about the latest batches and update."""
        self.stops_at_faults, self.keeps_step = stops_at_faults or self._always_stops, keeps_step
        self.scaling.may_hold = not self.stops_at_faults
        self.feed.hold(keeps_step)

    def jump_to(self, step: int) -> None:
        """For a replay: the step that is about to begin gets this number."""
        self.clock.restart_at(step)
        self.plans = Plans(lambda _: None)  # the script's trainer or bar has only just started
        self.sites.set_stamping(True)

    def note_recording(self) -> None:
        """A backward or a step is being recorded, not run. A CUDA graph will train with it."""
        if is_capturing():
            self.outbox.connect()
            self.outbox.unchecked(CAPTURED, "steps captured in a CUDA graph, and their replays")

    def has_lost_device(self) -> bool:
        """Ask when the probe has raised: if so, that is no fault of its own, and the script's next
        op raises too."""
        if has_failed := self.readback.has_device_failed():
            self.readback.abandon()
            text = "the last step or two: the device failed before their values were read"
            self.outbox.unchecked("device", text)
        return has_failed

    def begin_step(self) -> None:
        self.clock.begin_step()
        self.plans.step_began(self.clock.step)
        if self.clock.step == 0:
            self.logbook.release()
        if self.trace_step is not None:  # a trace is of use only while the traced tensors live
            self.readback.never_lags = abs(self.clock.step - self.trace_step) <= 1
            if self.readback.never_lags:
                unobserved(self.readback.drain)()
        self.called_earlier = set(self.called)
        self.called.clear()

    def called_modules(self) -> Set[int]:
        """The ids of those that have been called in this step."""
        return self.called_earlier | self.called if self.called else self.called_earlier

    def name_model(self, model: Module, name: str) -> None:
        self.catalog.watch(model, name)
        for track in self.tracks:
            if any(param.info is None for param in track.params):
                track.name, track.announced = "", False

    def note_test(self) -> None:
        if "_pytest" not in sys.modules:  # a test's child process inherits the variable
            return
        test = os.environ.get(_TEST_VARIABLE, "").rpartition(" (")[0] or None
        if test != self.test:
            self.test = test
            self.outbox.emit(TestStarted(name=test))

    def after_fork(self) -> None:
        """The child speaks for itself, if it trains at all."""
        self.readback.after_fork()
        never_free(self.logbook, self.timing)  # it has no driver with which to free their events
        self.clock = Clock(self.tracks)
        self.logbook = Logbook(self.clock, self.readback, self.outbox.emit, self.outbox.unchecked)
        self.plans = Plans(self.outbox.emit)
        self.timing = Timing(self.clock, self.outbox.unchecked)
        self.catalog.forget_announcements()
        self.tracks.forget_announcements()
        self.sites.stamper.after_fork()
