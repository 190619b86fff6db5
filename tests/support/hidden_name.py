"""Watches a script while one of torch's names is hidden from the probe, but not from torch.

The probe looks its names up on import, so this needs a process of its own:
hidden_name.py NAME SETTINGS_JSON SCRIPT REPORT
"""

import json
import os
import runpy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))


def main(hidden, settings, script, report):
    from engine.probe.compat import features

    find = features.find
    features.find = lambda path: None if f"{path}.".startswith(f"{hidden}.") else find(path)

    from engine.records.run import Unchecked
    from tests.support.watching import watching

    with watching(strict=False, **json.loads(settings)) as run:
        runpy.run_path(script, run_name="__main__")
    seen = {
        "unchecked": {record.key: record.text for record in run.of(Unchecked)},
        "findings": [[finding.rule, finding.step, finding.line] for finding in run.findings],
        "counts": [len(run.backwards), len(run.steps)],
    }
    Path(report).write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # to take torch apart would cost as much again
