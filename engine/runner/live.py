"""A script running in a child process, and the thread that serves it."""

import itertools
import os
import selectors
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from ..conditions import parse_condition
from ..records.base import Record
from ..records.commands import Evaluate, Go, Inspect, Stop
from ..records.run import Finding, Output, RunStarted, Stopping, Unchecked
from .console import Console
from .ending import Ending
from .keeper import END_OF_INPUT
from .pipeline import Pipeline, Sink
from .plan import RunPlan
from .probes import Probes
from .processes import ProcessTree, signal_group
from .shutdown import Shutdown
from .streams import Channel, Streams

TICK_S = 0.25
# Letting records gather for a moment saves the script a wake-up of this thread for each one.
GATHER_S = 0.004
# After the script's exit, enough reads to empty its buffers, but not to follow a child for ever.
LAST_ROUNDS = 64
LAST_WAIT_S = 0.1
ABANDONED_S = 5.0  # for the launcher, or a broken collective, to end the ranks after one has died
BY_THE_USER = "stopped by the user"


class LiveRun:
    """Implements `Controls`. Its methods may be called from any thread, or a signal handler.

    The script leads a session of its own, so that it outlives the terminal and this process.
    Sinks are called on the run's thread: first with `RunStarted`, last with `RunEnded`.
    """

    def __init__(self, plan: RunPlan, streams: Streams, console: Console) -> None:
        """Starts the script, so that it can import torch while the caller prepares its sinks."""
        self.plan = plan
        self.hung_up = False
        self._streams = streams
        self._console = console
        self._detached = self._swept = False
        self._ending = Ending()
        self._abandoned_at: float | None = None
        self._requests = itertools.count(1)
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._finished = threading.Event()
        self._selector = selectors.DefaultSelector()
        self._wake_read, self._wake_write = socket.socketpair()
        self._wake_write.setblocking(False)
        self._pipeline = Pipeline(plan.ignores)
        self._probes = Probes(self._selector, self._pipeline, plan.first_go, self._joined)
        self._pauses = self._probes.pauses
        self._started_at = time.time()
        streams.start_keeper(self._probes.listener.folder)
        self._process = subprocess.Popen(
            plan.command_line(),
            env=plan.environment(self._probes.listener.path),
            stdin=streams.stdin_fd,
            stdout=streams.stdout_fd,
            stderr=streams.stderr_fd,
            close_fds=False,  # ours are not inheritable; those we were given, as by `<(...)`, are
            start_new_session=True,
        )
        streams.close_script_ends()
        self._tree = ProcessTree(self._process.pid)
        self._shutdown = Shutdown(self._process.pid, self._tree)

    def start(self, sinks: Sequence[Sink]) -> None:
        self._pipeline.sinks = [*sinks, self._react]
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

    def wait(self, timeout_s: float | None = None) -> bool:
        """Until every sink has had `RunEnded`."""
        return self._finished.wait(timeout_s)

    def pause(self) -> None:
        self._post(self._pauses.pause)

    def resume(self) -> None:
        self._post(partial(self._pauses.run, Go()))

    def next_microbatch(self) -> None:
        self._post(self._pauses.next_microbatch)

    def next_step(self, track: int | None = None) -> None:
        self._post(partial(self._pauses.next_step, track))

    def run_to(self, step: int) -> None:
        self._post(partial(self._pauses.run, Go(step=min(step, 2**62))))

    def run_to_finding(self) -> None:
        self._post(partial(self._pauses.run, Go(), to_finding=True))

    def run_until(self, condition: str) -> None:
        parse_condition(condition)
        self._post(partial(self._pauses.run, Go(condition=condition)))

    def evaluate(self, source: str, rank: int = 0) -> int:
        command = Evaluate(request=next(self._requests), source=source)
        self._post(partial(self._probes.ask, rank, command))
        return command.request

    def inspect(self, param: int, rank: int = 0) -> int:
        command = Inspect(request=next(self._requests), param=param)
        self._post(partial(self._probes.ask, rank, command))
        return command.request

    def send_input(self, text: str) -> None:
        self._post(partial(self._streams.type, text.encode(errors="replace")))

    def stop(self, reason: str = BY_THE_USER) -> None:
        if not self.exited:
            self._ending.stop_reason = self.stop_reason or reason
        self._pauses.stopping = True
        ask = partial(self._post, partial(self._probes.stop, Stop(self.stop_reason)))
        self._shutdown.begin(ask if self._probes.ranks.connected else None)

    def interrupt(self) -> None:
        """Ctrl-C, as the script would get it under python. A repeat escalates."""
        if not self.exited:
            self._ending.interrupted = True
            self._ending.stop_reason = self.stop_reason or "interrupted"
        self._shutdown.begin(None)

    def forward(self, number: int) -> None:
        if self.exited:
            return
        # torchrun would die of a SIGUSR1 that is meant for the script.
        to_ranks = self.plan.nproc and number in (signal.SIGUSR1, signal.SIGUSR2)
        ranks = list(self._probes.ranks.connected.values())
        for pid in [rank.pid for rank in ranks] if to_ranks else [self._process.pid]:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def signal_all(self, number: int) -> None:
        if not self.exited:
            self._tree.send(number)

    def resize(self) -> None:
        self._post(self._streams.resize)
        if not self.exited:
            signal_group(self._process.pid, signal.SIGWINCH)

    def detach(self, reason: str) -> None:
        """The dashboard has gone: a running script goes on headless, and a paused one stops."""
        self._post(partial(self._detach, reason))

    def _detach(self, reason: str) -> None:
        self._detached = True
        self._streams.channels[0].outlet = self._console.out
        if self._pauses.paused and not self.stop_reason:
            self.stop(reason)
        self._pauses.detach()

    def _post(self, call: Callable[[], None]) -> None:
        self._calls.put(call)
        with suppress(OSError):  # the run is over
            self._wake_write.send(b"!")

    def _await_exit(self) -> None:
        try:
            code, ranks = self._process.wait(), self._probes.ranks
            # After a normal end, its background children stay, as they would under python.
            cut_short = self.stop_reason or code < 0 or (code and ranks.distributed)
            self._shutdown.script_exited(sweep=bool(cut_short))
        finally:
            self._swept = True
            self._post(lambda: None)

    def _serve(self) -> None:
        try:
            self._pipeline.judge(self._run_started())
            self._selector.register(self._wake_read, selectors.EVENT_READ, self._run_calls)
            for channel in self._streams.channels:
                self._selector.register(channel.fd, selectors.EVENT_READ, channel)
            next_tick = 0.0
            while not self._swept:
                self._round(TICK_S)
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + TICK_S
                    self._tick()
            for _ in range(LAST_ROUNDS):
                all_closed = all(channel.closed for channel in self._streams.channels)
                if not self._round(0 if all_closed else LAST_WAIT_S):
                    break
        except Exception as error:  # the probes switch off, and the keeper takes over
            text = f"the rest of the run: watching ended after an internal error ({error!r})"
            self._pipeline.emit(Unchecked(key="runner", text=text))
        finally:
            self._probes.close()
            self._streams.close()
            self._process.wait()
            self._finish()

    def _finish(self) -> None:
        try:
            self._pipeline.flush()
            duration_s = time.time() - self._started_at
            end = self._ending.record(self._process.returncode, self._probes.ranks, duration_s)
            self._pipeline.judge(end)
        finally:
            for resource in (self._selector, self._wake_read, self._wake_write):
                resource.close()
            self._finished.set()

    def _round(self, timeout_s: float) -> bool:
        ready = [key.data for key, _ in self._selector.select(timeout_s)]
        channels = [source for source in ready if isinstance(source, Channel)]
        started = time.monotonic()
        for source in ready:  # records first, since they say which step the output belongs to
            if not isinstance(source, Channel):
                source()
        if channels:
            self._probes.catch_up()
        for channel in channels:
            if self._console.reader_gone and self._shutdown.last_signal:
                channel.outlet = None  # `| head` should not end in our own KeyboardInterrupt
            if text := channel.read():
                self._pipeline.emit(
                    Output(text=text, stream=channel.stream, step=self._pauses.step)
                )
            if channel.closed:
                self._selector.unregister(channel.fd)
        if ready and not channels and (spare_s := GATHER_S - (time.monotonic() - started)) > 0:
            time.sleep(spare_s)
        return bool(ready)

    def _run_calls(self) -> None:
        self._wake_read.recv(4096)
        while not self._calls.empty():
            self._calls.get()()

    def _tick(self) -> None:
        self._probes.tick()
        self._tree.forget_dead()
        if self._detached:
            self._streams.type(END_OF_INPUT)  # nobody is left to answer an `input()`
        if self.stop_reason or self.exited:
            return
        if self._console.reader_gone and not self.hung_up:
            self.stop("its output was closed")
        elif not self._probes.ranks.abandoned():
            self._abandoned_at = None
        elif self._abandoned_at is None:
            self._abandoned_at = time.monotonic()
        elif time.monotonic() - self._abandoned_at > ABANDONED_S:
            self._ending.dead_rank = self._probes.ranks.first_failure()
            self.stop("another rank died")

    def _joined(self, pid: int) -> None:
        self._tree.adopt(pid)

    def _react(self, record: Record) -> None:
        if isinstance(record, Finding):
            fatal = record.severity in self.plan.stop_on and not record.withdrawn
            if fatal and not self._pauses.stopping:
                self.stop(f"--fail-fast, at {record.rule}")
        elif isinstance(record, Stopping):
            self._ending.probe_stop_reason = record.reason
            if self._probes.all_stopping(record.rank):
                self._shutdown.answered = True
        self._pauses.observe(record)

    def _run_started(self) -> RunStarted:
        plan = self.plan
        return RunStarted(
            ignores=[f"{ignore.rule}:{ignore.glob}" for ignore in plan.ignores],
            argv=plan.argv,
            cwd=os.getcwd(),
            started_at=self._started_at,
            seed=plan.seed,
            command=plan.command,
            device=plan.device,
            max_steps=plan.max_steps,
            nproc=plan.nproc or 1,
        )
