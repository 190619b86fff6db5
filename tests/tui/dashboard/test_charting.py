import math
import subprocess
import sys

import pytest

from tui.dashboard.charting.braille import rasterize
from tui.dashboard.charting.chart import Chart, Look, Point, Trace, legend
from tui.dashboard.charting.scale import Scale, step_ticks
from tui.text import byte_size

FUZZ = """
import math, random, resource
from tui.dashboard.charting.chart import Chart, Look, Point, Trace
from tui.dashboard.spans import width_of

resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
rng = random.Random(0)
ODD = [math.nan, math.inf, -math.inf, 0.0, -1.0, 5e-324, 1.7976931348623157e308, -1.7e308]
value = lambda: rng.choice(ODD) if rng.random() < 0.3 else rng.uniform(-1, 5)
for case in range(300):
    traces = [
        Trace("t", [Point(rng.uniform(-1e9, 1e9) if rng.random() < 0.1 else step,
                          value(), value(), value(), rng.random() < 0.1)
                    for step in range(rng.randrange(12))], index, limit=rng.random() < 0.2)
        for index in range(rng.randrange(3))
    ]
    look = Look(0, rng.randrange(12), log=rng.random() < 0.5, smooth=rng.random() < 0.5)
    width, height = rng.randint(1, 40), rng.randint(1, 14)
    chart = Chart(traces, look, width, height)
    assert [width_of(line) for line in [*chart.lines(3), chart.axis()]] == [width] * (height + 1)
print("survived")
"""


def trace(values, **options):
    points = [Point(step, v, v, v, not math.isfinite(v)) for step, v in enumerate(values)]
    return Trace("loss", points, **options)


def plain(lines):
    return ["".join(text for text, _ in line) for line in lines]


def drawn(values, width=30, height=5, **look):
    return plain(Chart([trace(values)], Look(0, len(values) - 1, **look), width, height).lines())


def test_no_numbers_can_abort_the_process_or_exhaust_its_memory():
    done = subprocess.run([sys.executable, "-c", FUZZ], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "survived\n"), done.stderr


@pytest.mark.parametrize("dot", [(math.nan, 0), (0, math.inf), (-1, 0), (4, 0), (0, 10**12)])
def test_a_dot_off_the_canvas_never_reaches_plotext(dot):
    with pytest.raises(ValueError, match="outside"):
        rasterize((((0, 0), dot),), 2, 1)


def test_dots_land_where_asked_and_strokes_stay_apart():
    assert rasterize((((0, 0),), ((5, 7),)), 3, 2) == ("  ⠈", "⡀  ")
    assert rasterize((((0, 0), (5, 0)),), 3, 1) == ("⣀⣀⣀",)


@pytest.mark.parametrize("smooth", [False, True])
def test_a_spike_reaches_the_top_row(smooth):
    values = [1.0] * 500
    values[250] = 90.0
    top = drawn(values, smooth=smooth)[0]
    assert top.startswith("90 ")
    assert [x for x, glyph in enumerate(top[3:]) if glyph != " "] == [13]


def test_rounding_noise_is_drawn_flat():
    rows = drawn([0.4999998, 0.4999991, 0.4999996, 0.4999993])
    assert [row[:3] for row in rows if row.strip()] == ["0.5"]


def test_smoothing_flattens_noise():
    noisy = trace([float(step % 2) for step in range(60)])
    rows = Chart([noisy], Look(0, 59, smooth=True), 32, 9).lines()
    assert [y for y, row in enumerate(rows) if row[-1][1] == "series-0"] in ([3, 4], [3, 4, 5])


def test_a_non_finite_point_is_marked_and_breaks_the_line():
    rows = drawn([1.0, 1.0, math.nan, 1.0, 1.0], width=22)
    column = rows[0].index("✕")
    assert all(row[column] == " " for row in rows[1:])


def test_a_log_scale_labels_decades_and_keeps_a_row_for_zero():
    rows = drawn([1e-8, 1e-4, 1.0, 0.0], log=True, height=5)
    assert [row[:4].strip() for row in rows] == ["1", "", "", "1e-8", "0"]


def test_sizes_that_are_close_get_labels_that_differ():
    labels = Scale([40 * 2**30, 40 * 2**30 + 2**23], 12, log=False).labels(byte_size)
    assert len(set(labels.values())) == len(labels) > 2 and labels[11] == "40 GiB"


def test_overlaid_traces_differ_without_colour():
    traces = [trace([1.0, 2.0, 3.0, 4.0]), trace([1.0, 2.0, 3.0, 4.0], colour=1)]
    picture = "".join(plain(Chart(traces, Look(0, 3), 30, 5).lines()))
    assert "●" in picture and "■" in picture


def test_a_legend_gives_up_values_before_names():
    entries = [
        (Trace("accumulated", []), ("0.5", "")),
        (Trace("full batch", [], colour=1), ("0.7", "")),
    ]
    assert plain(legend(entries, 40, 1)) == ["● accumulated 0.5  ■ full batch 0.7"]
    assert plain(legend(entries, 27, 1)) == ["● accumulated ■ full batch"]
    assert len(legend(entries, 4, 5)) == 2


def test_ticks_are_round_steps_inside_the_window():
    assert list(step_ticks(37, 412, 4)) == [100, 200, 300, 400]
    assert list(step_ticks(0, 1, 4)) == [0, 1]
