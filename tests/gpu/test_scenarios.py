"""Each scenario through the command, which gives it the GPU by default."""

import pytest

FAULTS = [
    ("accum --fault unscaled --steps 20", ["twin-mismatch"]),
    ("accum --fault uneven --steps 20", ["twin-mismatch"]),
    ("finetune --fault wrapped-keys", ["bad-load"]),
    ("finetune --fault lost-optimizer", ["bad-load"]),
    ("finetune --fault lost-scheduler", ["wrong-schedule"]),
    ("finetune --fault changed-ids", ["bad-load"]),
    ("finetune --fault late-clip", ["ineffective-clip"]),
    ("finetune --fault double-softmax", ["wrong-loss-input"]),
    ("finetune --fault train-mode", ["train-mode"]),
    ("finetune --fault raw-validation", ["eval-mismatch"]),
    ("fused_gelu --fault derivative", ["twin-mismatch", "wrong-backward"]),
    ("nonfinite", ["non-finite"]),
    ("nonfinite --fault late-backward", ["non-finite"]),
    ("param_groups --fault default-lr --dtype bf16", ["twin-mismatch"]),
    ("param_groups --fault half-accumulate --dtype bf16", ["twin-mismatch"]),
    ("param_groups --fault stale-master --dtype bf16", ["twin-mismatch", "update-lost"]),
    ("schedule_free --fault momentum --cases sgd", ["twin-mismatch"]),
]
HEALTHY = [
    "accum",
    "char_transformer",
    "corrupt_sample",
    "ddp",
    "finetune",
    "fused_gelu",
    "fused_sgd",  # its bug is in the CPU's kernel
    "nonfinite --fixed",
    "param_groups --steps 3",
    "schedule_free",
]


@pytest.mark.parametrize(("command", "rules"), [*((each, []) for each in HEALTHY), *FAULTS])
def test_a_scenario_gives_its_findings(work, command, rules):
    name, *args = command.split()
    done = work.tui("run", name, "--report", "report.json", "--", *args)
    report = work.report()
    assert sorted({finding["rule"] for finding in report["findings"]}) == rules, done.stderr
    assert report["status"] == "completed" or rules, done.stderr
    assert not [text for text in report["unchecked"] if "switched off" in text or "failed" in text]
