import json
import shlex

import pytest
from click.testing import CliRunner

from engine.recording import Recording
from tests.support.processes import scripts_lines
from tui.cli import cli

REPORT = ("--report", "report.json")
FAULTY = """
    probe = FakeProbe()
    try:
        probe.train(3)
        probe.fail_comparison()
        probe.train(4)
    finally:
        print("finally")
"""


@pytest.fixture
def refusal(work, monkeypatch):
    monkeypatch.chdir(work.folder)
    work.write("raise SystemExit('must not start')")

    def refused(*args):
        result = CliRunner().invoke(cli, args)
        assert result.exit_code == 2 and len(result.stderr.splitlines()) == 1, result.output
        return result.stderr

    return refused


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("run", "give a script"),
        ("run trian.py", "no such file: trian.py. Did you mean 'train.py'?"),
        ("run nonfinit", "or scenario is called 'nonfinit'. Did you mean 'nonfinite'?"),
        ("run .", "a folder with no __main__.py"),
        ("run train.py --lr 3e-4", "go after --: tui run train.py -- --lr 3e-4\n"),
        ("run --lr 3e-4 train.py --play", ": tui run train.py --play -- --lr 3e-4\n"),
        ("run train.py 'a b' --seed=1 -- -v", ": tui run train.py --seed=1 -- 'a b' -v\n"),
        ("run -m pytest tests -m slow", ": tui run -m pytest -- tests -m slow\n"),
        ("run train.py --hf-token abc", ": tui run train.py -- --hf-token '<redacted>'\n"),
        ("run train.py --headles", "did you mean --headless?"),
        ("run train.py --seed", "'--seed' requires an argument"),
        ("run train.py --seed -1", "'--seed'"),
        ("run train.py --max-steps 0", "'--max-steps'"),
        ("run train.py --format xml", "'text', 'jsonl', 'github'"),
        ("run train.py --device cuda:0 --nproc 2", "would put all 2 ranks on one GPU"),
        ("run train.py --device tpu", "choose cpu, cuda, cuda:N, mps or auto"),
        ("run train.py --break-when 'loss >'", "not a condition"),
        ("run train.py --ignore twin-mismach", "Did you mean 'twin-mismatch'?"),
        ("run train.py --report nowhere/r.json", "cannot write nowhere/r.json"),
        ("run train.py --junit .", "--junit: cannot write ."),
        ("run train.py --report train.py", "would overwrite the script"),
        ("run train.py --record train.py --force", "would overwrite the script"),
        ("run train.py --report r --junit r", "would overwrite the file of --report"),
        ("rules twin-mismach", "Did you mean 'twin-mismatch'?"),
        ("rnu", "no command 'rnu'"),
        ("train.py", "tui run train.py"),
    ],
)
def test_wrong_usage_gets_one_clear_line(refusal, typed, expected):
    assert expected in refusal(*shlex.split(typed))


DECLARES_A_SEED = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", default=0)
    print(parser.parse_args().seed)
"""


def test_an_option_that_the_script_has_too_is_refused_with_both_spellings(work, refusal):
    work.write(DECLARES_A_SEED)
    assert refusal("run", "--play", "train.py", "--seed", "3", "--headless").endswith(
        "For the script: tui run --play train.py --headless -- --seed 3 ; "
        "for tui: tui run --play --seed 3 train.py --headless\n"
    )


@pytest.mark.parametrize("typed", ["--seed 3 train.py", "train.py --seed 3 --"])
def test_its_place_or_a_double_dash_settles_whose_an_option_is(work, typed):
    work.write(DECLARES_A_SEED)
    done = work.tui("run", "--format", "jsonl", *typed.split())
    start, output, _ = map(json.loads, done.stdout.splitlines())
    assert (start["seed"], output["text"]) == (3, "0\n")
    assert start["command"] == ["tui", "run", "train.py", "--seed", "3", "--"]


@pytest.mark.parametrize("typed", ["run train.py --report {}", "run {}/train.py", "replay {}"])
def test_a_path_that_cannot_be_looked_at_gets_one_line_too(refusal, typed):
    too_long = "x" * 300
    assert too_long in refusal(*typed.format(too_long).split())


def test_a_refusal_cannot_be_made_to_write_escape_codes(refusal):
    assert "\x1b" not in refusal("run", "\x1b[2J\n.py")


def test_an_absent_device_is_refused_before_the_script_starts(refusal):
    assert "--device cuda:99 is not available" in refusal("run", "train.py", "--device", "cuda:99")


def test_a_recording_is_replaced_only_with_force(work):
    script, kept = work.write("print('ran')"), work.write("precious", "run.rec")
    done = work.tui("run", script, "--record", kept)
    assert (done.returncode, done.stdout, work.read(kept)) == (2, b"", "precious")
    assert b"tui open " in work.tui("run", script, "--record", kept, "--force").stderr


@pytest.mark.parametrize(
    ("options", "code", "status", "steps", "findings"),
    [
        ("", 1, "completed", 7, 1),
        ("--fail-on never --fail-fast", 0, "completed", 7, 1),
        ("--fail-fast", 1, "stopped", 3, 1),
        ("--fail-fast --ignore twin-mismatch", 0, "completed", 7, 0),
        ("--max-steps 2", 0, "stopped", 2, 0),
        ("--break-at 1", 1, "completed", 7, 1),
    ],
)
def test_exit_status_and_report(work, options, code, status, steps, findings):
    done = work.tui("run", work.write_fake(FAULTY), *REPORT, *options.split())
    report = work.report()
    assert (done.returncode, done.stdout) == (code, b"finally\n")
    assert (report["version"], report["status"]) == (1, status)
    assert report["optimizer_steps"] == report["backward_calls"] == steps
    assert len(report["findings"]) == findings and scripts_lines(done.stderr) == b""


def test_the_scripts_own_status_comes_before_a_findings(work):
    script = work.write_fake("FakeProbe().fail_comparison(); sys.exit(9)")
    assert work.tui("run", script, *REPORT).returncode == 9
    assert work.report()["status"] == "failed"


def test_pyproject_silences_a_rule_and_a_flag_overrides_it(work):
    work.write('[tool.tui]\nfail-on = "never"', "pyproject.toml")
    script = work.write_fake(FAULTY)
    assert work.tui("run", script).returncode == 0
    assert work.tui("run", script, "--fail-on", "error").returncode == 1
    work.write('[tool.tui]\nignore = ["twin-mismatch"]', "pyproject.toml")
    assert work.tui("run", script).returncode == 0


def test_jsonl_holds_the_output_and_the_command_that_repeats_the_run(work):
    script = work.write_fake("""
        FakeProbe().train(5)
        sys.stdout.buffer.write(b"caf\\xc3\\xa9 \\xff\\n")
        sys.exit("broken")
    """)
    options = ["--format", "jsonl", "--device", "cpu", "--trace-step", "3", *REPORT]
    done = work.tui("run", script, *options, "--", "--lr", "1")
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    output = {row["stream"]: (row["step"], row["text"]) for row in rows if row["type"] == "output"}
    assert output == {"stdout": (4, "café \ufffd\n"), "stderr": (4, "broken\n")}
    assert rows[-1]["type"] == "end" and b"broken" in done.stderr
    repeat = f"tui run train.py --device cpu --seed {rows[0]['seed']} -- --lr 1"
    assert rows[0]["command"] == repeat.split()


def test_a_name_that_is_not_utf_8_still_gives_strict_json(work):
    done = work.tui("run", work.write(""), "--format", "jsonl", *REPORT, "--", b"caf\xe9")
    assert json.loads(done.stdout.splitlines()[0])["argv"] == work.report()["argv"]
    assert (done.returncode, work.report()["argv"][1]) == (0, "caf\\udce9")


def test_a_traced_rerun_says_whether_the_losses_repeated(work):
    script = work.write_fake("FakeProbe().train(5)")
    assert b"repeat" not in work.tui("run", script, "--seed", "1").stderr
    traced = work.tui("run", script, "--seed", "1", "--trace-step", "4")
    assert b"the losses repeated those of the earlier run, through step 4" in traced.stderr


def test_junit_and_github_are_written(work):
    done = work.tui("run", work.write_fake(FAULTY), "--junit", "junit.xml", "--format", "github")
    assert any(line.startswith(b"::error") for line in done.stdout.splitlines())
    assert b"finally\n" in done.stdout and "<failure" in work.read("junit.xml")


def test_no_secret_is_in_what_we_write_and_the_script_has_the_real_ones(work):
    secrets = ["given-" + "1234", "hard-" + "coded-99", "from-the-" + "env-7", "masked" + "-4321"]
    work.env |= {"GITHUB_STEP_SUMMARY": "summary.md", "WANDB_API_KEY": secrets[2]}
    script = work.write_fake(f"""
        api_key = "{secrets[1]}"
        print("::add-mask::" + "masked" + "-4321")
        print(sys.argv[2], api_key, os.environ["WANDB_API_KEY"], "masked" + "-4321")
        FakeProbe().fail_comparison(name=sys.argv[2], line=7)
    """)
    files = ["--junit", "r.xml", "--record", "r.tui", *REPORT]
    done = work.tui("run", script, "--format", "github", *files, "--", "--hf-token", secrets[0])
    recorded = repr(list(Recording(work.folder / "r.tui").records()))
    ours = [work.read(name) for name in ("r.xml", "report.json", "summary.md")]
    ours += [recorded, done.stderr.decode(), done.stdout.decode().splitlines()[-1]]
    assert [secret for secret in secrets if secret in "".join(ours)] == []
    assert all("redacted" in text for text in ours) and 'api_key = "<redacted>"' in recorded
    stop, on, mask, off, printed, *_ = done.stdout.decode().splitlines()
    assert (on, off) == (f"::{stop.removeprefix('::stop-commands::')}::", stop)
    assert (mask, printed) == (f"::add-mask::{secrets[3]}", " ".join(secrets))


def test_under_an_outer_torchrun_the_rank_is_the_launchers(work):
    work.env["RANK"] = "3"
    done = work.tui("run", work.write_fake("p = FakeProbe(); p.train(2); print(p.rank)"), *REPORT)
    assert (done.stdout, work.report()["optimizer_steps"]) == (b"3\n", 2)
