"""`tui open`, `diff` and `export` on made-up recordings."""

import csv
import io
import json
import math
import os
import random
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from engine.recording import Recording, thinning
from engine.records.loop import Backward, Logged, ManualUpdate, Params, SkippedStep
from engine.records.run import Output, Unchecked
from tests.support.fuzzing import with_odd_values
from tests.support.processes import Terminal, Workspace, finish
from tests.support.runs import END, START, definitions, finding, run, step_records, write
from tui.cli import cli
from tui.reports import exports

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format1.tui"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(os, "isatty", lambda fd: False)
    return Workspace(tmp_path)


def tui(*args):
    return CliRunner().invoke(cli, list(map(str, args)), catch_exceptions=False)


def diff(a, b, *options):
    result = tui("diff", write(Path("a.tui"), a), write(Path("b.tui"), b), *options)
    return result.exit_code, "\n".join(result.stdout.splitlines()[2:])


def test_open_prints_the_log_again_with_the_runs_status():
    output = [
        Output(text="\x1b]0;title\x07 1%\r100%\nhalf"),
        Output(text="oops\n", stream="stderr"),
    ]
    result = tui("open", write(Path("a.tui"), run(3, extra={1: [*output, finding(step=1)]})))
    assert (result.exit_code, result.stdout) == (1, "100%\nhalf\n")
    assert "oops\ntui: error non-finite at step 1" in result.stderr
    assert "3 optimizer steps" in result.stderr


def test_open_says_that_a_recording_was_cut():
    path = write(Path("a.tui"), run(100, noisy=True))
    os.truncate(path, path.stat().st_size // 2)
    result = tui("open", path)
    assert result.exit_code == 3 and "a.tui is cut short" in result.stderr
    assert tui("diff", path, path).exit_code == 3


@pytest.mark.parametrize(("ends", "code"), [([END, END], 0), ([END], 3), ([END, None], 3)])
def test_a_job_passes_only_with_the_end_of_every_rank(ends, code):
    for rank, end in enumerate(ends):
        write(Path(f"job/{rank}.tui"), run(3, rank=rank, end=end), job="j", rank=rank, world_size=2)
    assert tui("open", "job", "--headless").exit_code == code


def test_a_recording_of_a_run_that_was_not_watched_to_its_end_is_no_pass():
    extra = {1: [Unchecked(key="unwatched", text="the probe failed")]}
    result = tui("open", write(Path("a.tui"), run(2, extra=extra)))
    assert result.exit_code == 3 and "2 backwards, not watched in full" in result.stderr


def test_a_run_with_no_training_is_not_said_to_have_no_findings():
    result = tui("open", write(Path("a.tui"), run(0)))
    assert result.exit_code == 0 and result.stderr.endswith(": no training seen\n")


@pytest.mark.parametrize(
    "args", [["open", "x"], ["diff", "x", "x"], ["export", "x", "--to", "csv", "-o", "out"]]
)
def test_a_damaged_file_gets_one_line_and_nothing_else(args):
    data = write(Path("x"), run(100)).read_bytes()
    Path("x").write_bytes(data[:-9] + b"corrupted")
    result = tui(*args)
    assert (result.exit_code, result.stdout, Path("out").exists()) == (2, "", False)
    assert result.stderr.startswith("tui: x is damaged") and result.stderr.count("\n") == 1


def test_open_with_nothing_recorded():
    result = tui("open")
    assert result.exit_code == 2 and "there is no recording" in result.stderr


def test_the_dashboard_opens_without_torch(here):
    here.write("raise SystemExit('torch was imported')", "poisoned/torch.py")
    here.env["PYTHONPATH"] = "poisoned"
    terminal = Terminal(here, "open", FIXTURE)
    terminal.expect("finished")
    terminal.type("q")
    assert terminal.wait() == 0
    assert here.tui("export", FIXTURE, "--to", "tensorboard", "-o", "board").returncode == 0


def test_diff_of_equal_runs_and_the_tolerance():
    changes = {2: {"loss": math.nan}, 4: {"step_s": 9.0}}
    assert diff(run(9, changes=changes), run(9, changes={2: changes[2]})) == (
        0,
        "The runs are the same through step 8 (rtol 1e-05, atol 1e-08).",
    )
    nudged = {3: {"loss": 0.2501}}
    assert diff(run(9), run(9, changes=nudged))[0] == 1
    assert diff(run(9), run(9, changes=nudged), "--rtol", "1e-3")[0] == 0
    assert diff(run(1), run(1), "--rtol", "nan")[0] == 2
    assert diff([START, END], [START, END])[0] == 2


def test_diff_names_the_first_step_and_the_parameter():
    changes = {5: {"delta_norms": [0.25, 0.2501, 0.5], "delta_norm": 0.6}, 6: {"loss": 7.0}}
    assert diff(run(9), run(9, changes=changes)) == (
        1,
        "The updates differ at step 5, although the gradients do not, most in `layer2.weight`.\n"
        "The runs part at step 5, in layer2.weight (rtol 1e-05, atol 1e-08).\n"
        "  delta_norm of optimizer: 0.5 in A, 0.6 in B\n"
        "  delta_norm of layer2.weight: 0.25 in A, 0.5 in B (the furthest apart of 2 parameters)",
    )


def test_diff_writes_a_report_but_never_over_a_recording():
    changes = {step: {"lrs": [0.2]} for step in range(5, 9)} | {2: {"loss": math.nan}}
    ours = run(9, changes={2: changes[2]})
    assert diff(ours, run(9, changes=changes), "--report", "r.json")[0] == 1
    report = json.loads(Path("r.json").read_text())
    assert [report[name] for name in ("step", "cause", "subject")] == [5, "optimizer", "lr"]
    assert diff(run(2), run(2), "--report", "r.json")[0] == 0
    report = json.loads(Path("r.json").read_text())
    assert [report[name] for name in ("same", "step", "cause")] == [True, None, None]
    for path, status in (("b.tui", 2), ("missing/r.json", 2), ("/dev/full", 3)):
        assert tui("diff", "a.tui", "b.tui", "--report", path).exit_code == status


def test_diff_shows_the_arguments_that_differ():
    def started(*argv):
        return [replace(START, argv=["train.py", *argv]), *list(run(2))[1:]]

    status, text = diff(started("--lr", "1", "--x", "2"), started("--lr", "3", "--x", "2", "-v"))
    assert status == 0 and text.endswith("arguments: --lr 1 in A, --lr 3 -v in B")


def test_diff_where_columns_were_thinned(monkeypatch):
    monkeypatch.setattr(thinning, "ALLOWANCE_BYTES", 0)
    changes = {step: {"delta_norm": 1.0, "delta_norms": [1.0] * 100} for step in range(70, 200)}
    status, text = diff(run(200, params=100), run(200, params=100, changes=changes))
    assert status == 1 and "part at step 70, in delta_norm" in text
    assert "until step 96\n  delta_norm of layer0.weight" in text


def test_diff_of_runs_of_another_length_or_shape():
    assert "until B ends, after step 3, and A goes on" in diff(run(9), run(4))[1]
    assert "until A ends, after step 3, and B goes on" in diff(run(4), run(9))[1]
    skipped = {2: [SkippedStep(step=3, track=0, loss_scale=2.0)]}
    assert "step 3: only B has a skipped step" in diff(run(9), run(9, extra=skipped))[1]


def test_diff_sees_through_microbatches_and_names():
    def varied(record):
        if isinstance(record, Backward):
            return [replace(record, microbatch=n, loss=record.loss / 2) for n in (0, 1)]
        if isinstance(record, Params):
            return [Params(params=[replace(p, name=f"module.{p.name}") for p in record.params])]
        return [record]

    assert diff(run(5), [item for record in run(5) for item in varied(record)])[0] == 0


def test_diff_of_ranks_that_arrive_in_another_order():
    def ranks(order, changes=()):
        steps = {0: run(30, end=None), 1: run(30, rank=1, changes=changes, end=None)}
        return [*(record for rank in order for record in steps[rank]), END]

    assert diff(ranks([0, 1]), ranks([1, 0]))[0] == 0
    assert "step 4 on rank 1" in diff(ranks([0, 1]), ranks([1, 0], {4: {"loss": 1.0}}))[1]


def test_diff_overlays_the_runs_on_a_terminal(here):
    write(Path("a.tui"), run(9)), write(Path("b.tui"), run(9, changes={5: {"loss": 2.0}}))
    terminal = Terminal(here, "diff", "a.tui", "b.tui")
    terminal.expect("finished")
    terminal.type("q")
    assert terminal.wait() == 1
    assert terminal.seen.count(b"part at step 5") >= 2  # printed, and in the dashboard


def test_export_jsonl():
    path = write(Path("a.tui"), run(3, changes={1: {"loss": math.nan}}, extra={1: [finding()]}))
    lines = [json.loads(line) for line in tui("export", path, "--to", "jsonl").stdout.splitlines()]
    assert [line["loss"] for line in lines if line["type"] == "step"] == [1, "nan", 1 / 3]
    assert [line["rule"] for line in lines if line["type"] == "finding"] == ["non-finite"]


def test_export_csv():
    logged = Logged(step=0, values={"=1+1": 2.0, 'a,"b"\n': math.inf})
    manual = [replace(step_records(1)[0], tracks=[]), ManualUpdate(step=1, delta_norm=0.125)]
    records = [START, *definitions(track="=cmd()"), *step_records(0), logged, *manual, END]
    assert tui("export", write(Path("a.tui"), records), "--to", "csv", "-o", "a.csv").exit_code == 0
    first, second = csv.DictReader(io.StringIO(Path("a.csv").read_text()))
    assert [first[name] for name in ("track", "loss", "lr", "saved_bytes")] == [
        "'=cmd()",
        "1.0",
        "0.1",
        "64",
    ]
    assert (first["log:=1+1"], first['log:a,"b"\\n']) == ("2.0", "inf")
    assert [second[name] for name in ("step", "track", "loss", "delta_norm")] == [
        "1",
        "",
        "0.5",
        "0.125",
    ]


def test_export_tensorboard_reads_back():
    extra = {2: [Logged(step=2, values={"accuracy": 0.75}), *step_records(2, rank=1)]}
    path = write(Path("a.tui"), run(4, changes={1: {"loss": math.inf}}, extra=extra))
    for _ in range(2):
        assert tui("export", path, "--to", "tensorboard", "-o", "board/a").exit_code == 0
    events = EventAccumulator("board/a").Reload()
    assert events.FirstEventTimestamp() == START.started_at
    losses = events.Scalars("loss/optimizer")
    assert [(e.step, e.value) for e in losses] == [
        (0, 1),
        (1, math.inf),
        (2, pytest.approx(1 / 3)),
        (3, 0.25),
    ]
    assert losses[3].wall_time == pytest.approx(START.started_at + 0.3, abs=1e-3)
    assert [(e.step, e.value) for e in events.Scalars("log/accuracy")] == [(2, 0.75)]
    assert "loss/track 0/rank1" in events.Tags()["scalars"]


def test_export_refusals(monkeypatch):
    path = write(Path("a.tui"), run(2))
    assert "overwrite a recording" in tui("export", path, "--to", "csv", "-o", path).stderr
    assert list(Recording(path).records()) == list(run(2))
    assert "Is a directory" in tui("export", path, "--to", "csv", "-o", ".").stderr
    monkeypatch.delitem(sys.modules, "tui.reports.exports.tensorboard", raising=False)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    assert "pip install tensorboard" in tui("export", path, "--to", "tensorboard").stderr


def test_export_into_a_closed_pipe_ends_quietly(here):
    process = here.start("export", write(Path("a.tui"), run(3_000)), "--to", "jsonl")
    process.stdout.readline()
    process.stdout.close()
    assert finish(process).stderr == b""


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_CASES", "20"))))
def test_no_command_crashes_on_records_with_odd_values(seed):
    Path("a.tui").write_bytes(with_odd_values(FIXTURE, random.Random(seed)))
    assert tui("open", "a.tui").exit_code in (0, 1, 3)
    assert tui("diff", "a.tui", FIXTURE).exit_code in (0, 1, 3)
    for name in exports.FORMATS:
        assert tui("export", "a.tui", "--to", name).exit_code == 0
