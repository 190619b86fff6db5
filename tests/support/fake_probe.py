"""Speaks the probe's protocol without torch, so that tests of the runner start in a moment."""

import json
import os
import select
import socket
import sys
import time

from engine.records import base, commands, loop, run, updates
from engine.records.wire import FrameReader, build_command, frame


class FakeProbe:
    def __init__(self, rank=None, world_size=1):
        settings = os.environ[commands.SETTINGS_VARIABLE]
        self.settings = commands.Settings(**json.loads(settings))
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(self.settings.socket)
        self.reader, self.inbox = FrameReader(build_command), []
        self.on, self.held, self.step, self.backwards = True, False, 0, 0
        self.rank, distributed = rank or 0, rank is not None
        place = {"distributed": distributed, "world_size": world_size}
        self.send(run.Hello, pid=os.getpid(), argv=sys.argv, python=sys.executable, **place)
        welcome = self.receive(block=True)
        self.rank, self.go = welcome.rank, welcome.go

    def send(self, kind, **fields):
        try:
            self.socket.sendall(frame(kind(rank=self.rank, **fields)))
        except OSError:
            self.on = False

    def receive(self, block):
        while self.on and not self.inbox:
            if not select.select([self.socket], [], [], None if block else 0)[0]:
                break
            try:
                chunk = self.socket.recv(65536)
            except OSError:
                chunk = b""
            self.on = bool(chunk)
            self.inbox += self.reader.feed(chunk)
        return self.inbox.pop(0) if self.inbox else None

    def obey(self, command):
        if isinstance(command, commands.Go):
            self.go, self.held = command, False
        elif isinstance(command, commands.Hold):
            self.held = True
        elif isinstance(command, commands.Stop):
            self.stop(command.reason)

    def stop(self, reason):
        self.send(run.Stopping, reason=reason)
        raise SystemExit(0)

    def point(self, point, microbatch):
        while command := self.receive(block=False):
            self.obey(command)
        go, ended = self.go, point == "step"
        at_step = go.step is not None and self.step + ended > go.step
        at_backward = go.backward_calls is not None and self.backwards >= go.backward_calls
        if self.on and (self.held or at_step or at_backward or (ended and go.track == 0)):
            counts = {"microbatch": microbatch, "backward_calls": self.backwards}
            self.send(run.Paused, step=self.step, point=point, **counts)
            while not isinstance(command, commands.Go):
                command = self.receive(block=True) or commands.Stop(reason="the runner has gone")
                self.obey(command)
            self.send(run.Resumed)

    def train(self, steps, microbatches=1):
        for _ in range(steps):
            common = {"step": self.step, "loss": 1 / (self.step + 1), "grad_norm": 2.0}
            for index in range(microbatches):
                self.backwards += 1
                self.send(loop.Backward, microbatch=index, saved_bytes=64, tracks=[0], **common)
                self.point("backward", index + 1)
            self.send(loop.Step, track=0, track_step=self.step, delta_norm=0.1, **common)
            self.point("step", microbatches)
            self.step += 1
            if self.step == self.settings.max_steps:
                self.stop("--max-steps")

    def train_until(self, path):
        """Until a test makes this file."""
        while not os.path.exists(path):
            self.train(1)
            time.sleep(0.01)

    def fail_comparison(self, name="twins", line=None):
        """Gives a twin-mismatch, which is an error, on that line of the script."""
        worst = [updates.TensorDistance(name="w", max_abs_diff=1.0, max_rel_diff=1.0, within=False)]
        fields = {"name": name, "max_abs_diff": 1.0, "within": False, "worst": worst}
        place = line and base.Place(file=os.path.abspath(sys.argv[0]), line=line)
        self.send(updates.Twin, step=self.step, place=place, **fields)
        if self.settings.await_verdicts:
            self.send(run.AwaitingVerdict)
            while not isinstance(command := self.receive(block=True), commands.Verdict):
                self.obey(command)
            if command.action == "stop":
                self.stop("--fail-fast")
            self.held = command.action == "pause"
            self.point("before-update", 0)
