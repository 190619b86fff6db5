import pytest

from engine.records.updates import Twin
from tests.support.processes import ROOT, thorough
from tests.support.watching import run_plain, run_script

ACCUM, DDP = ROOT / "scenarios/accum.py", ROOT / "scenarios/ddp.py"


def test_accumulation_equals_the_full_batch():
    run = run_script(ACCUM, device="cpu")
    assert run.findings == []
    assert (len(run.backwards), len(run.steps), run.steps[-1].step) == (1500, 600, 299)
    assert [run.names.track(track) for track in (0, 1)] == ["accumulated", "full batch"]
    assert run.steps[0].loss == pytest.approx(run.steps[1].loss)
    assert max(twin.max_abs_diff for twin in run.of(Twin)) < 1e-5


@pytest.mark.parametrize("fault", ["unscaled", "uneven"])
def test_accumulation_faults(fault):
    (finding,) = run_script(ACCUM, "--fault", fault, "--steps", "20").findings
    assert (finding.rule, finding.step) == ("twin-mismatch", 0)
    with pytest.raises(AssertionError, match="accumulated vs full batch"):
        run_plain(ACCUM, "--fault", fault)


def test_the_language_model_learns():
    script = ROOT / "scenarios/char_transformer.py"
    run = run_script(script, "--steps", "40", "--context", "16", "--warmup", "5")
    assert "engine" not in script.read_text()
    assert run.findings == []
    assert run.steps[-1].loss < 0.75 * run.steps[0].loss
    assert run.steps[0].lrs[0] < run.steps[4].lrs[0]


@pytest.mark.parametrize("fault", [None, thorough("no-sync"), thorough("one-rank-clip")])
def test_ddp(work, fault):
    flags = ["--nproc", "2", "--device", "cpu", "--report", "report.json"]
    done = work.tui("run", "ddp", *flags, "--", "--steps", "8", *(["--fault", fault] * bool(fault)))
    report = work.report()
    assert (done.returncode, report["optimizer_steps"]) == (int(bool(fault)), 8)
    found = [(f["rule"], f["step"], f["subjects"][0]) for f in report["findings"]]
    assert found == [("rank-divergence", 0, "body.weight")] * bool(fault)
