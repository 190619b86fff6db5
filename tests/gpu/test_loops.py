"""What only a GPU has: half precision, cuDNN, streams, CUDA graphs, NCCL and asserts."""

import pytest

from tests.gpu import loops

SCRIPT = loops.__file__
BACKENDS = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"]


@pytest.mark.parametrize("loop", [*loops.HEALTHY, *(f"attend {name}" for name in BACKENDS)])
def test_a_healthy_loop_is_quiet_and_unchanged(loop, forked):
    plain, run = forked.plain(SCRIPT, *loop.split()), forked.watched(SCRIPT, *loop.split())
    assert plain.returncode == 0, plain.stderr
    assert run.returncode == 0 and "CUDA warning" not in run.stderr, run.stderr
    assert (run.stdout, run.findings, run.failures) == (plain.stdout, [], [])
    assert run.steps and all(step.delta_norm for step in run.steps[:-1])


@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_that_sees_the_future(backend, forked):
    run = forked.watched(SCRIPT, "attend", backend, "--leak")
    assert [finding.rule for finding in run.findings] == ["future-leak"], run.unchecked


@pytest.mark.parametrize("loop", ["one_flat_weight", "large_logits"])
def test_the_peak_of_device_memory_rises_little(loop, forked):
    plain, run = forked.plain(SCRIPT, loop), forked.watched(SCRIPT, loop)
    plain_bytes, watched_bytes = (int(each.stdout.split()[0]) for each in (plain, run))
    assert run.failures == [] and watched_bytes < 1.05 * plain_bytes


def test_memory_that_grows_on_the_device(forked):
    (finding,) = forked.watched(SCRIPT, "outputs_pile_up").findings
    assert finding.rule == "memory-growth"


def test_an_assert_on_the_device_is_the_scripts_own_error(work):
    done = work.tui("run", SCRIPT, "--report", "report.json", "--", "label_out_of_range")
    assert done.returncode == 1 and b"device-side assert" in done.stderr
    assert b"/engine/" not in done.stderr and work.report()["status"] == "failed"


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_nan_replays(work, device):
    work.tui("run", SCRIPT, "--report", "report.json", "--", "nan_behind_dropout")
    (finding,) = work.report()["findings"]
    assert (finding["step"], finding["op"]) == (7, "sqrt")
    (capsule,) = work.folder.rglob("*.capsule")
    done = work.tui("replay", str(capsule), "--device", device)
    assert done.returncode == 1 and b"sqrt" in done.stderr
    assert (b"matched bit for bit" in done.stderr) == (device == "cuda")
