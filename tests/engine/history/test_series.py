import math
import random

import pytest

from engine.history import SeriesKey, charts, series
from engine.records.loop import Backward, DeviceMemory, Logged, ManualUpdate, SkippedStep
from engine.records.updates import Twin
from tests.support.runs import history_of, run, step_records

LOSS = SeriesKey("loss", 0, 0)


@pytest.fixture
def small_series(monkeypatch):
    monkeypatch.setattr(series, "RECENT_POINTS", 16)
    monkeypatch.setattr(series, "OLD_BUCKETS", 32)


@pytest.mark.parametrize("seed", range(5))
def test_buckets_hold_the_true_extremes_mean_and_marks(small_series, seed):
    rng = random.Random(seed)
    values = [rng.gauss(0, 1) ** 9 for _ in range(3_000)]
    for step in rng.sample(range(3_000), 6):
        values[step] = rng.choice([math.nan, math.inf, -math.inf])
    history = history_of(Logged(step=s, values={"x": v}) for s, v in enumerate(values))
    for _ in range(20):
        columns, (first, last) = rng.randint(2, 90), sorted(rng.sample(range(3_000), 2))
        buckets = history.buckets(SeriesKey("log", name="x"), columns, first, last)
        assert len(buckets) <= columns
        assert buckets[0].first <= first and buckets[-1].last >= last
        assert [b.first for b in buckets[1:]] == [b.last + 1 for b in buckets[:-1]]
        for bucket in buckets:
            steps = range(bucket.first, bucket.last + 1)
            finite = [values[s] for s in steps if math.isfinite(values[s])]
            bad = [(s, str(values[s])) for s in steps if not math.isfinite(values[s])]
            assert bucket[2:4] == (min(finite, default=None), max(finite, default=None))
            assert not finite or bucket.mean == pytest.approx(sum(finite) / len(finite))
            mark = bucket.non_finite
            assert ([(mark.step, str(mark.value))] if mark else []) == bad[:1]


def test_a_value_says_which_step_it_is_from(small_series):
    history = history_of(run(1_000))
    assert history.value(LOSS) == (999, 1 / 1_000)
    assert history.value(LOSS, 990) == (990, 1 / 991)
    old = history.value(LOSS, 500)
    assert 400 < old.step <= 500 and old.value == 1 / (old.step + 1)


def test_a_missing_value_is_no_point():
    history = history_of(run(3, changes={1: {"loss": None}}))
    assert [bucket.first for bucket in history.buckets(LOSS, 10)] == [0, 2]


def test_a_script_with_no_optimizer_is_charted_from_its_backwards():
    backward = Backward(step=0, microbatch=0, loss=2.0, grad_norm=3.0, saved_bytes=4)
    history = history_of([backward, ManualUpdate(step=0, delta_norm=5.0)])
    values = {key.metric: history.value(key).value for key in history.series()}
    assert values == {"loss": 2, "grad_norm": 3, "saved_bytes": 4, "delta_norm": 5}
    history.feed(step_records(0)[1])
    assert history.series("loss") == [LOSS]


@pytest.mark.parametrize(("loss_scale", "marked"), [(None, True), (1024.0, False)])
def test_a_bad_gradient_is_marked_before_any_update_unless_a_scaler_absorbs_it(loss_scale, marked):
    history = history_of(run(2, end=None))
    fields = {"microbatch": 0, "loss": 1.0, "saved_bytes": 1, "tracks": [0]}
    history.feed(Backward(step=2, grad_norm=math.inf, loss_scale=loss_scale, **fields))
    assert bool(history.buckets(SeriesKey("grad_norm", 0, 0), 10)[-1].non_finite) == marked


def test_the_other_series():
    history = history_of(
        [
            SkippedStep(step=1, track=0, loss_scale=8.0),
            DeviceMemory(step=1, device="cuda:0", allocated_bytes=1, peak_bytes=2),
            Twin(name="a", step=1, max_abs_diff=3.0, tolerance=4.0),
            Twin(name="b", step=90, track_step=40, max_abs_diff=5.0, declared=False),
        ]
    )
    assert {key.metric: history.value(key) for key in history.series()} == {
        "skipped": (1, 8),
        "loss_scale": (1, 8),
        "allocated_bytes": (1, 1),
        "peak_bytes": (1, 2),
        "twin": (1, 3),
        "twin_tolerance": (1, 4),
        "paired_twin": (40, 5),
    }


def test_a_sweep_charts_its_latest_tracks_and_says_so():
    history = history_of(step_records(n, track=n)[1] for n in range(500))
    assert [key.track for key in history.series("loss")] == [*range(500 - charts.MAX_A_METRIC, 500)]
    assert "too many series" in history.notices()[0]


def test_a_flood_of_logged_names_keeps_the_first():
    history = history_of([Logged(step=0, values={f"n{i}": 1.0 for i in range(100_000)})])
    assert len(history.series("log")) == charts.MAX_LOGGED_NAMES
    assert history.series("log")[0].name == "n0" and "log" in history.notices()[0]
