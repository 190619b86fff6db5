import pytest

from tests.support.processes import ROOT
from tests.support.watching import run_script

SCRIPT = ROOT / "scenarios/finetune.py"


def test_it_learns_and_resumes_in_silence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = run_script(SCRIPT)
    assert (run.findings, run.unchecked, list(tmp_path.iterdir())) == ([], [], [])
    assert "resuming after epoch 4" in run.stdout
    assert int(run.stdout.split()[-1].rstrip("%")) > 90


@pytest.mark.parametrize(
    ("fault", "rule", "code"),
    [
        ("wrapped-keys", "bad-load", "strict=False"),
        ("lost-optimizer", "bad-load", 'checkpoint["model"]'),
        ("lost-scheduler", "wrong-schedule", "OneCycleLR"),
        ("changed-ids", "bad-load", 'checkpoint["model"]'),
        ("late-clip", "ineffective-clip", "clip_grad_norm_"),
        ("double-softmax", "wrong-loss-input", "softmax"),
        ("train-mode", "train-mode", "model("),
        ("raw-validation", "eval-mismatch", "model("),
    ],
)
def test_each_fault_is_found_at_its_line(fault, rule, code):
    batches = "26" if fault == "changed-ids" else "6"  # that rule wants a checkpoint of 50 steps
    run = run_script(SCRIPT, "--epochs", "4", "--batches", batches, "--fault", fault)
    # Each launch has a model of its own, for which a rule may report again.
    ((found, line),) = {(finding.rule, finding.line) for finding in run.findings}
    assert found == rule and code in SCRIPT.read_text().splitlines()[line - 1]
