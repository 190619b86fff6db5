"""Made-up runs, as records and as recordings."""

import math
import random
from dataclasses import replace

from engine.history import History
from engine.recording.format import Origin
from engine.recording.writer import Writer
from engine.records.loop import Backward, GroupInfo, ParamInfo, Params, Step, Track
from engine.records.run import Finding, RunEnded, RunStarted

START = RunStarted(argv=["train.py"], cwd="/project", started_at=1_700_000_000.0, seed=7)
END = RunEnded(status="completed", exit_code=0, backward_calls=1, optimizer_steps=1)


def definitions(params=3, rank=0, track="optimizer", **info):
    common = {"model": "net", "shape": [2], "dtype": "float32", "device": "cpu", **info}
    infos = [ParamInfo(id=i, name=f"layer{i}.weight", **common) for i in range(params)]
    groups = [GroupInfo(name="0", params=list(range(params)))]
    return [
        Params(rank=rank, params=infos),
        Track(rank=rank, track=0, name=track, optimizer="SGD", groups=groups),
    ]


def step_records(step, params=3, rank=0, noise=None, **changes):
    """Without `noise`, the loss is 1/(step+1), and parameter i's gradient norm is step+i."""
    draw = noise.random if noise else lambda: 1.0
    grads = [(step + i) * draw() for i in range(params)]
    common = {"rank": rank, "step": step, "loss": draw() / (step + 1), "time_s": step / 10}
    common |= {"grad_norm": math.hypot(*grads), "params": list(range(params)), "grad_norms": grads}
    update = Step(
        **common,
        track=0,
        track_step=step,
        delta_norm=0.5 * draw(),
        weight_norm=4 * draw(),
        lrs=[0.1],
        step_s=0.1 * draw(),
        delta_norms=[0.25 * draw() for _ in grads],
        weight_norms=[2 * draw() for _ in grads],
    )
    return [
        Backward(**common, microbatch=0, saved_bytes=64, tracks=[0]),
        replace(update, **changes),
    ]


def run(steps, params=3, rank=0, changes=(), extra=(), end=END, noisy=False):
    """`changes` holds fields of `Step`, and `extra` records to follow it, each by step."""
    noise = random.Random(0) if noisy else None
    changes, extra = dict(changes), dict(extra)
    yield START
    yield from definitions(params, rank)
    for step in range(steps):
        yield from step_records(step, params, rank, noise, **changes.get(step, {}))
        yield from extra.get(step, ())
    if end:
        yield replace(end, backward_calls=steps, optimizer_steps=steps)


def finding(**fields):
    return Finding(
        **{"rule": "non-finite", "severity": "error", "step": 0, "message": "NaN", **fields}
    )


def history_of(records):
    history = History()
    for record in records:
        history.feed(record)
    return history


def write(path, records, flush_every=50, **origin):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = Writer(file.write, Origin(**origin))
        for count, record in enumerate(records, 1):
            writer.add(record)
            if count % flush_every == 0:
                writer.flush()
        writer.flush()
    return path
