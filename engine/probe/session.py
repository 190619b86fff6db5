"""The probe of one process: it wires the hooks to the checks, and keeps our failures our own."""

import atexit
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable, Sequence
from traceback import extract_tb
from types import TracebackType
from typing import Any, TypeVar

import msgspec
import torch

from ..records.base import Record
from ..records.commands import Settings, Welcome
from ..records.loop import TestStarted
from ..records.run import Hello, Leaving, Unchecked
from .checks.registry import CHECKS
from .compat import state as internals
from .compat.patches import Patches
from .control.link import Link
from .control.questions import Questions
from .control.safe_points import Point, Stepper
from .cruise import Cruise
from .gradients import Gradients
from .hooks import optimizers as optimizer_hooks
from .hooks.forward import ModuleCalls
from .hooks.grad_scaler import Scaling
from .script.frames import is_from_signal_handler
from .startup import endings
from .tensors.readback import Readback
from .training.accumulation import Feeds
from .training.backwards import Backwards
from .training.catalog import Catalog
from .training.check import Check
from .training.clock import Clock
from .training.steps import Updates
from .training.tracks import Tracks

MAX_CORE_FAILURES = 5  # one odd backward need not end the watching, but a run of them does
MAX_UNCHECKED = 500
_TEST_VARIABLE = "PYTEST_CURRENT_TEST"
_HOOKS = [name for name, value in vars(Check).items() if callable(value) and name[0] != "_"]
Kind = TypeVar("Kind", bound=Check)

current: "Probe | None" = None


class Probe:
    def __init__(
        self, settings: Settings, link: Link, checks: Sequence[type[Check]] = CHECKS
    ) -> None:
        self.settings, self.link = settings, link
        self.active = True
        self.stopping = False
        self.rank = 0
        self.world_size = 1
        self.patches = Patches()
        self.readback = Readback(self._failed)
        self.catalog = Catalog(self.emit)
        self.tracks = Tracks(self.catalog, self.emit)
        self.clock = Clock(self.tracks)
        self.feeds = Feeds()
        self.gradients = Gradients(self.readback)
        self.modules = ModuleCalls(self)
        self.scaling = Scaling(self)
        self.backwards = Backwards(self)
        self.updates = Updates(self)
        self.cruise: Cruise | None = None
        self.stepper = Stepper(self)
        self.questions = Questions(self)
        self._lock = threading.RLock()
        self._connected = self._ending = False
        self._unchecked: dict[str, str] = {}
        self._core_failures = 0
        self._test: str | None = None
        self._checks = dict.fromkeys(kind(self) for kind in checks)  # an ordered set
        self._listeners: dict[str, list[tuple[Check, Callable[..., None]]]] = {}
        self._index_listeners()

    def install(self) -> None:
        global current
        current = self
        for path, unseen in internals.missing().items():
            self.unchecked(path, f"{unseen}: torch {torch.__version__} has no {path}")
        self.guarded(None, self.modules.install)
        self.guarded(None, self.backwards.install)
        self.guarded(None, optimizer_hooks.install, self)
        self.guarded(None, self.scaling.install)
        self.notify("install")

    def uninstall(self) -> None:
        global current
        self.switch_off()
        self.patches.undo()
        current = None

    def switch_off(self) -> None:
        """The wrappers stay, since Dynamo may have guards on them, but they do nothing."""
        if self.active:
            self.notify("uninstall")
            self.active = False
            self._checks.clear()
            self._index_listeners()

    def check(self, kind: type[Kind]) -> Kind | None:
        """The running check of that class; None if it has been switched off."""
        return next((check for check in self._checks if isinstance(check, kind)), None)

    @internals.never_compiled
    def guarded(self, owner: Check | None, function: Callable[..., Any], *args: Any) -> Any:
        """Call under the lock and unobserved. If it raises, `owner` is switched off and the result
        is None. The core passes no owner."""
        if not self.active or (owner and owner not in self._checks):
            return None
        with self._lock:
            caller, self.readback.owner = self.readback.owner, owner
            try:
                return internals.unobserved(function, *args)
            except Exception as error:
                self._failed(owner, error)
                return None
            finally:
                self.readback.owner = caller

    def notify(self, hook: str, *args: Any) -> None:
        readback = self.readback
        caller = readback.owner
        for check, listener in self._listeners[hook]:
            readback.owner = check
            try:
                listener(*args)
            except Exception as error:
                self._failed(check, error)
        readback.owner = caller

    def checks_can_rest(self) -> bool:
        return all(check.can_rest() for check, _ in self._listeners["can_rest"])

    def end_cruise(self) -> None:
        if self.cruise:
            self.guarded(None, self.cruise.end)

    def _index_listeners(self) -> None:
        for hook in _HOOKS:
            own = [c for c in self._checks if getattr(type(c), hook, None) is not vars(Check)[hook]]
            self._listeners[hook] = [(check, getattr(check, hook)) for check in own]

    def _failed(self, owner: Check | None, error: Exception) -> None:
        if is_from_signal_handler(error):
            raise error
        where = extract_tb(error.__traceback__)[-1]
        line = f"{os.path.basename(where.filename)}:{where.lineno}"
        cause = f"{type(error).__name__}: {str(error)[:200]}, in {line}"
        if owner is None:
            self._core_failures += 1
            gave_up = self._core_failures >= MAX_CORE_FAILURES
            what = f"everything from step {self.clock.step} on" if gave_up else "part of a step"
            self.unchecked("core", f"{what}: the probe failed ({cause})")
            if gave_up:
                self.link.flush()
                self.switch_off()
        elif owner in self._checks:
            del self._checks[owner]
            self._index_listeners()
            text = f"{owner.name}: switched off at step {self.clock.step} ({cause})"
            self.unchecked(f"check {owner.name}", text)
            try:
                owner.uninstall()
            except Exception as second:
                self._failed(owner, second)

    def connect(self) -> None:
        """Only a process that trains says hello, so launchers and data workers stay silent."""
        if self._connected:
            return
        self._connected = True
        if torch.utils.data.get_worker_info():
            self.link.close()
            return
        self.link.open()
        self.link.send(_hello())
        welcome = self.link.receive(wait=True)
        if isinstance(welcome, Welcome):
            self.rank, self.world_size = welcome.rank, _hello().world_size
            self.stepper.go(welcome.go)
        if multiprocessing.parent_process():  # a forked one exits with no atexit
            multiprocessing.util.Finalize(None, self.finish, exitpriority=0)
        for key, text in self._unchecked.items():
            self.emit(Unchecked(key=key, text=text))

    def emit(self, record: Record) -> None:
        """Send a record, after those that are still waiting for their values."""
        with self._lock:
            if not self._connected:
                self.connect()
            if record.rank != self.rank:
                msgspec.structs.force_setattr(record, "rank", self.rank)
            if self.readback.is_waiting:
                self.readback.then(lambda: self.link.send(record))
            else:
                self.link.send(record)

    def unchecked(self, key: str, text: str) -> None:
        """Say what goes unchecked and why. A later text with the same key replaces this one."""
        known = self._unchecked.get(key)
        if known != text and (known or len(self._unchecked) < MAX_UNCHECKED):
            self._unchecked[key] = text
            if self._connected:
                self.emit(Unchecked(key=key, text=text))

    def alarm(self) -> None:
        """What was just emitted may be an error: wait for the verdict at the next safe point."""
        self.stepper.alarmed = self.settings.await_verdicts

    def drain(self) -> None:
        """Fetch all that is waiting, at the cost of a device sync."""
        while self.active and self.readback.is_waiting:
            self.guarded(None, self.readback.flush)

    def enter_step(self, begins_step: bool) -> None:
        """On entry to each backward and update. The script may pause or end here."""
        self.note_test()
        if begins_step or not self.clock.started:
            with self._lock:
                if not internals.in_backward():
                    self.stepper.before_next_step()
                self.clock.begin_step()
                self.guarded(None, self.notify, "step_started", self.clock.step)

    def note_test(self) -> None:
        if "_pytest" not in sys.modules:  # a test's child process inherits the variable
            return
        test = os.environ.get(_TEST_VARIABLE, "").rpartition(" (")[0] or None
        if test != self._test:
            self._test = test
            self.emit(TestStarted(name=test))

    def checkpoint(self, point: Point) -> None:
        """The script may pause or end here."""
        if self.active and not internals.in_backward():
            with self._lock:
                self.stepper.checkpoint(point)

    def script_ending(self, traceback: TracebackType | None) -> None:
        if not self._ending:
            self._ending = True
            self.end_cruise()
            self.drain()
            self.guarded(None, self.notify, "script_ending", None if self.stopping else traceback)
            self.guarded(None, self.link.flush)

    def finish(self) -> None:
        # A daemon thread may be paused for good with the lock.
        if self._lock.acquire(timeout=1):
            try:
                self.script_ending(getattr(sys, "last_traceback", None))
                self.drain()
                self.guarded(None, self.notify, "finish")
                self.drain()
                if self._connected and self.active:
                    self.emit(Leaving(error=endings.last_error()))
                self.link.flush()
                self.switch_off()
            finally:
                self._lock.release()

    def after_fork(self) -> None:
        """The child speaks for itself, if it trains at all."""
        self._lock = threading.RLock()
        self.link.close()
        self.link = Link(self.settings.socket)
        self._connected = False
        self.readback.discard()
        self.cruise = None
        self.clock = Clock(self.tracks)
        self.stepper = Stepper(self)
        self.catalog.forget_announcements()
        self.tracks.forget_announcements()


def _hello() -> Hello:
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank, world_size = (
            str(torch.distributed.get_rank()),
            str(torch.distributed.get_world_size()),
        )
    distributed = rank.isdigit() and world_size.isdigit()
    return Hello(
        rank=int(rank) if distributed else 0,
        pid=os.getpid(),
        distributed=distributed,
        world_size=int(world_size) if distributed else 1,
        torch_version=str(torch.__version__),
    )


def attach(settings_json: str) -> None:
    """Watch this process from now until it exits."""
    settings = msgspec.json.decode(settings_json, type=Settings)
    probe = Probe(settings, Link(settings.socket))
    probe.install()
    atexit.register(probe.finish)
    os.register_at_fork(after_in_child=probe.after_fork)
    endings.listeners.append(probe.script_ending)
    endings.watch_script_run()
    endings.watch_spawned_ranks()
