import pytest

from engine.records.autograd import NonFinite, TensorSummary
from engine.records.capsules import Capsule
from engine.records.loop import SkippedStep, Step
from engine.records.run import Hello, RunEnded, RunStarted
from engine.rules.judge import Judge
from engine.rules.wording.remedies import remedy

UNKNOWN = {"phase": "backward", "certainty": "unknown"}


def findings(*records, command=()):
    judge = Judge()
    start = RunStarted(argv=["a.py"], cwd="/", started_at=0, seed=7, command=list(command))
    for record in (start, *records, RunEnded(status="completed", exit_code=0)):
        judge.feed(record)
    return judge.findings


def skips(first_scale, count):
    return [SkippedStep(step=4, track=0, loss_scale=first_scale / 2**i) for i in range(count)]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["a b.py", "--seed", "7"], "'a b.py' --seed 7 --trace-step 9"),
        (["a.py", "--", "--trace-step", "x"], "a.py --trace-step 9 -- --trace-step x"),
        (["a.py", "--trace-step", "3", "--seed", "7"], "a.py --trace-step 9 --seed 7"),
    ],
)
def test_an_unknown_origin_gives_the_command_that_traces_it(command, expected):
    (finding,) = findings(NonFinite(step=9, **UNKNOWN), command=["tui", "run", *command])
    assert finding.remedy.endswith(f"tui run {expected}")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("step", "kind", "advice"),
    [(9, "full", "tui replay '/a b'"), (9, "batch", "-step 9"), (4, "full", "-step 9")],
)
def test_a_full_capsule_of_that_step_is_offered_instead(order, step, kind, advice):
    records = (
        NonFinite(step=9, **UNKNOWN),
        Capsule(step=step, kind=kind, cause="error", path="/a b"),
    )
    (finding,) = findings(*records[::order])
    assert finding.remedy.endswith(advice)


def test_a_step_that_was_traced_is_not_offered_again():
    (finding,) = findings(NonFinite(step=9, traced=True, **UNKNOWN))
    assert "--trace-step" not in finding.remedy


def test_a_scale_that_settles_below_one_is_healthy():
    step = Step(step=4, track=0, track_step=4, loss=1.0, grad_norm=1.0, delta_norm=1.0)
    assert findings(*skips(65536, 20), step, *skips(0.06, 1)) == []


@pytest.mark.parametrize(("count", "expected"), [(16, []), (19, [19]), (60, [60])])
def test_a_run_that_ends_while_the_scale_falls(count, expected):
    assert [finding.count for finding in findings(*skips(65536, count))] == expected


def test_a_collapse_that_a_bad_loss_explains_is_no_second_finding():
    assert len(findings(NonFinite(step=4, **UNKNOWN), *skips(65536, 60))) == 1


def test_ranks_that_only_received_the_nan_add_no_finding():
    hellos = [Hello(rank=rank, pid=1, distributed=True, world_size=2) for rank in (0, 1)]
    received = NonFinite(rank=0, step=3, maybe_remote=True, **UNKNOWN)
    made = NonFinite(rank=1, step=3, phase="forward", certainty="exact", op="log")
    assert [(f.op, f.ranks) for f in findings(*hellos, received, made)] == [("log", [1])]
    assert [finding.certainty for finding in findings(*hellos, received)] == ["unknown"]


@pytest.mark.parametrize(
    ("op", "phase", "dtype", "high", "word"),
    [
        ("log", "forward", "float32", 1.0, "log_softmax"),
        ("SqrtBackward0", "backward", "float32", 1.0, "x + eps"),
        ("LinalgSvdBackward0", "backward", "float32", 1.0, "singular values"),
        ("nll_loss", "forward", "float16", 900.0, "bfloat16"),
        ("mm", "forward", "float16", 900.0, "bfloat16"),
        ("mse_loss", "forward", "float32", 1e19, "learning rate"),
    ],
)
def test_the_remedy_fits_the_op(op, phase, dtype, high, word):
    output = TensorSummary(dtype=dtype, shape=[2], positive_infs=1)
    given = TensorSummary(dtype=dtype, shape=[2], low=0.0, high=high)
    assert word in remedy(
        NonFinite(phase=phase, certainty="exact", op=op, output=output, inputs=[given])
    )


def test_a_finding_is_an_error_until_every_rank_has_undone_it():
    hellos = [Hello(rank=rank, pid=1, distributed=True, world_size=2) for rank in (0, 1)]
    made = [NonFinite(rank=rank, step=3, **UNKNOWN) for rank in (0, 1)]
    undone = [NonFinite(rank=rank, repeat=True, outcome="undone", **UNKNOWN) for rank in (0, 1)]
    assert [f.severity for f in findings(*hellos, *made, undone[0])] == ["error"]
    assert [f.severity for f in findings(*hellos, *made, *undone)] == ["warning"]


def test_a_script_that_only_skips_is_told_before_it_ends():
    judge, skipped = Judge(), NonFinite(outcome="harmless", **UNKNOWN)
    assert judge.feed(skipped) == []
    news = [finding for _ in range(100) for finding in judge.feed(skipped)]
    assert [finding.severity for finding in news] == ["warning"]
