"""A NaN's origin is found on a GPU as it is on the CPU."""

import pytest

from tests.support.origins import SCRIPTS, non_finite, origin_of


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_the_origin_is_right(script, ported, forked):
    origin, run = origin_of(script), forked.watched(ported(script))
    assert run.failures == [] and non_finite(run), run.stderr
    (finding,) = non_finite(run)
    if finding.certainty == "unknown":
        assert origin.needs_trace and finding.step == origin.step
        run = forked.watched(ported(script), flags=["--trace-step", str(origin.step)])
        (finding,) = non_finite(run)
    assert origin.mismatch(finding) is None
