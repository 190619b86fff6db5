"""`tui replay`, through the command. A script with no torch stands in where it can."""

import hmac
import os
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from engine.records.capsules import Replayed
from tests.support.files import snapshot
from tests.support.processes import ROOT, thorough
from tui.cli import cli
from tui.reports.replay_verdict import ReplayResult, verdict

REPORT = ("--report", "report.json")
OURS = ("report.json", "__pycache__")
NAN = float("nan")
# It keeps step 2 as a probe would. In a replay it says how it was started, and what `MATCH` holds.
KEEPS_A_STEP = """
import functools, random
from engine.records import capsule_file, capsules
from _torch_tui_engine.probe.script.process_start import process_start
from engine.records.starts import ProcessStart

print("started", sys.argv[1:], os.environ.get("EXPORTED"), os.environ.get("RANK"), random.random())
os.makedirs("out", exist_ok="--new-folder" not in sys.argv)
Path("out/log").write_text(str(os.getpid()))
probe = FakeProbe()
if probe.settings.replay:
    probe.send(capsules.Replayed, step=2, match=os.environ.get("MATCH", "exact"))
    sys.exit()
probe.train(3)
os.makedirs(probe.settings.capsule_folder)
for step, kind, cause in ((1, "batch", "spike"), (2, "full", "error")):
    path = f"{probe.settings.capsule_folder}/{step}.capsule"
    seed = int(os.environ.get("_TORCH_TUI_PARENT", str(probe.settings.seed)).split()[0])
    header = capsule_file.CapsuleHeader(step=step, kind=kind, seed=seed, body_bytes=4)
    size = capsule_file.write_capsule(path, header, [b"body"])
    probe.send(ProcessStart, **vars(process_start()))
    make = functools.partial(capsules.Capsule, kind=kind)
    probe.send(make, step=step, cause=cause, path=path, size_bytes=size)
"""


def kept(work, *words):
    """Runs the stand-in. Returns what it printed, and its full capsule."""
    work.write_fake(KEEPS_A_STEP)
    done = work.tui("run", *REPORT, "--record", "run.tui", "--", *(words or ["train.py"]))
    assert done.returncode == 0, done.stderr
    path = work.report()["capsules"][1]["path"]
    assert f"kept step 2 in a capsule of {os.path.getsize(path)} B: {path}" in done.stderr.decode()
    return done.stdout, path


@pytest.fixture
def refusal(work, monkeypatch):
    monkeypatch.chdir(work.folder)

    def refusal(*words):
        done = CliRunner().invoke(cli, ["replay", *words], env=work.env)
        assert done.exit_code == 2, done.output
        return done.output

    return refusal


def test_only_the_capsules_script_is_started_again_as_its_launcher_did_it(work):
    code = f"echo first; mkdir -p sub; cd sub; EXPORTED=1 {sys.executable} ../train.py --lr 3"
    printed, _ = kept(work, "sh", "-c", code)
    before = snapshot(work.folder, OURS)
    done = work.tui("replay", *REPORT)
    assert (done.returncode, b"first\n" + done.stdout) == (0, printed)
    assert b"step 2 replayed, and its loss matched bit for bit" in done.stderr
    assert work.report()["replay"]["step"] == 2 and work.report()["replay"]["matched"] is True
    assert snapshot(work.folder, OURS) == before  # the state folder too: it is still the latest run


@pytest.mark.thorough
def test_a_script_that_stumbles_on_its_own_outputs_is_tried_without_them(work):
    kept(work, "train.py", "--new-folder")
    work.env["MATCH"] = "different"
    done = work.tui("replay", *REPORT)
    assert (done.returncode, work.report()["replay"]["matched"]) == (3, False)
    assert b"step 2 did not match" in done.stderr
    assert b"--trace-step 2 -- --new-folder" in done.stderr


def test_a_secret_is_not_kept_and_has_to_be_given_again(work, refusal):
    work.env["HF_TOKEN"] = "hunter2hunter2"
    kept(work, "train.py", "--api-key", "hunter3hunter3")
    assert [
        p for p, (text, *_) in snapshot(work.folder).items() if text and b"hunter" in text
    ] == []
    assert "train.py --api-key '<redacted>'" in refusal()


def test_someone_elses_command_runs_only_once_it_is_typed(work, refusal):
    printed, capsule = kept(work)
    shutil.move(work.folder / "state", work.folder / "copied")
    work.env["XDG_STATE_HOME"] = str(work.folder / "copied")  # even their key
    copy = capsule.replace("/state/", "/copied/")
    assert "not run unasked" in refusal(copy)
    shutil.copy(copy, work.folder)
    assert "2.capsule -- train.py" in refusal("run.tui")
    done = work.tui("replay", "2.capsule", "--", "train.py")
    assert (done.returncode, done.stdout) == (0, printed)


def test_an_empty_key_is_replaced_and_vouches_for_nothing(work, refusal):
    key = work.folder / work.write("", "state/torch-tui/replay.key")
    _, capsule = kept(work)
    start = Path(capsule + ".start")
    body = start.read_bytes().partition(b"\n")[2]
    signature = hmac.new(b"", os.fsencode(os.path.realpath(capsule)) + b"\0" + body, "sha256")
    assert signature.hexdigest().encode() not in start.read_bytes()
    key.write_bytes(b"")
    start.write_bytes(signature.hexdigest().encode() + b"\n" + body)
    assert "not run unasked" in refusal()


def test_each_refusal_names_its_cause(work, refusal):
    assert "there is no recording" in refusal()
    _, capsule = kept(work)
    assert "step 0 was not kept in a capsule. --step can replay: 2" in refusal("--step", "0")
    assert "only its batch" in refusal("--step", "1")
    assert "only a batch" in refusal(capsule.replace("2.capsule", "1.capsule"))
    assert "holds step 2" in refusal(capsule, "--step", "1")
    assert "would overwrite" in refusal("--report", "run.tui")
    (work.folder / "train.py").unlink()
    assert "the run's script is gone" in refusal()
    with open(capsule + ".start", "r+b") as start:
        text = start.read().replace(b"train.py", b"other.py")
        start.seek(0)
        start.write(text)
    assert "not run unasked" in refusal()
    with open(capsule, "r+b") as file:
        file.seek(-6, os.SEEK_END)
        file.write(b"!")
    assert "is damaged" in refusal()
    os.unlink(capsule)
    assert "is gone" in refusal() and "--trace-step 2" in refusal()


@pytest.mark.parametrize(
    ("match", "flags", "words", "status"),
    [
        ("exact", "was_bad is_bad", "matched bit for bit", 1),
        ("close", "was_bad is_bad is_elsewhere", "closely but not bit for bit", 1),
        ("different", "was_bad is_bad", "may not be the run's", 1),
        ("different", "was_bad", "did not match", 3),
        ("close", "was_bad", "did not match", 3),
        ("different", "was_bad is_edited", "your change cures step 7", 0),
        ("different", "was_bad is_edited is_elsewhere", "check that it fails here", 0),
        ("exact", "was_bad is_bad is_edited", "does not cure step 7", 1),
        ("different", "is_edited", "your change alters step 7", 0),
        ("none", "was_bad is_edited", "step 7 was not replayed", 3),
    ],
)
def test_the_verdict_and_its_exit_status(match, flags, words, status):
    result = ReplayResult(7, False, None, print)
    result(Replayed(step=7, match=match, original_loss=NAN, **dict.fromkeys(flags.split(), True)))
    assert words in verdict(result.replayed)[0]
    assert result.exit_status("error") == status


@pytest.mark.thorough
def test_the_rank_with_the_cause_is_replayed_alone(work):
    work.write((ROOT / "tests/fixtures/replays/ranks.py").read_text())
    assert work.tui("run", "train.py", "--nproc", "2").returncode == 1
    done = work.tui("replay", *REPORT)
    assert b"replaying step 3 of rank 1" in done.stderr
    assert work.report()["replay"]["match"] in ("exact", "close"), done.stderr
    assert [(f["step"], f["op"]) for f in work.report()["findings"]] == [(3, "log")]


@pytest.mark.parametrize(
    ("script", "arguments", "options"),
    [
        ("plain.py", [], []),
        thorough("plain.py", ["--scaled"], ["--no-overlay"]),
        thorough("trainer.py", [], []),
        thorough("trainer.py", [], ["--no-overlay"]),
        thorough("with_lightning.py", [], []),
        thorough("with_lightning.py", [], ["--no-overlay"]),
    ],
)
def test_from_a_nan_at_step_300_to_its_line_and_a_checked_fix(work, script, arguments, options):
    source = (ROOT / "tests/fixtures/replays" / script).read_text()
    line = next(n for n, text in enumerate(source.splitlines(), 1) if text.endswith("# origin"))
    assert b"to replay step 300" in work.tui("run", work.write(source), "--", *arguments).stderr
    before = snapshot(work.folder, OURS)
    done = work.tui("replay", *REPORT, *options)
    assert done.returncode == 1, done.stderr
    [finding], replay = work.report()["findings"], work.report()["replay"]
    assert (replay["step"], replay["matched"]) == (300, True)
    assert [finding[key] for key in ("step", "line", "op", "certainty")] == [
        300,
        line,
        "log",
        "exact",
    ]
    assert snapshot(work.folder, OURS) == before

    if options:  # a further start of torch, so only in the thorough cases
        work.write(source.replace("torch.log(", "torch.log1p(0.5 * "))
        done = work.tui("replay", *REPORT, *options)
        assert (done.returncode, work.report()["replay"]["cured"]) == (0, True), done.stderr
