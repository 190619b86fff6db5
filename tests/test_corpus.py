"""Each healthy script of the corpus is quiet and unchanged, and each fault gives its finding."""

import json

import pytest

from tests.support.corpus import CORPUS, cases
from tests.support.processes import scripts_lines
from tests.support.watching import run_plain, run_script

# These need a process to themselves.
ALONE = ("compile_", "hf_trainer", "lightning", "thread", "pickle_whole", "workers")
# These depend on start-up: the name `engine`, and Dynamo being imported after the probe starts.
FRESH = ("healthy/own_engine_module/main.py", "healthy/compile_aot_eager_fullgraph.py")
LOOP_RULES = {"stale-gradient", "lost-gradient", "not-optimized", "no-gradient", "zero-lr"}
LOOP_RULES |= {"scaled-clip", "eval-mode", "graph-leak"}

pytestmark = pytest.mark.filterwarnings("ignore")


def is_alone(case):
    return case["suite"] == "ranks" or any(word in case["script"] for word in ALONE)


def is_healthy(case):
    return case["kind"] == "healthy" and case["suite"] in ("healthy", "ranks")


def assert_counts(case, backward_calls, optimizer_steps):
    assert case["backward_calls"] in (None, backward_calls)
    assert case["optimizer_steps"] in (None, optimizer_steps)


@cases(lambda c: is_healthy(c) and not is_alone(c) and c["script"] not in FRESH)
def test_healthy_in_process(case):
    run = run_script(CORPUS / case["script"])
    assert run.findings == []
    assert run.stdout.splitlines()[-1] == run_plain(CORPUS / case["script"]).splitlines()[-1]
    assert_counts(case, len(run.backwards), len(run.steps))


@cases(
    lambda c: (
        is_healthy(c) and is_alone(c) and c["script"] not in FRESH and "inductor" not in c["script"]
    )
)
def test_healthy_in_a_process_of_its_own(case, forked):
    run, plain = forked.watched(CORPUS / case["script"]), forked.plain(CORPUS / case["script"])
    assert (run.returncode, run.findings, run.failures) == (0, [], []), run.stderr
    assert run.stdout.splitlines()[-1] == plain.stdout.splitlines()[-1]
    counts = (sum(record.rank == 0 for record in records) for records in (run.backwards, run.steps))
    assert_counts(case, *counts)


@cases(lambda case: case["suite"] == "look-alikes")
def test_healthy_scripts_that_resemble_a_fault(case, forked):
    run = forked.watched(CORPUS / case["script"])
    assert (run.returncode, run.findings, run.failures) == (0, [], []), run.stderr


def watched(work, case):
    done = work.tui("run", str(CORPUS / case["script"]), "--report", "report.json")
    return done, work.report()


@cases(lambda case: case["script"] in FRESH)
def test_healthy_through_the_command(work, case):
    done, report = watched(work, case)
    assert (done.returncode, report["findings"]) == (0, [])
    assert not [text for text in report["unchecked"] if "switched off" in text or "failed" in text]
    plain = work.python(str(CORPUS / case["script"]))
    assert done.stdout.splitlines()[-1] == plain.stdout.splitlines()[-1]
    assert_counts(case, report["backward_calls"], report["optimizer_steps"])


@cases(lambda case: case["kind"] == "raises")
def test_errors_and_tracebacks_are_pythons_own(case, forked):
    run, plain = forked.watched(CORPUS / case["script"]), forked.plain(CORPUS / case["script"])
    assert (run.returncode, run.stdout) == (case["exit_code"], plain.stdout)
    assert run.stderr == plain.stderr
    assert case["stderr"] in run.stderr


@cases(lambda case: case["script"] == "raises/shape_error_at_step_7.py")
def test_an_error_through_the_command(work, case):
    done, report = watched(work, case)
    plain = work.python(str(CORPUS / case["script"]))
    assert (done.returncode, done.stdout) == (case["exit_code"], plain.stdout)
    assert scripts_lines(done.stderr) == plain.stderr
    assert report["status"] == "failed"


@cases(lambda case: case.get("rule") in LOOP_RULES)
def test_loop_faults_and_their_fixes(case):
    (finding,) = run_script(CORPUS / case["script"]).findings
    assert finding.rule == case["rule"]
    assert finding.step in (case["step"] - 1, case["step"])
    assert case.get("subject", "") in " ".join(finding.subjects)
    assert run_script(CORPUS / case["script"], "--fixed").findings == []


@cases(lambda case: case.get("rule") == "rank-divergence")
def test_spawned_ranks_that_part(work, case):
    done, report = watched(work, case)
    (finding,) = report["findings"]
    assert (done.returncode, finding["rule"], finding["step"]) == (1, case["rule"], case["step"])
    assert finding["subjects"][0] == "0.weight"


def test_sharded_norms_are_the_whole_tensors(work):
    source = (CORPUS / "healthy/fsdp2_fully_shard.py").read_text()
    clip = "nn.utils.clip_grad_norm_(model.parameters(), 1.0)"
    script = work.write(source.replace(clip, f"print('norm', {clip}.full_tensor().item())"))
    lines = work.tui("run", script, "--format", "jsonl").stdout.splitlines()
    records = [json.loads(line) for line in lines]
    printed = "".join(r["text"] for r in records if r["type"] == "output").split("norm")[1:]
    true_norms = {round(float(text.split()[0]), 3) for text in printed}
    for rank in (0, 1):
        seen = [r["grad_norm"] for r in records if r["type"] == "backward" and r["rank"] == rank]
        assert sorted(seen) == pytest.approx(sorted(true_norms), abs=1e-3)
        steps = [r for r in records if r["type"] == "step" and r["rank"] == rank]
        assert [step["grad_norm_before_clip"] for step in steps] == pytest.approx(seen, rel=1e-5)
        assert max(seen) > 1.1 and max(step["grad_norm"] for step in steps) == pytest.approx(1.0)
