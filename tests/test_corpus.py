"""The scripts in corpus/ are model-written, and cases.json is model-labelled."""

import json

import pytest

from tests.support.watching import CASES, CORPUS, run_plain, run_script

# These need a process to themselves.
ALONE = ("compile_", "hf_trainer", "lightning", "own_engine", "thread", "pickle_whole", "workers")
LOOP_RULES = {"stale-gradient", "lost-gradient", "not-optimized", "no-gradient", "zero-lr"}
LOOP_RULES |= {"scaled-clip", "eval-mode", "graph-leak"}

pytestmark = pytest.mark.filterwarnings("ignore")


def cases(wanted):
    chosen = [case for case in CASES if wanted(case)]
    return pytest.mark.parametrize("case", chosen, ids=[case["script"] for case in chosen])


def is_alone(case):
    return case["suite"] == "ranks" or any(word in case["script"] for word in ALONE)


def assert_counts(case, backward_calls, optimizer_steps):
    assert case["backward_calls"] in (None, backward_calls)
    assert case["optimizer_steps"] in (None, optimizer_steps)


@cases(lambda case: case["suite"] == "healthy" and not is_alone(case))
def test_healthy_in_process(case):
    run = run_script(CORPUS / case["script"])
    assert run.findings == []
    assert run.stdout.splitlines()[-1] == run_plain(CORPUS / case["script"]).splitlines()[-1]
    assert_counts(case, len(run.backwards), len(run.steps))


def watched(work, case):
    done = work.tui("run", str(CORPUS / case["script"]), "--report", "report.json")
    return done, work.report()


@cases(lambda c: c["kind"] == "healthy" and is_alone(c) and "inductor" not in c["script"])
def test_healthy_through_the_command(work, case):
    done, report = watched(work, case)
    assert (done.returncode, report["findings"]) == (0, [])
    assert not [text for text in report["unchecked"] if "switched off" in text or "failed" in text]
    plain = work.python(str(CORPUS / case["script"]))
    assert done.stdout.splitlines()[-1] == plain.stdout.splitlines()[-1]
    assert_counts(case, report["backward_calls"], report["optimizer_steps"])


@cases(lambda case: case["kind"] == "raises")
def test_errors_and_tracebacks_are_pythons_own(work, case):
    done, report = watched(work, case)
    plain = work.python(str(CORPUS / case["script"]))
    theirs = [line for line in done.stderr.splitlines() if not line.startswith(b"tui: ")]
    assert (done.returncode, done.stdout) == (case["exit_code"], plain.stdout)
    assert theirs == plain.stderr.splitlines()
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
