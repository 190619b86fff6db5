"""The scripts in tests/corpus are model-written, and their cases.json is model-labelled."""

import json
from pathlib import Path

import pytest

CORPUS = Path(__file__).parent.parent / "corpus"
CASES = json.loads((CORPUS / "cases.json").read_text())


def cases(wanted):
    """Parametrizes a test with each case for which `wanted` is true."""
    chosen = [case for case in CASES if wanted(case)]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=[case["script"] for case in chosen])
