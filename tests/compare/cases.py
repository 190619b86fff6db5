"""Lists the runs to compare."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Case:
    folder: Path
    script: str  # within the folder
    flags: tuple[str, ...] = ()  # for `tui run`
    args: tuple[str, ...] = ()  # for the script

    @property
    def name(self):
        return " ".join((self.script, *self.flags, *self.args))

    @property
    def digest(self):
        """Copies of a case have the same digest, wherever they lie."""
        source = (self.folder / self.script).read_bytes()
        return hashlib.sha256(self.name.encode() + source).hexdigest()


def load(further_corpora):
    cases = list(_fixtures(ROOT / "tests" / "fixtures"))
    for folder in (ROOT / "tests" / "corpus", *further_corpora):
        cases += _corpus(folder.resolve())
    return list({case.digest: case for case in cases}.values())


def _corpus(folder):
    for entry in json.loads((folder / "cases.json").read_text()):
        flags = tuple(entry.get("flags", ()))
        yield Case(folder, entry["script"], flags)
        if entry["kind"] == "fault":
            yield Case(folder, entry["script"], flags, ("--fixed",))


def _fixtures(folder):
    """Each script that makes a NaN is run as it is, with its bad step traced, and fixed."""
    for path in sorted(folder.glob("nans/*.py")):
        script = str(path.relative_to(folder))
        (step,) = re.findall(r"# origin: \w+, step (\d+)", path.read_text())
        yield Case(folder, script)
        yield Case(folder, script, ("--trace-step", step))
        yield Case(folder, script, args=("--fixed",))
