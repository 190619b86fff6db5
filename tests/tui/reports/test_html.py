"""`tui export --to html` on made-up recordings."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import fromstring

import pytest
from click.testing import CliRunner

from engine.records.evaluations import EvaluationPass
from engine.records.gates import GateResult
from engine.records.layers import Layers
from engine.records.loop import Logged, SkippedStep
from engine.records.run import UNWATCHED, Output, Source, Unchecked
from tests.support.runs import END, START, definitions, finding, run, write
from tests.support.sample_records import SETUP, SPIKE
from tui.cli import cli
from tui.reports.exports.html import charts, drawing

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format1.tui"
MARKUP = '</title></svg><script src="//x">&\'{{7*7}}\x1b[31m\x07\u202e'
AS_TEXT = '</title></svg><script src="//x">&\'{{7*7}}\\x07\\u202e'


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported(path):
    """The page's tree. It is read as XML, so that a tag out of place is an error."""
    arguments = ["export", str(path), "--to", "html", "-o", "page.html"]
    assert CliRunner().invoke(cli, arguments, catch_exceptions=False).exit_code == 0
    source = Path("page.html").read_text(encoding="utf-8").removeprefix("<!doctype html>")
    return fromstring(re.sub(r"(<meta [^>]*)>", r"\1/>", source).replace(" open>", ' open="">'))


def page_of(records):
    return exported(write(Path("a.tui"), records))


def words(element, path="."):
    return " ".join(" ".join(element.find(path).itertext()).split())


def section(page, name):
    return page.find(f".//section[@id='{name}']")


def chart(page, title):
    return next(one for one in page.iter("figure") if one.find("figcaption").text.strip() == title)


def tips(figure, kind):
    return [tip.text for tip in figure.findall(f".//g[@class='{kind}']/circle/title")]


def path_of(figure, classes):
    paths = figure.findall(f".//g[@class='{classes}']/path")
    pairs = re.findall(r"[ML] (\S+) (\S+)", " ".join(path.get("d") for path in paths))
    return [(float(x), float(y)) for x, y in pairs]


def layers(names, step=0):
    count = len(names)
    shares = {"zero_share": [0.25] * count, "saturated_share": [None] * count}
    sizes = {"rms": [0.5] * count, "abs_max": [3.0] * count, "grad_rms": [2e-4] * count}
    return Layers(step=step, names=names, **shares, **sizes)


def test_a_logged_evaluation_loss_is_drawn_over_the_training_loss():
    page = page_of(run(20, extra={12: [Logged(step=12, values={"eval_loss": 0.75})]}))
    assert words(chart(page, "loss"), "ul").startswith("train 0.05 eval_loss 0.75")


def test_the_page_tells_the_whole_run():
    fault = {"file": "/project/train.py", "line": 3, "evidence": ["x is 0"], "remedy": "Add 1."}
    extra = [
        finding(id=1, rule="zero-lr", severity="warning", step=2),
        finding(id=2, step=12, **fault),
        finding(id=3, rule="stale-gradient", withdrawn=True),
        Source(file="/project/train.py", text="\nx = 0\ny = log(x)\n"),
        *(SETUP, SPIKE, layers(["embed", "blocks.2.attn"], 12)),
        EvaluationPass(step=12, batches=2, loss=0.75, name="val"),
        SkippedStep(step=12, track=0, loss_scale=1024.0),
        Logged(step=12, values={"accuracy": 0.5}),
        Unchecked(key="compiled", text="the compiled block"),
    ]
    later = [Logged(step=13, values={"accuracy": 0.25})]
    page = page_of(run(20, changes={15: {"loss": math.nan}}, extra={12: extra, 13: later}))
    assert words(page, ".//h1") == "1 error, 1 warning"
    error, warning = page.iter("details")
    assert words(error) == (
        "error non-finite at step 12, train.py:3 NaN x is 0 2 x = 0 3 y = log(x) What to do. Add 1."
    )
    assert words(error, ".//div[@class='at']") == "3 y = log(x)"
    assert "zero-lr" in words(warning)
    loss = chart(page, "loss")
    assert words(loss, "ul").startswith("train 0.05 eval val 0.75")
    assert tips(loss, "spike") == ["step 12: loss 6.91, usually 2.1"]
    assert tips(loss, "non-finite") == ["step 15: NaN"]
    assert tips(loss, "skipped") == ["step 12 was skipped"]
    assert tips(chart(page, "gradient norm"), "spike") == []
    assert "samples 4811 and 90212; layer blocks.2.attn jumped first" in words(
        section(page, "spikes")
    )
    assert "accuracy 0.25 0.25 0.5" in words(section(page, "logged"))
    assert "attn jumped first at step 12 0.5 3 25% – 2e-4" in words(section(page, "layers"))
    assert "model: 2.01M weights, 0.40% trainable" in words(section(page, "setup"))
    assert "the compiled block" in words(section(page, "unchecked"))


@pytest.mark.parametrize(
    ("records", "tone", "headline"),
    [
        (run(2), "good", "no findings"),
        (run(0), "warning", "no training seen"),
        (run(2, extra={0: [Unchecked(key=UNWATCHED, text="x")]}), "warning", "not watched in full"),
        (run(2, end=replace(END, status="failed")), "error", "the script failed; no findings"),
        (run(2, end=None), "warning", "no findings in an incomplete recording"),
    ],
)
def test_only_a_run_that_was_seen_in_full_looks_good(records, tone, headline):
    header = page_of(records).find(".//header")
    assert (header.get("class"), words(header, "h1")) == (f"card {tone}", headline)


def test_the_runs_text_stays_text_and_nothing_is_loaded():
    texts = dict.fromkeys(("rule", "message", "remedy", "file", "test"), MARKUP)
    page = page_of(
        [
            replace(START, argv=[MARKUP], command=[MARKUP], ignores=[MARKUP]),
            *list(run(2, end=None))[1:],
            *definitions(track=MARKUP, device=MARKUP),
            finding(**texts, line=1, evidence=[MARKUP], subjects=[MARKUP]),
            Source(file=MARKUP, text=MARKUP),
            *(replace(SETUP, model=MARKUP), replace(SPIKE, layer=MARKUP), layers([MARKUP])),
            EvaluationPass(step=1, batches=1, loss=1.0, name=MARKUP),
            Logged(step=1, values={MARKUP: 1.0}),
            *(Unchecked(key="x", text=MARKUP), Output(text=MARKUP + "\n")),
            replace(END, status="failed", message=MARKUP),
        ]
    )
    assert [AS_TEXT in words(one) for one in page.iter("section")] == [True] * 8
    assert not {"script", "link", "img"} & {element.tag for element in page.iter()}
    assert {link.get("href")[0] for link in page.iter("a")} == {"#"}
    assert not re.search(r"url\(|@import", words(page, ".//style"))
    assert page.find(".//meta[@http-equiv]").get("content").startswith("default-src 'none';")


def test_points_stand_where_the_axis_says():
    losses = {step: {"loss": loss} for step, loss in enumerate([1e3, 10.0, 1.0, 0.1, 0.1])}
    page = page_of(run(5, changes=losses))
    loss = chart(page, "loss")
    ticks = loss.findall(".//g[@class='axis left']/g/text")
    heights = {tick.text: float(tick.get("y")) for tick in ticks}
    assert "log scale" in words(loss)
    assert path_of(loss, "line c0") == [
        (step * drawing.WIDTH / 4, heights[label])
        for step, label in enumerate(["1000", "10", "1", "0.1", "0.1"])
    ]
    assert "log scale" not in words(chart(page, "learning rate"))


@pytest.mark.parametrize(
    "losses", [(0.0, 0.0), (-1.7e308, 1.7e308), (5e-324, 1e-323), (math.nan, math.inf), (-2, -2)]
)
def test_extreme_values_stay_inside_the_chart(losses):
    page = page_of(run(2, changes={step: {"loss": loss} for step, loss in enumerate(losses)}))
    points = path_of(chart(page, "loss"), "line c0")
    assert len(points) == sum(map(math.isfinite, losses))
    assert all(0 <= y <= drawing.HEIGHT for _, y in points)


def test_a_long_run_is_drawn_from_buckets_that_keep_its_peak():
    page = page_of(
        run(9_000, params=0, changes={2_000: {"loss": -60.0}, 3_000: {"loss": math.inf}})
    )
    loss = chart(page, "loss")
    assert len(path_of(loss, "line c0")) <= charts.MAX_COLUMNS
    x, y = max(path_of(loss, "band c0"), key=lambda point: point[1])
    assert (x, y) == (pytest.approx(drawing.WIDTH * 2 / 9, abs=1), drawing.HEIGHT)
    assert tips(loss, "non-finite") == ["step 3000: Inf"]


def test_thousands_of_everything_fit_in_2_mb_and_the_rest_is_counted():
    wide = '"' * 150  # each takes five bytes on the page
    names = [f"{number}{wide}" for number in range(2_000)]
    extra = [finding(id=n, message=wide * 20, evidence=[wide] * 3) for n in range(2_000)]
    extra += [finding(id=2_000, rule="dead-units", severity="warning", subjects=names[900:901])]
    extra += [replace(SPIKE, step=step, layer=wide) for step in range(1_000)]
    extra += [Unchecked(key=name, text=name) for name in names]
    extra += [replace(SETUP, model=name) for name in names[:100]]
    extra += [layers(names), Logged(step=0, values=dict.fromkeys(names, 1.0))]
    page = page_of(run(2, extra={0: extra}))
    assert Path("page.html").stat().st_size < 2_000_000
    assert words(page, ".//h1") == "2,000 errors, 1 warning"
    shown = list(page.iter("details"))
    assert any("dead-units" in words(one) for one in shown)
    assert f"{2_001 - len(shown):,} more did not fit" in words(section(page, "findings"))
    for name in ("spikes", "logged", "layers", "setup", "unchecked"):
        assert "more did not fit" in words(section(page, name))
    assert "900" + wide + " dead-units" in words(section(page, "layers"))


def test_old_and_cut_recordings():
    assert path_of(chart(exported(FIXTURE), "loss"), "line c0")
    path = write(Path("a.tui"), run(100, noisy=True))
    os.truncate(path, path.stat().st_size // 2)
    header = words(exported(path), ".//header")
    assert "end is not known; it reached step" in header and "a.tui is cut short" in header


def test_a_folder_of_ranks_shares_its_charts_and_tells_of_a_missing_one():
    for rank in (0, 1):
        write(Path(f"job/{rank}.tui"), run(3, rank=rank), job="j", rank=rank, world_size=3)
    page = exported("job")
    assert words(chart(page, "loss"), "ul") == "rank 0 0.333 rank 1 0.333"
    assert "Ranks with no recording here: 1 of 3" in words(page, ".//header")
    assert "incomplete" in words(page, ".//h1")


def test_a_failed_gate_is_in_the_verdict():
    gate = {"kind": "expect", "condition": "loss < 0.01", "message": "did not hold in the end"}
    page = page_of(run(20, extra={3: [GateResult(status="failed", **gate)]}))
    assert words(page, ".//h1") == "1 failed gate"
    assert words(section(page, "gates"), ".//tr") == (
        "failed expect 'loss < 0.01' did not hold in the end"
    )
