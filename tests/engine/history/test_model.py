import threading
from dataclasses import replace

import pytest

from engine.history import History, notes, output
from engine.records.autograd import SavedTensors
from engine.records.inspection import Evaluation
from engine.records.loop import Backward
from engine.records.run import Output, Paused, Resumed, Source, Unchecked
from engine.records.updates import GroupCheck, Twin, UpdateChecked
from tests.support.runs import END, START, definitions, finding, history_of, run, step_records


def test_the_state_follows_the_run():
    history = history_of([replace(START, max_steps=100)])
    assert (history.state().state, history.state().step) == ("starting", None)
    for step in range(25):
        for record in step_records(step):
            history.feed(record)
    state = history.state()
    assert (state.state, state.step, state.progress) == ("running", 24, 0.25)
    assert (state.steps_per_s, state.time_left_s) == pytest.approx((10, 7.5))

    pause = Paused(rank=1, step=25, microbatch=2, backward_calls=27, point="backward")
    version = history.version
    history.feed(pause)
    assert history.version > version
    assert (history.state().pause, history.state().microbatch) == (pause, 2)
    assert [history.state(rank).state for rank in history.ranks()] == ["running", "paused"]
    history.feed(Resumed(rank=1))
    assert history.state().state == "running"


@pytest.mark.parametrize(
    ("status", "state"), [("completed", "finished"), ("failed", "failed"), ("stopped", "stopped")]
)
def test_endings(status, state):
    assert history_of(run(1, end=replace(END, status=status))).state().state == state


def test_the_table_at_a_past_step_and_in_the_middle_of_one():
    history = history_of(run(10, changes={4: {"estimated": [1]}}, end=None))
    history.feed(finding(step=6, params=[2]))
    rows = history.parameters(4)
    assert [(row.name, row.step, row.grad_norm, row.estimated) for row in rows] == [
        ("layer0.weight", 4, 4, False),
        ("layer1.weight", 4, 5, True),
        ("layer2.weight", 4, 6, False),
    ]
    assert (rows[2].track, rows[2].relative_delta, rows[2].findings) == (0, 0.125, ())
    assert [len(row.findings) for row in history.parameters(6)] == [0, 0, 1]

    totals = {"loss": 1.0, "grad_norm": 1.0, "saved_bytes": 1, "tracks": [0]}
    history.feed(Backward(step=10, microbatch=0, params=[0, 1], grad_norms=[0.0, None], **totals))
    assert [row.grad_norm for row in history.parameters()] == [0, None, 11]
    assert [backward.step for backward in history.microbatches()] == [10]
    assert history.parameter_history(1, step=9, limit=2) == [(8, 9, 0.25, 2), (9, 10, 0.25, 2)]


def test_thinning_keeps_the_recent_steps_a_spread_of_old_ones_and_those_near_findings():
    history = history_of(run(3_000, params=2_000, extra={777: [finding(step=777)]}))
    kept = [point.step for point in history.parameter_history(0)]
    assert len(kept) < 2_000
    assert {0, 776, 777, 778, *range(2_990, 3_000)} <= set(kept)
    assert max(b - a for a, b in zip(kept, kept[1:], strict=False)) < 400
    row = history.parameters(1_500)[0]
    assert row.grad_norm == row.step <= 1_500


def test_records_are_looked_up_by_step():
    def of(step):
        return [
            UpdateChecked(step=step, track=0, groups=[GroupCheck(group=0, state="checked")]),
            Twin(name="t", step=step, max_abs_diff=0.0),
            SavedTensors(step=step, tracks=[0], tensors=[], saved_bytes=step),
        ]

    history = history_of(run(9, extra={2: of(2), 6: of(6)}))
    for asked, known in [(1, []), (5, of(2)), (None, of(6))]:
        lookups = history.update_checks, history.twins, history.saved_tensors
        assert [record for lookup in lookups for record in lookup(asked)] == known
    assert [(step.step, step.lrs) for step in history.steps(3)] == [(3, [0.1])]


def test_later_notes_replace_earlier_ones():
    answer = Evaluation(request=3, text="4")
    history = history_of(
        [
            *(finding(id=0), finding(id=1), finding(id=0, count=2), finding(id=1, withdrawn=True)),
            *(Unchecked(key="k", text="old"), Unchecked(key="k", text="new")),
            *(Source(file="/a.py", text="pass"), answer),
        ]
    )
    assert (history.findings(), history.unchecked()) == ([finding(id=0, count=2)], ["new"])
    assert (history.source("/a.py"), history.answer(3), history.answer(4)) == ("pass", answer, None)


def test_a_flood_of_findings_is_bounded():
    history = history_of(finding(id=i, step=i) for i in range(100_000))
    assert len(history.findings()) == notes.MAX_FINDINGS
    assert "findings" in history.notices()[0]


@pytest.mark.parametrize("size", [1, 2, 5, 1_000])
@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("a\r\n\r\nb\nc", ["a", "", "b", "c"]),
        ("go\n\r 1%\r 50%\r100%\r\ndone\n", ["go", "100%", "done"]),
        ("1%\r2%\r", ["2%"]),
    ],
)
def test_output_lines_however_they_arrive(text, lines, size):
    history = history_of(Output(text=text[i : i + size]) for i in range(0, len(text), size))
    assert [line.text for line in history.output()] == lines


def test_nested_progress_bars_stay_two_lines():
    redraws = [text for n in range(5) for text in (f"\repoch {n}", f"\n\rbatch {n}", "\x1b[A")]
    history = history_of(Output(text=text) for text in redraws)
    assert [line.text for line in history.output()] == ["epoch 4", "batch 4"]


def test_output_follows_the_step_and_is_bounded():
    history = history_of(Output(text=f"{step}\n", step=step) for step in range(5))
    assert [line.text for line in history.output(2)] == ["0", "1", "2"]
    for text in ["y" * 2**16] * 800 + [("x" * 511 + "\n") * 128] * 800 + ["last"]:
        history.feed(Output(text=text, step=5))
    lines = history.output()
    assert lines[-1].text == "last" and len(lines) < 2 * output.MAX_LINES
    assert "output lines are not shown" in history.notices()[0]


def test_reading_while_another_thread_feeds():
    history = History()
    feeder = threading.Thread(target=lambda: [history.feed(record) for record in run(10_000)])
    feeder.start()
    while feeder.is_alive():
        for key in history.series("loss"):
            assert all(b.high == 1 / (b.first + 1) for b in history.buckets(key, 50))
        assert all(
            row.step is None or row.grad_norm == row.step + row.id for row in history.parameters()
        )
    assert history.state().step == 9_999


def test_a_group_left_out_of_a_check_keeps_its_verdict():
    groups = [GroupCheck(group=1, state="mismatch"), GroupCheck(group=0, state="checked")]
    history = history_of(UpdateChecked(step=n, track=0, groups=[groups[n]]) for n in (0, 1))
    assert history.update_checks()[0].groups == groups[::-1]
    assert history.update_checks(0)[0].groups == groups[:1]


@pytest.mark.parametrize(("defined", "listed"), [(5_003, 5_003), (20_000, 4)])
def test_thousands_of_parameters_without_values_are_left_out_of_the_table(defined, listed):
    history = history_of([*definitions(defined), *step_records(0, params=3), finding(params=[9])])
    rows = history.parameters()
    assert len(rows) == listed
    assert {0, 1, 2, 9} <= {row.id for row in rows}
