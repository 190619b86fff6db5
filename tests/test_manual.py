"""The manual's commands and examples run, and its links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.optimizers import fused_sgd_is_broken
from tests.support.processes import ROOT, thorough
from tests.support.small_runner import FLAGS
from tests.support.watching import run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW_PAGES = ("ranks.md", "json.md", "ci.md", "recordings.md", "optimizers.md", "diff.md")
SLOW_PAGES += ("running.md", "layers.md")
SETUP = ("make ", "pip ", "pipx ")  # test_install.py and CI itself run these
FAULTY = re.compile(r"--fault|nonfinite|bad\.tui" + "|fused_sgd" * fused_sgd_is_broken())
TRAINING = """
    import torch

    def test_training():
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()

    if __name__ == "__main__":
        test_training()
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    cases = [thorough(page) if page.name in SLOW_PAGES else page for page in pages]
    return pytest.mark.parametrize("page", cases, ids=lambda page: page.name)


def as_scenario_run(words):
    """The script, flags and arguments of a `tui run` of a scenario that a fork can stand in for."""
    if words[:2] != ["tui", "run"] or not (script := ROOT / f"scenarios/{words[2]}.py").exists():
        return None
    end = words.index("--") if "--" in words else len(words)
    flags = [word for word in words[3:end] if word != "--headless"]
    _, unknown = FLAGS.parse_known_args(flags)
    return None if unknown else (script, flags, words[end + 1 :])


@pages_with("sh")
def test_commands(page, work, forked):
    work.write(TRAINING)
    work.write(TRAINING, "tests/test_training.py")
    work.env["PATH"] = f"{Path(sys.executable).parent}:{work.env['PATH']}"
    work.env["OMP_NUM_THREADS"] = "1"  # small models, perhaps on a busy machine
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    for line in (line for line in lines if not line.startswith(SETUP)):
        words = shlex.split(line, comments=True)
        faulty = bool(FAULTY.search(" ".join(words)))
        if scenario := as_scenario_run(words):
            script, flags, args = scenario
            run = forked.watched(script, *args, flags=flags)
            assert (run.returncode, run.failures) == (0, []), (line, run.stderr)
            assert any(finding.severity == "error" for finding in run.findings) == faulty, line
        else:
            result = work.tui(line, command=["sh", "-c"])
            assert result.returncode == int(faulty), (line, result.stderr.decode())
            assert b"Traceback" not in result.stderr, line


@pages_with("python")
def test_examples(page, tmp_path):
    for number, source in enumerate(blocks(page, "python")):
        script = tmp_path / f"example{number}.py"
        script.write_text(source)
        run = run_script(script)
        assert (run.findings, run.unchecked) == ([], [])


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
