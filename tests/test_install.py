"""The package, installed as a user would, works away from the checkout."""

import importlib.metadata
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.processes import ROOT, Workspace, thorough

SOURCES = ("engine", "tui", "scenarios", "pyproject.toml", "README.md", ".gitignore")


def call(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def copy_of_the_project(folder):
    folder.mkdir()
    for source in (ROOT / name for name in SOURCES):
        if source.is_dir():
            shutil.copytree(source, folder / source.name, ignore=lambda *_: ["__pycache__"])
        else:
            shutil.copy(source, folder)
    return folder


def wheel(project):
    call(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=project)
    return next(project.glob("dist/*.whl"))


def git_address(project):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    call("git", "init", cwd=project)
    call("git", "add", ".", cwd=project)
    call("git", *author, "-c", "commit.gpgsign=false", "commit", "-nm", "Copy", cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("source", [wheel, thorough(git_address)])
def test_a_scenario_runs_from(source, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(home)}))
    # Lends torch and the other dependencies, but not the editable install of the checkout.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    package = source(copy_of_the_project(tmp_path / "project"))
    call(home / "bin/python", "-m", "pip", "install", *offline, package)
    shutil.rmtree(tmp_path / "project")

    work = Workspace(tmp_path)
    options = ["--headless", "--max-steps", "2", "--report", "report.json"]
    done = work.tui("run", "accum", *options, command=[home / "bin/tui"])
    assert done.returncode == 0, done.stderr.decode()
    assert work.report()["optimizer_steps"] >= 2
    assert Path(work.report()["argv"][0]).is_relative_to(packages.resolve())
    assert list(packages.glob("tui/dashboard/*.tcss"))
    assert (packages / "torch_tui.pth").is_file()
    (installed,) = importlib.metadata.distributions(name="torch-tui", path=[str(packages)])
    always = [need for need in installed.requires if "extra ==" not in need]
    assert always and not [need for need in always if need.startswith("torch")]
