"""Scripts that make a NaN. Above its line, each has `# origin: PHASE, step N[, OP[, traced]]`."""

import re
import runpy
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.support.watching import as_script, watching

FOLDER = Path(__file__).parent.parent / "fixtures" / "nans"
SCRIPTS = sorted(FOLDER.glob("*.py"))
MARK = re.compile(r"# origin: (\w+), step (\d+)(?:, (?!traced)([\w|]+))?(, traced)?")


@dataclass
class Origin:
    line: int
    phase: str
    step: int
    op: str | None
    needs_trace: bool

    def mismatch(self, finding):
        seen = (finding.step, finding.phase, finding.line if self.op else self.line)
        if seen != (self.step, self.phase, self.line):
            return f"{seen} for {self}"
        if self.op and not re.search(self.op, (finding.op or "").lower()):
            return f"{finding.op} for {self}"
        return None


def origin_of(script):
    lines = enumerate(script.read_text().splitlines(), 1)
    ((line, mark),) = [(number, mark) for number, text in lines if (mark := MARK.search(text))]
    return Origin(line + 1, mark[1], int(mark[2]), mark[3], bool(mark[4]))


def run(script, *args, **options):
    """Whatever the script raises is kept in `.error`."""
    if "torch.compile" in Path(script).read_text():
        torch.compiler.reset()
    with as_script(script, args), warnings.catch_warnings(), watching(**options) as watched:
        warnings.simplefilter("ignore")
        try:
            watched.namespace = runpy.run_path(str(script), run_name="__main__")
        except (Exception, SystemExit) as error:
            watched.error = error
            watched.probe.script_ending(error.__traceback__)
    return watched


def non_finite(watched):
    return [finding for finding in watched.findings if finding.rule == "non-finite"]
