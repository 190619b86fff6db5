import pytest
import torch

from tests.support import healthy_loops, unusual_loops
from tests.support.watching import watching

LOOPS = [*healthy_loops.LOOPS, *unusual_loops.LOOPS]


def outcome(loop):
    torch.manual_seed(0)
    return [*loop().state_dict().values(), torch.get_rng_state()]


@pytest.mark.parametrize("lagged", [False, True], ids=["cpu", "lagged"])
@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_stays_quiet_and_changes_nothing(loop, lagged):
    expected = outcome(loop)
    with watching(lagged=lagged) as run:
        seen = outcome(loop)
    assert [finding.message for finding in run.findings] == []
    assert run.backwards or run.steps
    assert all(map(torch.equal, seen, expected))
