"""The judge and `rank-divergence`, on records."""

import pytest

from engine.records.base import Place
from engine.records.evidence import ReusedGradient
from engine.records.loop import GroupInfo, ParamInfo, Params, Step, Track
from engine.records.run import Hello, RunEnded, Unchecked
from engine.records.shards import ShardCombiner
from engine.rules.judge import Judge
from engine.rules.ledger import MAX_FINDINGS_A_RULE, Ignore
from engine.rules.zero_lr import ZeroLr

END = RunEnded(status="completed", exit_code=0)
REPLICA = {"replica_ranks": [0, 1]}


def start(rank, **placement):
    names = enumerate(["body.weight", "heads[a].weight"])
    kind = {"model": "net", "shape": [2], "dtype": "float32", "device": "cpu", **placement}
    groups = [GroupInfo(name="0", params=[0, 1])]
    return [
        Hello(rank=rank, pid=rank, distributed=True, world_size=2),
        Params(rank=rank, params=[ParamInfo(id=id, name=name, **kind) for id, name in names]),
        Track(rank=rank, track=0, name="net", optimizer="SGD", groups=groups),
    ]


def step(rank, number, head=1.0, lr=0.1, gradient=3.0):
    columns = {
        "grad_norms": [3.0, gradient],
        "delta_norms": [0.1, 0.1],
        "weight_norms": [1.0, head],
    }
    totals = {"loss": 1.0 + rank, "grad_norm": 1.0, "delta_norm": lr, "lrs": [lr]}
    counts = {"step": number, "track": 0, "track_step": number}
    return Step(rank=rank, params=[0, 1], **counts, **totals, **columns)


def reuse(rank=0, line=5):
    place = Place(file="/project/loop/train.py", line=line)
    return ReusedGradient(
        rank=rank, step=1, track=0, params=[0, 1], cause="not cleared", place=place
    )


def judged(records, ignores=()):
    judge = Judge(ignores)
    news = [new for record in [*records, END] for new in judge.feed(record)]
    return judge.findings, news


@pytest.mark.parametrize(
    ("placement", "parts_at", "found"),
    [
        ({"replica_ranks": [0, 1]}, 2, True),
        ({"shard_ranks": [0, 1]}, 7, False),
        ({}, 2, False),  # an ensemble, say
        ({}, 7, True),  # averaged by hand until then
    ],
)
def test_only_replicas_must_agree(placement, parts_at, found):
    steps = [step(rank, n, 1.0 + rank * (n >= parts_at)) for rank in (1, 0) for n in range(10)]
    findings, _ = judged([*start(0, **placement), *start(1, **placement), *steps])
    seen = [(f.rule, f.step, f.subjects, f.ranks) for f in findings]
    assert seen == [("rank-divergence", parts_at, ["heads[a].weight"], [0, 1])] * found


def test_repeats_are_counted_and_ranks_merged():
    findings, news = judged([*start(0), *start(1), *[reuse(0), reuse(1)] * 1000, reuse(1, line=9)])
    assert [(f.count, f.ranks) for f in findings] == [(1000, [0, 1]), (1, [1])]
    assert len(news) < 20 and findings[0] in news


def test_findings_are_bounded():
    findings, _ = judged([*start(0), *(reuse(line=line) for line in range(1, 1001))])
    assert (len(findings), sum(f.count for f in findings)) == (MAX_FINDINGS_A_RULE, 1000)


@pytest.mark.parametrize(
    ("glob", "left"),
    [
        ("*", []),
        ("*.weight", []),
        ("loop/*.py", []),
        ("heads[a].weight", [["body.weight"]]),
        ("tail.*", [["body.weight", "heads[a].weight"]]),
    ],
)
def test_ignoring(glob, left):
    findings, _ = judged([*start(0), reuse()], [Ignore("stale-gradient", glob)])
    assert [finding.subjects for finding in findings] == left


def test_a_finding_that_later_steps_disprove_is_withdrawn():
    rates = [0.1] + [0.0] * 10 + [0.1]
    findings, news = judged(
        [*start(0, **REPLICA), *(step(0, n, lr=lr) for n, lr in enumerate(rates))]
    )
    assert findings == []
    assert (news[0].rule, news[0].withdrawn, news[-1].withdrawn) == ("zero-lr", False, True)


def test_a_rule_that_raises_is_listed_once(monkeypatch):
    monkeypatch.setattr(ZeroLr, "observe", lambda *_: 1 / 0)
    findings, news = judged([*start(0, **REPLICA), step(0, 0), step(0, 1), reuse()])
    assert [new.key for new in news if isinstance(new, Unchecked)] == ["rule zero-lr"]
    assert len(findings) == 1


def test_shards_combine_and_a_lone_one_is_missing_not_partial():
    combiner, shards = ShardCombiner(), {"shard_ranks": [0, 1]}
    records = [*start(0, **shards), *start(1, **shards), step(0, 0), step(0, 1), step(1, 0)]
    passed = [out for record in records for out in combiner.feed(record)] + combiner.flush()
    seen = [(r.rank, r.step, r.grad_norm) for r in passed if isinstance(r, Step)]
    assert seen == [(0, 0, pytest.approx(6.0)), (1, 0, pytest.approx(6.0)), (0, 1, None)]
