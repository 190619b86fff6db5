import math

import pytest

from engine.history import SeriesKey
from engine.recording import Recorder, Recording, thinning
from engine.recording.file import RecordingFile
from engine.recording.format import MAX_RECORD_BYTES
from engine.records.loop import Params, Step
from engine.records.run import Output, Source, Unchecked
from tests.support.processes import wait_until
from tests.support.runs import (
    END,
    START,
    definitions,
    finding,
    history_of,
    run,
    step_records,
    write,
)

LOSS = SeriesKey("loss", 0, 0)


def test_records_come_back_as_they_were(tmp_path, miniature):
    records = list(run(500, changes={3: {"loss": math.inf}}, extra={9: [Output(text="é\x00")]}))
    recording = Recording(write(tmp_path / "a.tui", records))
    assert list(recording.records()) == records
    assert recording.notices() == []


@pytest.mark.parametrize("steps", [3, 250, 2_046, 2_047, 2_048, 3_333])
def test_a_run_opened_from_summaries_shows_what_the_live_run_did(tmp_path, miniature, steps):
    notes = [
        finding(step=1, params=[1]),
        Source(file="/t.py", text="x"),
        Unchecked(key="k", text="t"),
        Output(text="early\n", step=1),
    ]
    changes = {1: {"loss": math.nan}, steps // 3 + 1: {"loss": 99.0}}
    records = list(run(steps, changes=changes, extra={1: notes, 2: [finding(step=1, count=2)]}))
    live, opened = history_of(records), Recording(write(tmp_path / "a.tui", records)).load()
    for question in ("findings", "unchecked", "tracks", "parameters", "series", "steps", "notices"):
        assert getattr(opened, question)() == getattr(live, question)(), question
    assert opened.output() == live.output()
    assert opened.source("/t.py") == "x"
    state = opened.state()
    assert (state.state, state.first_step, state.step, state.run) == (
        "finished",
        0,
        steps - 1,
        START,
    )
    buckets = opened.buckets(LOSS, 30)
    (spike,) = (bucket for bucket in buckets if bucket.high == 99)
    assert spike.first <= steps // 3 + 1 <= spike.last
    assert [bucket.non_finite.step for bucket in buckets if bucket.non_finite] == [1]


def test_opening_reads_little_and_past_steps_are_fetched_exactly(tmp_path, miniature, monkeypatch):
    path = write(tmp_path / "a.tui", run(8_000, extra={1_234: [Output(text="hi\n", step=1_234)]}))
    decoded = []
    decode = RecordingFile.decode
    monkeypatch.setattr(RecordingFile, "decode", lambda *a: decoded.append(1) or decode(*a))
    history = Recording(path).load()
    assert len(decoded) < 800
    assert history.value(LOSS, 1_234) == (1_234, 1 / 1_235)
    assert [row.grad_norm for row in history.parameters(1_234)] == [1_234, 1_235, 1_236]
    assert history.steps(1_234)[0].step == 1_234
    assert [line.text for line in history.output(1_234)] == ["hi"]
    zoomed = history.buckets(LOSS, 200, 1_200, 1_299)
    assert [(b.first, b.low) for b in zoomed] == [(s, 1 / (s + 1)) for s in range(1_200, 1_300)]
    assert history.parameter_history(0)[0].step < 2_500


def test_a_live_history_reads_its_own_recording(miniature):
    recorder, records = Recorder(None, False, pytest.fail), list(run(2_000, end=None))
    for record in records:
        recorder.feed(record)
    history = history_of(records)
    assert history.parameters(701)[0].step < 701
    history.archive = recorder.archive
    assert history.parameters(701)[0].step == history.value(LOSS, 701).step == 701
    recorder.close()


def test_thinning_keeps_all_totals_and_the_detail_around_findings(tmp_path, thinned):
    late_report = {620: [finding(step=600)]}
    path = write(tmp_path / "a.tui", run(1_000, params=100, extra=late_report))
    steps = [record for record in Recording(path).records() if isinstance(record, Step)]
    assert [step.loss for step in steps] == [1 / (n + 1) for n in range(1_000)]
    detailed = {step.step for step in steps if step.params}
    special = {0, 1, *range(596, 605), *range(616, 625), *range(995, 1_000)}
    assert special <= detailed
    bytes_a_step = len(detailed - special) * 6 * 100 * thinning.VALUE_BYTES / 1_000
    assert thinning.BYTES_A_STEP / 4 < bytes_a_step <= thinning.BYTES_A_STEP
    assert all(step.grad_norms[1] == step.step + 1 for step in steps if step.params)
    history = Recording(path).load()
    assert [history.parameters(step)[0].grad_norm for step in (599, 999)] == [599, 999]


def test_oversized_records_are_split_or_left_out_with_a_note(tmp_path):
    text = "x" * (MAX_RECORD_BYTES + 1)
    params = definitions(60_000)[0]
    path = write(
        tmp_path / "a.tui", [START, params, Output(text=text), Source(file="f", text=text)]
    )
    _, *records, note = Recording(path).records()
    assert [info for r in records if isinstance(r, Params) for info in r.params] == params.params
    assert "".join(r.text for r in records if isinstance(r, Output)) == text
    assert "source record over 4 MiB was left out" in note.text


@pytest.mark.parametrize(("end", "state"), [(END, "finished"), (None, "stopped")])
def test_following_ends_with_the_run_or_with_its_writer(end, state):
    recorder = Recorder(None, False, pytest.fail)
    recorder.feed(START)
    history = Recording().load(follow=True)
    for step in range(3):
        for record in step_records(step):
            recorder.feed(record)
        wait_until(lambda step=step: history.value(LOSS) == (step, 1 / (step + 1)))
        assert history.state().state == "running"
    assert "still being written" in Recording().load().notices()[0]
    if end:
        recorder.feed(end)
    recorder.close()
    wait_until(lambda: history.state().state == state)
    assert ["cut short" in notice for notice in history.notices()] == [True] * (end is None)
