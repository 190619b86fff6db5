"""The Time pane."""

from tests.support.dashboard import FakeRun, watching


async def test_each_phase_has_its_usual_time_and_its_share():
    run = FakeRun()
    times = {"forward_s": 0.010, "backward_s": 0.020, "optimizer_s": 0.005}
    run.train(1, data_s=9.0, **times)  # the workers start
    run.train(20, data_s=0.060, step_s=0.100, **times)
    run.halt()
    async with watching(run) as user:
        await user.press("T")
        await user.sees("60 ms   60%", "20 ms   20%", "5 ms    5%", "It waits for data")
