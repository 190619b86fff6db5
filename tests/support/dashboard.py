"""A made-up run to put in front of the dashboard, and a user to press its keys."""

import asyncio
import itertools
import math
from contextlib import asynccontextmanager, contextmanager

from engine.conditions import parse_condition
from engine.history import History
from engine.recording.comparison import Comparison
from engine.records.base import Place
from engine.records.loop import Backward, GroupInfo, ParamInfo, Params, Step, Track
from engine.records.run import Finding, Output, Paused, RunEnded, RunStarted, Source
from tui.dashboard.app import Dashboard
from tui.dashboard.session import Session
from tui.dashboard.view import View

FILE = "/project/train.py"
NAMES = ["body.0.weight", "body.0.bias", "body.1.weight", "head.weight"]
PATIENCE_S = 120


def chart(user, title):
    return next(p for p in user.panes.charts.panels if p.subject and p.subject.title == title)


class FakeRun:
    """Feeds a History, and notes what it is asked to do as `Controls`."""

    def __init__(self, steps=0, names=NAMES, tracks=("adam",), ranks=1, loss=None, **started):
        self.history = History()
        self.calls, self.records = [], []
        self.step = -1
        self.loss = loss or (lambda step: 1 / (step + 1))
        self._ranks = range(ranks)
        self._requests = itertools.count(1)
        self._ids = [list(range(len(names)))[t :: len(tracks)] for t in range(len(tracks))]
        self.feed(RunStarted(argv=["train.py"], cwd="/project", started_at=0, seed=1, **started))
        self.feed(Source(file=FILE, text="".join(f"line_{n} = {n}\n" for n in range(1, 100))))
        infos = [
            ParamInfo(id=i, name=name, model="net", shape=[8, 4], dtype="float32", device="cpu")
            for i, name in enumerate(names)
        ]
        for rank in self._ranks:
            self.feed(Params(rank=rank, params=infos))
            for track, name in enumerate(tracks):
                groups = [GroupInfo(name="decayed", params=self._ids[track])]
                self.feed(Track(rank=rank, track=track, name=name, optimizer="Adam", groups=groups))
        self.train(steps)
        if steps:
            self.halt()

    def feed(self, *records):
        self.records += records
        for record in records:
            self.history.feed(record)

    def train(self, steps, columns=True, **fields):
        """Parameter `i` has the gradient norm `100 * (i + 1) + step`."""
        for _ in range(steps):
            self.step += 1
            for rank, (track, ids) in itertools.product(self._ranks, enumerate(self._ids)):
                self._update(rank, track, ids if columns else [], fields)
            self.feed(Output(text=f"printed in step {self.step}\n", step=self.step))

    def _update(self, rank, track, ids, fields):
        step = self.step
        shared = {
            "rank": rank,
            "step": step,
            "loss": self.loss(step) * (1 + track + rank),
            "grad_norm": 2 + math.sin(step),
            "time_s": step / 10,
        }
        self.feed(Backward(microbatch=0, saved_bytes=4096, tracks=[track], **shared))
        columns = {
            "params": ids,
            "grad_norms": [100.0 * (i + 1) + step + 1000 * rank for i in ids],
            "delta_norms": [0.5 / (i + 1) for i in ids],
            "weight_norms": [2.0] * len(ids),
        }
        settings = {"delta_norm": 0.25, "lrs": [0.003], "weight_decays": [0.07]}
        self.feed(Step(track=track, track_step=step, **shared | settings | columns | fields))

    def halt(self, point="step", microbatch=1, line=20):
        place = Place(file=FILE, line=line)
        where = {"step": self.step, "microbatch": microbatch, "point": point, "place": place}
        self.feed(*(Paused(rank=r, backward_calls=self.step + 1, **where) for r in self._ranks))

    def find(self, step, **fields):
        usual = {"rule": "non-finite", "severity": "error", "message": "A NaN appeared."}
        self.feed(Finding(step=step, **usual | {"file": FILE, "line": 60} | fields))

    def end(self, status="completed", exit_code=0, **fields):
        self.feed(RunEnded(status=status, exit_code=exit_code, **fields))

    def run_until(self, condition):
        parse_condition(condition)
        self.calls.append(("run_until", condition))

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append((name, *arguments))
            return next(self._requests) if name in ("evaluate", "inspect", "show_batch") else None

        return call


class FakeRestarter:
    """Starts a `FakeRun` whose losses are `loss`. The script is taken to have written `files`."""

    def __init__(self, files=(), loss=None):
        self.files, self.runs, self._loss = list(files), [], loss

    def files_at_risk(self):
        return list(self.files)

    def restart(self, step):
        run = FakeRun((step or 0) + 1, loss=self._loss)
        self.runs.append(run)
        found = Comparison(FakeRun(100).records, run.records, losses_only=True).read()
        return run.history, run, found


class User:
    def __init__(self, app, pilot):
        self.app, self.pilot, self.panes = app, pilot, app.panes

    def text(self, panel=None):
        """What is painted on the screen, or on one panel's part of it."""
        strips = self.app.screen._compositor.render_strips()
        if panel is not None:
            area = panel.region
            strips = [strip.crop(area.x, area.right) for strip in strips[area.y : area.bottom]]
        return "\n".join(strip.text for strip in strips)

    def line(self, containing, panel=None):
        return next(line for line in self.text(panel).split("\n") if containing in line)

    async def until(self, condition):
        deadline = asyncio.get_running_loop().time() + PATIENCE_S
        while not condition():
            assert self.app.failure is None
            assert asyncio.get_running_loop().time() < deadline, self.text()
            await asyncio.sleep(0.01)

    async def sees(self, *texts, panel=None):
        await self.until(lambda: all(text in self.text(panel) for text in texts))

    async def stops_seeing(self, text, panel=None):
        await self.until(lambda: text not in self.text(panel))

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def answer(self, key, text):
        await self.press(*([key] if key else []), *text, "enter")

    async def click_on(self, text, times=1):
        await self.sees(text)
        line = self.line(text)
        y = self.text().split("\n").index(line)
        await self.pilot.click(offset=(line.index(text), y), times=times)


@contextmanager
def really_running(*argv, **planned):
    """A real script, which pauses after its first step. It is not recorded."""
    from engine.records.commands import Go
    from engine.runner.console import Console
    from engine.runner.live import LiveRun
    from engine.runner.plan import RunPlan
    from engine.runner.streams import Streams

    plan = RunPlan(argv=list(argv), seed=0, first_go=Go(step=0, script_pauses=True), **planned)
    run = LiveRun(plan, Streams.own_terminal(), Console(), print, print)
    run.history = History()
    run.start([], run.history.feed)
    try:
        yield run
    finally:
        run.stop()
        run.wait(PATIENCE_S)


@asynccontextmanager
async def watching(run, size=(120, 36), live=True, restarter=None, closing=None, **viewed):
    view = View(run.history, **viewed)
    controls = vars(run).get("controls", run) if live else None
    app = Dashboard(Session(view, controls, restarter), closing)
    async with app.run_test(size=size) as pilot:
        user = User(app, pilot)
        await user.sees("quit", "step")
        yield user
