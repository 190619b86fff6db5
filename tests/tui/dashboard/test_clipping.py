"""The gradient chart of a run that clips."""

import pytest

from tests.support.dashboard import FakeRun, watching


@pytest.mark.parametrize(
    ("size", "title"), [((80, 24), "norm  568 → 1"), ((140, 40), "norm  568, clipped to 1")]
)
async def test_it_has_the_norm_before_the_clip_and_says_what_was_left(size, title):
    run = FakeRun()
    for before in (0.5, 40.0, 568.0):
        run.train(1, grad_norm=min(before, 1.0), grad_norm_before_clip=before)
    async with watching(run, size) as user:
        await user.sees(title)
        run.train(1, grad_norm=0.75, grad_norm_before_clip=0.75)
        await user.sees("gradient norm  0.75 ─")


async def test_a_run_that_clips_only_later_has_both_lines():
    run = FakeRun(5)
    run.train(5, grad_norm=1.0, grad_norm_before_clip=9.0)
    async with watching(run, (140, 40)) as user:
        await user.sees("as given", "before clip")
