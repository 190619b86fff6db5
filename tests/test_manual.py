"""The manual's commands and examples run, and its links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.optimizers import fused_sgd_is_broken
from tests.support.processes import ROOT
from tests.support.watching import run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SETUP = ("make ", "pip ")  # test_install.py and CI itself run these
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
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("sh")
def test_commands(page, work):
    work.write(TRAINING)
    work.write(TRAINING, "tests/test_training.py")
    work.env["PATH"] = f"{Path(sys.executable).parent}:{work.env['PATH']}"
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    for line in (line for line in lines if not line.startswith(SETUP)):
        result = work.tui(line, command=["sh", "-c"])
        faulty = FAULTY.search(" ".join(shlex.split(line, comments=True)))
        assert result.returncode == (1 if faulty else 0), (line, result.stderr.decode())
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
