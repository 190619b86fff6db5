import math
from dataclasses import replace

import pytest

from engine.history import SeriesKey
from engine.recording import Recorder, Recording, launchers
from engine.records.batches import LoaderInfo, RepeatedOrder
from engine.records.loop import Step
from engine.records.run import Output
from engine.records.shards import ShardCombiner
from engine.records.trends import Suspicion
from engine.rules.base import Rule
from tests.support.processes import wait_until
from tests.support.runs import END, START, definitions, finding, run, step_records, write


class DeltasDiffer(Rule):
    name, reads, across_ranks = "deltas-differ", (Step,), True
    compares = reads

    def __init__(self, context):
        super().__init__(context)
        self.last = None

    def observe(self, record):
        last, self.last = self.last, record
        if last and last.step == record.step and last.delta_norm != record.delta_norm:
            self.report("cause", record.step, "they differ")


def launcher(folder, rank, records, started=0.0):
    origin = {"job": "job", "rank": rank, "world_size": 2, "created_at": started + rank}
    return write(folder / f"{started}-{rank}.tui", records, **origin)


def test_a_jobs_files_become_one_run(tmp_path):
    own = [finding(id=0, rule="zero-lr"), finding(id=1, step=3), Output(text="from 1\n")]
    killed = replace(END, status="failed", exit_code=143, signal="SIGTERM")
    launcher(tmp_path, 0, run(5, extra={2: [finding(id=0, step=2)]}, end=killed))
    launcher(
        tmp_path, 1, run(4, rank=1, extra={3: own}, end=replace(END, status="failed", exit_code=3))
    )
    history = Recording(tmp_path).load()
    state = history.state()
    assert (history.ranks(), state.run.nproc, history.notices()) == ([0, 1], 2, [])
    assert (state.end.exit_code, state.end.message, state.end.optimizer_steps) == (3, "rank 1", 5)
    found = [(f.rule, f.step, f.ranks) for f in history.findings()]
    assert found == [("non-finite", 2, [0, 1]), ("zero-lr", 0, [1])]
    assert [(line.rank, line.text) for line in history.output()] == [(1, "from 1")]


def test_an_earlier_job_in_the_folder_never_fills_in_for_a_missing_rank(tmp_path):
    for rank in (0, 1):
        launcher(tmp_path, rank, run(9, rank=rank))
    latest = launcher(tmp_path, 0, run(2), started=10.0)
    recording = Recording(tmp_path)
    assert recording.paths == [latest]
    assert recording.load().notices() == ["Ranks with no recording here: 1 of 2."]


@pytest.mark.parametrize("steps", [20, 1_500])
def test_rules_that_compare_ranks_judge_the_merged_run(tmp_path, miniature, monkeypatch, steps):
    monkeypatch.setattr(launchers, "RULES", [DeltasDiffer])
    launcher(tmp_path, 0, run(steps))
    launcher(tmp_path, 1, run(steps, rank=1, changes={7: {"delta_norm": 9.0}}))
    history = Recording(tmp_path).load()
    assert [(f.rule, f.step) for f in wait_until(history.findings)] == [("deltas-differ", 7)]
    assert history.value(SeriesKey("delta_norm", 1, 0), 7) == (7, 9)

    launcher(tmp_path, 0, [replace(START, ignores=["deltas-differ:*"]), *list(run(20))[1:]])
    assert not any(hasattr(record, "rule") for record in Recording(tmp_path).records())


def test_shards_norms_are_combined_even_where_columns_were_thinned(tmp_path, miniature, thinned):
    for rank in (0, 1):
        records = [START, *definitions(50, rank, shard_ranks=[0, 1])]
        records += [record for step in range(400) for record in step_records(step, 50, rank)]
        combiner = ShardCombiner(elsewhere=True)
        launcher(
            tmp_path, rank, [out for record in [*records, END] for out in combiner.feed(record)]
        )
    assert "this rank's shards only" in Recording(tmp_path / "0.0-0.tui").load().unchecked()[0]
    history = Recording(tmp_path).load()
    assert (history.unchecked(), len(history.parameters())) == ([], 50)
    for step in (50, 398):
        point = history.value(SeriesKey("grad_norm", 1, 0), step)
        local = step_records(point.step, 50)[1].grad_norm
        assert point.value == pytest.approx(local * math.sqrt(2))


def test_following_picks_up_a_launcher_that_starts_late(tmp_path, monkeypatch):
    def start(rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        recorder = Recorder(f"{tmp_path}/job/", False, pytest.fail)
        for record in run(2, rank=rank, end=None):
            recorder.feed(record)
        return recorder

    first = start(1)
    history = Recording(tmp_path / "job").load(follow=True)
    second = start(0)
    wait_until(lambda: history.ranks() == [0, 1])
    for recorder in (first, second):
        recorder.feed(END)
        recorder.close()
    wait_until(lambda: history.state().state == "finished")
    assert history.notices() == []


def test_what_a_launcher_has_judged_is_not_judged_again(tmp_path):
    kinds = {"is_iterable": False, "is_distributed": True, "workers": 0}
    loader = LoaderInfo(place=None, dataset="Digits", sampler="DistributedSampler", **kinds)
    for rank in (0, 1):
        evidence = RepeatedOrder(rank=rank, step=2, passes=3, samples=32, loader=loader)
        trend = Suspicion(rank=rank, finding=finding(id=0, rule="not-learning", rank=rank))
        own = [evidence, finding(id=0, rule="repeated-data", rank=rank), trend]
        launcher(tmp_path, rank, run(4, rank=rank, extra={2: own}))
    history = Recording(tmp_path).load()
    assert [(found.rule, found.ranks) for found in history.findings()] == [
        ("repeated-data", [0, 1])
    ]
    assert [trend.rank for trend in history.suspicions()] == [0, 1]
