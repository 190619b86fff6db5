"""A script running in a child process, and the thread that serves it."""

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from ..records.base import Record
from ..records.commands import SETTINGS_VARIABLE, Command, Stop
from ..records.run import UNWATCHED, Finding, Output, RunStarted, Stopping, Unchecked
from ..records.viewers import Notice
from .attendance import Attendance, Levers
from .companion import END_OF_INPUT
from .companions import Companions
from .console import Console
from .controls import Controls
from .dead_ranks import DeadRanks
from .ending import Ending
from .excerpts import read_source
from .pipeline import Pipeline, Sink
from .plan import RunPlan
from .probes import Probes
from .processes import Job, signal_name
from .redaction import Redactor
from .relay import ENDING, SignalRelay
from .serving import Loop
from .shutdown import Shutdown, ShutdownThread
from .spawn import spawn
from .streams import Channel, Streams
from .viewer_socket import ViewerSocket
from .viewers import RecordedSoFar, Viewer, Viewers

BY_THE_USER = "stopped by the user"


class LiveRun:
    """Its methods may be called from any thread, or a signal handler.

    A headless script shares our process group, as it would share its shell's job. Under the
    dashboard it has a group of its own, so that it outlives the terminal, and so has torchrun.
    Sinks are called on the run's thread: first with `RunStarted`, last with `RunEnded`.
    """

    def __init__(
        self,
        plan: RunPlan,
        streams: Streams,
        console: Console,
        warn: Callable[[str], None],
        on_waiting: Callable[[str], None],
        writes_log: str | None = None,
        on_hold: Callable[[str], None] | None = None,
    ) -> None:
        """Starts the script, so that it can import torch while the caller prepares its sinks.

        The callbacks get sentences for the user: `on_waiting` while the script is ending or goes on
        from a hold, and `on_hold` when it has begun to wait for a viewer.
        """
        self.plan = plan
        self.hung_up = False
        self._streams = streams
        self._console = console
        self._warn = warn
        self._detached = self._signalled_to_end = False
        self._ending = Ending()
        self._finished = threading.Event()
        self._loop = Loop(streams, self._read_output)
        selector, self._post = self._loop.selector, self._loop.post
        self._redactor = Redactor.for_run(plan.argv, os.environ)
        for path in plan.sources:  # it may print a key that it holds
            self._redactor.text(read_source(path) or "")
        self._pipeline = Pipeline(plan.ignores, self._redactor)
        self._probes = Probes(selector, self._pipeline, plan.first_go, self._guard_groups)
        self._pauses = self._probes.pauses
        levers = Levers(
            ask=self._probes.ask,
            type=streams.type,
            stop=self.stop,
            say=on_waiting,
            announce=on_hold or on_waiting,
        )
        self._attendance = Attendance(plan, self._pauses, levers)
        self._viewers = Viewers(self._attendance)
        self._socket = ViewerSocket(self.private_folder, selector, self._viewers)
        self._own = Viewer("the dashboard of tui run", lambda _: None, is_attached=False)
        self.controls = Controls(self._take_own)
        self._started_at = time.time()
        self._companions = Companions(streams, self._probes.listener.folder, plan.argv)
        environment = plan.environment(self._probes.listener.path, writes_log)
        self._process = spawn(plan, environment, streams)
        self._guard_groups()
        self._job = Job(self._process.pid, environment[SETTINGS_VARIABLE])
        ranks = self._probes.ranks
        self._dead_ranks = DeadRanks(ranks)
        self._launcher = self._probes.follow(plan, self._job)
        self._relay = SignalRelay(self._job, self._companions, receivers=self._launcher.receivers)
        self._shutdown = Shutdown(
            self._job, partial(ranks.are_winding_down, self._process.pid), on_waiting
        )
        self._shutdown_thread = ShutdownThread(self._shutdown)

    def start(
        self,
        sinks: Sequence[Sink],
        screen: Sink | None = None,
        recorded_so_far: RecordedSoFar = lambda: None,
    ) -> None:
        """`screen` is the run's own dashboard: the viewer that `controls` speak for."""
        self._pipeline.sinks = [*sinks, self._viewers, self._react]
        self._pipeline.screen = self._viewers
        self._viewers.recorded_so_far = recorded_so_far
        if screen:
            self._own.send = screen
            self._viewers.join(self._own)
        threading.Thread(target=self._await_exit, name="reaper", daemon=True).start()
        threading.Thread(target=self._serve, name="runner", daemon=True).start()

    @property
    def stop_reason(self) -> str:
        return self._ending.stop_reason

    @property
    def finished(self) -> bool:
        return self._finished.is_set()

    @property
    def exited(self) -> bool:
        return self._process.returncode is not None

    @property
    def private_folder(self) -> str:
        """Where the probes have their socket and their shared files."""
        return self._probes.listener.folder

    @property
    def viewers_socket(self) -> str:
        return self._socket.path

    @property
    def sink_failed(self) -> bool:
        return self._pipeline.sink_failed

    def wait(self, timeout_s: float | None = None) -> bool:
        """Until every sink has had `RunEnded`."""
        return self._finished.wait(timeout_s)

    def tell_viewers(self, text: str) -> None:
        self._post(lambda: self._viewers(self._redactor.record(Notice(text=text))))

    def _take_own(self, command: Command) -> None:
        self._post(partial(self._viewers.take, self._own, command))

    def stop(self, reason: str = BY_THE_USER) -> None:
        if not self.exited:
            self._ending.stop_reason = self.stop_reason or reason
        self._pauses.stopping = True
        self._post(partial(self._probes.stop, Stop(reason=self.stop_reason)))
        can_answer = bool(self._probes.ranks.connected)
        self._shutdown_thread.post(partial(self._shutdown.stop, reason == BY_THE_USER, can_answer))

    def pass_on(self, number: int) -> None:
        """Sees to it that the script gets, once, this signal that we have got."""
        self._signalled_to_end |= number in ENDING
        self._relay.pass_on(number)
        heed = partial(self._attendance.signalled, signal_name(number), number in ENDING)
        self._relay.then(partial(self._post, heed))
        if number == signal.SIGINT:
            if not self.exited:
                self._ending.interrupted = True
                self._ending.stop_reason = self.stop_reason or "interrupted"
            self._shutdown_thread.post(partial(self._shutdown.note_interrupt, time.monotonic()))

    def pass_on_ignored(self, number: int) -> None:
        """For a signal that the script started with ignored: we expect no end to follow it."""
        # torchrun sets a handler for SIGHUP, and so would undo nohup.
        if not (number == signal.SIGHUP and self.plan.leaves_the_terminal):
            self._relay.pass_on(number)

    def signal_all(self, number: int) -> None:
        if not self.exited:
            self._job.signal_all(number)

    def resize(self) -> None:
        self._post(self._resize)

    def _resize(self) -> None:
        self._streams.resize()
        if not self.exited:
            self._job.signal_group(signal.SIGWINCH)

    def detach(self, reason: str = "") -> None:
        """The run's own dashboard has gone, by the user's wish or else for `reason`.

        The script goes on headless. But one that was left paused by accident is stopped, unless a
        hold was asked for, or it has had a signal to end: then it runs on to act on that.
        """
        self._relay.then(partial(self._post, partial(self._detach, reason)))

    def _detach(self, reason: str) -> None:
        self._detached = True
        self._streams.channels[0].outlet = self._console.out
        may_hold = self.plan.pause_on is not None or self.plan.wait_s is not None
        if reason and self._pauses.paused and self._viewers.driver is self._own and not may_hold:
            self._stop_unasked(reason)
        self._viewers.leave(self._own)

    def _stop_unasked(self, reason: str) -> None:
        """A script that has been told to end is left to do so in its own way."""
        if not (self.stop_reason or self._signalled_to_end or self.exited):
            self.stop(reason)

    def _await_exit(self) -> None:
        try:
            code, ranks = self._process.wait(), self._probes.ranks
            self._relay.close()
            self._post(self._guard_groups)
            # After a normal end, its background children stay, as they would under python.
            cut_short = self.stop_reason or code < 0 or (code and ranks.distributed)
            self._shutdown_thread.finish(self._companions, bool(cut_short))
        finally:
            self._loop.end()

    def _serve(self) -> None:
        try:
            self._pipeline.judge(self._run_started())
            self._loop.run(self._tick, self._socket.flush, lambda: self._attendance.is_in_lockstep)
        except Exception as error:  # the probes switch off, and the keeper takes over
            text = f"the rest of the run: watching ended after an internal error ({error!r})"
            self._pipeline.emit(Unchecked(key=UNWATCHED, text=text))
        finally:
            self._probes.close()
            self._streams.close()
            self._companions.dismiss(wait=self._streams.all_closed)
            self._process.wait()
            self._finish()

    def _finish(self) -> None:
        try:
            code = self._launcher.finish(self._process.returncode, bool(self.stop_reason))
            self._pipeline.flush()
            duration_s = time.time() - self._started_at
            end = self._ending.record(code, self._probes.ranks, duration_s)
            self._pipeline.judge(end)
        finally:
            self._socket.close()
            self._loop.close()
            self._finished.set()

    def _read_output(self, channels: list[Channel]) -> None:
        self._probes.catch_up()
        for channel in channels:
            if self._console.reader_gone and self._shutdown.has_signalled:
                channel.outlet = None  # `| head` should not end in our own KeyboardInterrupt
            if text := channel.read():
                self._pipeline.add_output(
                    Output(text=text, stream=channel.stream, step=self._pauses.step)
                )

    def _tick(self) -> None:
        self._probes.tick()
        self._socket.tick()
        self._attendance.tick()
        if self._detached:
            self._streams.type(END_OF_INPUT)  # nobody is left to answer an `input()`
        if self._console.reader_gone and not self.hung_up:
            self._stop_unasked("its output was closed")
        if not self.stop_reason and (news := self._dead_ranks.news()):
            self._warn(self._redactor.text(news))

    def _guard_groups(self) -> None:
        script = [] if self.exited else [self._process.pid]
        # A rank in a container reports a pid that is another process's here, such as 1.
        ranks = set(self._probes.ranks.pids()).difference(script)
        members = [process.pid for process in self._job.members()] if ranks else []
        self._companions.guard([*script, *ranks.intersection(members)])

    def _react(self, record: Record) -> None:
        self._pauses.observe(record)
        if isinstance(record, Finding):
            if record.severity in self.plan.stop_on and not record.withdrawn:
                reason = f"--fail-fast, at {record.rule}"
                if not self._attendance.defers_stop(reason):
                    self._stop_unasked(reason)
        elif isinstance(record, Stopping):
            if not (self._ending.probe_stop_reason or self.stop_reason):
                self._shutdown_thread.post(self._shutdown.expect_end)
            self._ending.probe_stop_reason = record.reason

    def _run_started(self) -> RunStarted:
        plan = self.plan
        return RunStarted(
            ignores=[f"{ignore.rule}:{ignore.glob}" for ignore in plan.ignores],
            argv=self._redactor.arguments(plan.argv),
            cwd=os.getcwd(),
            started_at=self._started_at,
            seed=plan.seed,
            command=self._redactor.arguments(plan.command),
            device=plan.device,
            max_steps=plan.max_steps,
            nproc=plan.nproc or 1,
        )
