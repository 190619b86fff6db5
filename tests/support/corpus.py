"""The scripts in tests/corpus are model-written, and their cases.json is model-labelled."""

import json
from pathlib import Path

import pytest

from tests.support.processes import thorough

CORPUS = Path(__file__).parent.parent / "corpus"
CASES = json.loads((CORPUS / "cases.json").read_text())
# Each takes from 4 to 25 seconds, and `make test` has another script of its kind.
SLOW = {
    "faults/ddp_clip_on_one_rank.py",
    "harmless/compiled_step_with_its_optimizer.py",
    "harmless/hash_seed_of_children.py",
    "harmless/rnn_graph_in_a_reference_cycle.py",
    "harmless/rnn_graph_retained.py",
    "harmless/rnn_loss_rebound_each_step.py",
    "harmless/rnn_losses_kept_in_a_list.py",
    "harmless/rnn_state_outlives_the_loss.py",
    "healthy/ddp_no_sync_accumulation.py",
    "healthy/fsdp2_fully_shard.py",
}


def cases(wanted):
    """Parametrizes a test with each case for which `wanted` is true."""
    chosen = [case for case in CASES if wanted(case)]
    assert chosen
    marked = [thorough(case) if case["script"] in SLOW else case for case in chosen]
    return pytest.mark.parametrize("case", marked, ids=[case["script"] for case in chosen])
