"""A number that was carried over from an earlier pass says so."""

from engine.records.loop import Backward
from tests.support.dashboard import FakeRun, watching


async def test_estimated_saved_bytes_are_marked():
    run = FakeRun(3)
    async with watching(run) as user:
        await user.sees("saved bytes  4 KiB")
        sizes = {"saved_bytes": 4096, "saved_estimated": True}
        run.feed(Backward(step=3, microbatch=0, loss=1.0, grad_norm=1.0, tracks=[0], **sizes))
        await user.sees("saved bytes  ~4 KiB")
