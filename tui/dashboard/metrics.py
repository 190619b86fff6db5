"""Which charts a run has, and the traces of each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from engine.conditions import NAMES
from engine.history import Bucket, History, SeriesKey
from engine.records import RECORD_TYPES
from engine.records.base import Metric, StepRecord
from engine.records.evaluations import TRAINING_SPLIT
from engine.records.loop import BEFORE_CLIP, DELTA_NORM, GRAD_NORM, LOSS, LOSS_SCALE, SAVED_BYTES

from ..text import byte_size, clipped_from, number
from .charting.chart import Point, Trace
from .view import View

MAX_TRACES = 8  # one for each symbol
# The charts that follow the main four. Those of any other metric come last.
ORDER = ("loss_scale", "log", "lr", "twin", "allocated_bytes", "step_s", "weight_norm")
ROUTINE_ENDINGS = ("_runtime", "_per_second", "total_flos")
SHOW_SKIPS = (LOSS, GRAD_NORM, DELTA_NORM, LOSS_SCALE)
_DECLARED = [kind.METRICS for kind in RECORD_TYPES if issubclass(kind, StepRecord)]
_STAGES = {GRAD_NORM.key: "as given", BEFORE_CLIP.key: "before clip"}
_LEGENDS = {metric.key: metric.legend for metrics in _DECLARED for metric in metrics}


@dataclass(frozen=True)
class Subject:
    """What one chart is about."""

    title: str
    metrics: tuple[str, ...]
    name: str | None = None  # of a logged value or a pair of twins
    text: Callable[[float, int], str] = number
    log: bool = False  # until the user says otherwise
    shows_skips: bool = False

    @property
    def has_own_axis(self) -> bool:
        """Twins that were paired unasked are charted by `track_step`, not by step."""
        return "paired_twin" in self.metrics


def _subject(metrics: Sequence[Metric], name: str = "") -> Subject:
    first = metrics[0]
    # A script's own "loss" may be a mean over many steps, or leave a term out.
    is_namesake = first.key == "log" and name in NAMES
    return Subject(
        title="logged " * is_namesake + first.title.format(name=name),
        metrics=tuple(metric.key for metric in metrics),
        name=name if "{name}" in first.title else None,
        text=byte_size if first.unit == "bytes" else number,
        log=first.log_scale,
        shows_skips=first in SHOW_SKIPS,
    )


def _charts() -> dict[str, list[Metric]]:
    """The metrics of each chart, by the key of the first, in the order in which they are shown."""
    charts: dict[str, list[Metric]] = {key: [] for key in ORDER}
    for metrics in _DECLARED:
        for title in dict.fromkeys(metric.title for metric in metrics if metric.title):
            sharing = [metric for metric in metrics if metric.title == title]
            charts[sharing[0].key] = sharing
    return charts


MAIN = tuple(_subject([metric]) for metric in (LOSS, GRAD_NORM, SAVED_BYTES, DELTA_NORM))
_CHARTS = _charts()


def twin_subject(name: str, declared: bool) -> Subject:
    metrics = ("twin", "twin_tolerance") if declared else ("paired_twin",)
    return Subject(name, metrics, name, log=True)


def subjects(view: View) -> list[Subject]:
    """The main four, then whatever else the run has measured."""
    names: dict[str, dict[str, None]] = {metric: {} for metric in _CHARTS}
    for history, _ in _runs(view):
        for key in history.series():
            if key.metric in names:
                names[key.metric][key.name] = None
    more = (_subject(_CHARTS[metric], name) for metric in names for name in names[metric])
    return list(dict.fromkeys((*MAIN, *sorted(more, key=_is_routine))))


def _is_routine(subject: Subject) -> bool:
    """A logged value that repeats one of ours, or that a trainer adds by itself, comes last."""
    name = (subject.name or "") if "log" in subject.metrics else ""
    return name in (*NAMES, "epoch") or name.endswith(ROUTINE_ENDINGS)


@dataclass(frozen=True)
class Series:
    history: History
    key: SeriesKey
    name: str
    colour: int
    is_evaluation: bool = False

    def trace(self, columns: int, first: int | None, last: int | None) -> Trace:
        buckets = self.history.buckets(self.key, columns, first, last)
        limit = self.key.metric == "twin_tolerance"
        points = list(map(_point, buckets))
        if self.key.metric == "saved_bytes":  # of a step's microbatches, the largest is what counts
            steps = groupby(points, lambda point: point.step)
            peaks = ((step, max(point.high for point in run)) for step, run in steps)
            points = [Point(step, peak, peak, peak) for step, peak in peaks]
        return Trace(self.name, points, self.colour, limit, self.is_evaluation)


def _runs(view: View) -> list[tuple[History, str]]:
    if view.overlay is None:
        return [(view.history, "")]
    return list(zip((view.history, view.overlay), view.labels, strict=True))


def _keys(view: View, history: History, metric: str, name: str | None) -> list[SeriesKey]:
    def wanted(key: SeriesKey) -> bool:
        others = key.name.split(",") if key.metric == "saved_bytes" else ()
        on_track = view.track is None or key.track in (None, view.track)
        return (on_track or str(view.track) in others) and name in (None, key.name)

    return list(filter(wanted, history.series(metric, view.rank)))


def _drawn_for(history: History, key: SeriesKey) -> list[SeriesKey]:
    """A clipped norm is a flat line, so the norm before the clip takes its place. If only a part
    of the run was clipped, both are drawn."""
    before = key._replace(metric=BEFORE_CLIP.key)
    span = history.span(before) if key.metric == GRAD_NORM.key else None
    if span is None:
        return [key]
    return [before] if span == history.span(key) else [key, before]


def clipped_to(series: Series, step: int | None) -> str | None:
    """What the optimizer got, if this is a norm that a clip has changed on that step."""
    key, history = series.key, series.history
    if key.metric != BEFORE_CLIP.key or not (before := history.value(key, step)):
        return None
    after = history.value(key._replace(metric=GRAD_NORM.key), before.step)
    return number(after.value) if after and clipped_from(before.value, after.value) else None


def series_of(view: View, subject: Subject) -> tuple[list[Series], int]:
    """Those to draw, and how many more there are."""
    found = [
        (history, run, drawn)
        for history, run in _runs(view)
        for metric in subject.metrics
        for key in _keys(view, history, metric, subject.name)
        for drawn in _drawn_for(history, key)
    ]
    limits = [entry for entry in found if entry[2].metric == "twin_tolerance"]
    data = [entry for entry in found if entry[2].metric != "twin_tolerance"]
    left_out = max(len(data) - MAX_TRACES, 0)
    if left_out:  # ranks with a finding first, then the tracks that stepped last
        ages = {step.track: step.step for step in view.history.steps(view.cursor, view.table_rank)}
        suspects = {finding.rank for finding in view.findings}
        keys = sorted({key for _, _, key in data}, key=_order)
        keys.sort(key=lambda key: (key.rank not in suspects, -ages.get(key.track or 0, -1)))
        kept = set(keys[: MAX_TRACES // len(_runs(view))])
        left_out = len(data) - len(data := [entry for entry in data if entry[2] in kept])
    data.sort(key=lambda entry: _order(entry[2]))
    several_ranks = len({key.rank for _, _, key in data}) > 1
    labels = [_label(history, key, subject) for history, _, key in data]
    alone = len(set(labels)) == 1 and len(data) > 1
    has_both_stages = _STAGES.keys() <= {key.metric for _, _, key in data}
    series = []
    for colour, ((history, run, key), label) in enumerate(zip(data, labels, strict=True)):
        stage = _STAGES.get(key.metric, "") if has_both_stages else ""
        parts = ("" if alone else label, stage, f"rank {key.rank}" if several_ranks else "", run)
        series.append(Series(history, key, " ".join(filter(None, parts)), colour))
    series += [Series(history, key, "tolerance", 0) for history, _, key in limits[:1]]
    return series, left_out


def with_evaluations(view: View, series: list[Series]) -> tuple[list[Series], int]:
    """The training losses, then the evaluations' on one rank, and how many more there are."""
    found = []
    for history, run in _runs(view):
        keys = history.evaluation_losses(view.rank)
        found += [(history, run, key) for key in keys if key.rank == keys[0].rank]
    found.sort(key=lambda entry: entry[2].name == TRAINING_SPLIT)  # a short legend keeps the rest
    if found and len(series) == 1:
        series = [replace(series[0], name="train")]
    room = MAX_TRACES - len(series)
    for history, run, key in found[:room]:
        name = f"{_split(key.name)} {run}".strip()
        series = [*series, Series(history, key, name, len(series), is_evaluation=True)]
    return series, len(found[room:])


def _split(name: str) -> str:
    if name == TRAINING_SPLIT:
        return "eval on train"
    return f"eval {name}" if name.isdecimal() else name or "eval"


def _order(key: SeriesKey) -> tuple[int, int]:
    return -1 if key.track is None else key.track, key.rank


def _label(history: History, key: SeriesKey, subject: Subject) -> str:
    if legend := _LEGENDS[key.metric]:
        return legend.format(name=key.name)
    label = history.label(key)
    if key.metric == "lr" and label.endswith(f" {key.name}"):  # a group with no name of its own
        return f"{label.removesuffix(key.name)}group {key.name}"
    return label or ("no optimizer" if subject in MAIN else subject.title)


def skipped_steps(view: View, columns: int, first: int, last: int) -> list[float]:
    keys = _keys(view, view.history, "skipped", None)[:MAX_TRACES]
    return [b.first for key in keys for b in view.history.buckets(key, columns, first, last)]


def spike_steps(view: View, subject: Subject, first: int, last: int) -> list[int]:
    return [
        spike.step
        for spike in view.history.spikes()
        if spike.of in subject.metrics
        and first <= spike.step <= last
        and view.rank in (None, spike.rank)
        and (spike.track is None or view.track in (None, spike.track))
    ]


def is_approximate(view: View, series: Series) -> str:
    """The sign to put before its value: "~" for an estimate, "≥" for a lower bound."""
    key, history = series.key, series.history
    if key.metric == "delta_norm" and key.track is not None:
        steps = history.steps(view.cursor, key.rank)
        return "~" * any(step.track == key.track and step.delta_estimated for step in steps)
    if key.metric == "delta_norm":
        rows = history.parameters(view.cursor, key.rank)
        return "~" * any(row.track is None and row.estimated for row in rows)
    if key.metric == "saved_bytes":
        saved = history.saved_tensors(view.cursor, key.rank)
        if any(s.blind_spots and key.track in (None, *s.tracks) for s in saved):
            return "≥"
        state = history.state(key.rank)
        if view.cursor not in (None, state.step):  # which past steps were estimates is not kept
            return "~" * state.estimates_saved_bytes
        backwards = history.microbatches(key.rank)
        return "~" * any(b.saved_estimated and key.track in (None, *b.tracks) for b in backwards)
    return "~" * (key.metric == "paired_twin")


def _point(bucket: Bucket) -> Point:
    low, high, mean = (math.nan if v is None else v for v in (bucket.low, bucket.high, bucket.mean))
    step = bucket.non_finite.step if bucket.non_finite else (bucket.first + bucket.last) / 2
    return Point(step, low, high, mean, bucket.non_finite is not None)
