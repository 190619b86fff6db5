"""Shows how two versions of `engine/` differ in what they record and find.

Runs every script of tests/corpus and tests/fixtures under both, and exits with 1 if any differs.
"""

import argparse
import sys
from pathlib import Path

from tests.compare import cases, differences, versions


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.compare", description=__doc__)
    parser.add_argument("old", help="a commit, or the folder of a checkout")
    parser.add_argument("new", nargs="?", default=str(cases.ROOT), help="default: the working tree")
    parser.add_argument("--only", default="", metavar="TEXT", help="cases whose name holds TEXT")
    parser.add_argument(
        "--findings-only", action="store_true", help="leave out the probe's other records"
    )
    parser.add_argument(
        "--corpus",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="a further folder with a cases.json",
    )
    parser.add_argument("--jobs", type=int, default=2, help="scripts at a time (default: 2)")
    options = parser.parse_args()
    try:
        chosen = [case for case in cases.load(options.corpus) if options.only in case.name]
        old, new = versions.Version(options.old), versions.Version(options.new)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not chosen:
        parser.error(f"no case has {options.only!r} in its name")
    before = list(old.results(chosen, options.jobs))
    different = 0
    for case, *results in zip(chosen, before, new.results(chosen, options.jobs), strict=True):
        if lines := differences.between(*results, findings_only=options.findings_only):
            different += 1
            print(case.name, *lines, sep="\n  ", flush=True)
    print(f"{different} of {len(chosen)} cases differ")
    return int(different > 0)


if __name__ == "__main__":
    sys.exit(main())
