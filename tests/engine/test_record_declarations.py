"""A new series is one record type: views, recordings and exports read what it declares."""

import json
import shutil

from tests.support.processes import ROOT

NEW_TYPE = """

class Buffers(Columnar, tag="buffers"):
    PUBLIC = True
    METRICS = (Metric("buffer_bytes", "size of buffers", "bytes"),)
    COLUMNS = ("params", "sizes")

    step: int
    buffer_bytes: int
    params: list[int] = []
    sizes: list[int] = []
"""
USE = """
    import json
    from pathlib import Path
    from types import SimpleNamespace

    from engine.recording.file import RecordingFile
    from engine.recording.index import Index
    from engine.recording.reader import Recording
    from engine.records.loop import Buffers
    from tests.support import runs
    from tui.dashboard import metrics

    path, params = Path("run.tui"), list(range(100))
    columns = {"params": params, "sizes": params}
    records = (Buffers(step=step, buffer_bytes=1024 * step, **columns) for step in range(20_000))
    runs.write(path, [runs.START, *runs.definitions(), *records, runs.END])

    index = Index(RecordingFile(path))
    summary = index.checked_summary(index.without_tail(1)[0][0])
    history = Recording(path).load()
    view = SimpleNamespace(history=history, overlay=None, track=None, rank=None)
    subject = metrics.subjects(view)[-1]
    (series,), _ = metrics.series_of(view, subject)
    points = series.trace(80, None, None).points
    kept = [record for record in Recording(path).records() if isinstance(record, Buffers)]
    print(json.dumps({
        "title": subject.title,
        "range": [subject.text(value, 3) for value in (points[0].low, points[-1].high)],
        "summarised": [[series.metric for series in summary.series], summary.span.first_step],
        "lengths of the column": sorted({len(record.sizes) for record in kept}),
    }))
"""


def test_a_new_record_type_alone_is_charted_summarised_thinned_and_exported(work):
    for package in ("engine", "tui"):
        shutil.copytree(ROOT / package, work.folder / package)
    with open(work.folder / "engine/records/loop.py", "a") as file:
        file.write(NEW_TYPE)
    work.env["PYTHONPATH"] = str(ROOT)  # for tests.support; the copies come before it
    done = work.python(work.write(USE))
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout) == {
        "title": "size of buffers",
        "range": ["0 B", "19.5 MiB"],
        "summarised": [["buffer_bytes"], 0],
        "lengths of the column": [0, 100],
    }
    done = work.python("-m", "tui", "export", "run.tui", "--to", "jsonl")
    lines = [
        line for line in map(json.loads, done.stdout.splitlines()) if line["type"] == "buffers"
    ]
    assert [line["buffer_bytes"] for line in lines] == [1024 * step for step in range(20_000)]
    assert lines[0]["params"][:2] == ["layer0.weight", "layer1.weight"]
