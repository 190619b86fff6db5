import pytest
import torch

from tests.support import healthy_loops, unusual_loops
from tests.support.watching import watching

LOOPS = [*healthy_loops.LOOPS, *unusual_loops.LOOPS]


def outcome(loop):
    torch.manual_seed(0)
    return [*loop().state_dict().values(), torch.get_rng_state()]


@pytest.mark.parametrize("batched", [False, True], ids=["cpu", "batched"])
@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_stays_quiet_and_changes_nothing(loop, batched):
    expected = outcome(loop)
    with watching(batched=batched) as run:
        seen = outcome(loop)
    assert [finding.message for finding in run.findings] == []
    assert run.backwards or run.steps
    assert all(map(torch.equal, seen, expected))
