"""TensorBoard scalars: every series that the dashboard charts."""

import time
from collections import defaultdict
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from engine.history.points import samples
from engine.records.base import Key
from engine.records.names import Names
from engine.records.run import RunStarted

from ...text import clean
from . import Run

MAX_STEP = 2**63 - 1


def export(run: Run, file: BinaryIO) -> None:
    writer = RecordWriter(file)
    names: defaultdict[int, Names] = defaultdict(Names)
    first, time_s = next(iter(run.records()), None), 0.0
    started_at = first.started_at if isinstance(first, RunStarted) else time.time()
    writer.write(Event(wall_time=started_at, file_version="brain.Event:2").SerializeToString())
    for record in run.records():
        names[record.rank].observe(record)
        time_s = getattr(record, "time_s", time_s)
        event = None
        for key, step, value in samples(record):
            if value is not None:
                event = event or Event(wall_time=started_at + time_s, step=min(step, MAX_STEP))
                event.summary.value.add(tag=_tag(key, names[record.rank]), simple_value=value)
        if event:
            writer.write(event.SerializeToString())


def _tag(key: Key, names: Names) -> str:
    """Such as "loss/optimizer", "lr/optimizer/0", "log/accuracy" or "loss/optimizer/rank1"."""
    metric, rank, track, name = key
    parts = [
        metric,
        "" if track is None else names.track(track),
        name,
        f"rank{rank}" if rank else "",
    ]
    return clean("/".join(filter(None, parts)))
