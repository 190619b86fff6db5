"""Which charts the page has, and what each of them shows."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from engine.history import Bucket, History, SeriesKey
from engine.records import RECORD_TYPES
from engine.records.base import StepRecord
from engine.records.evaluations import EVALUATION_LOSS, TRAINING_SPLIT
from engine.records.loop import BEFORE_CLIP, DELTA_NORM, GRAD_NORM, LOSS, PHASES
from engine.records.run import Finding
from engine.records.spikes import Spike

MAX_TRACES = 8  # one for each colour
MAX_COLUMNS = 400  # buckets in a trace: about one for each pixel
COLUMNS_A_CHART = 1_200  # over all of its traces
METRICS = {
    metric.key: metric
    for kind in RECORD_TYPES
    if issubclass(kind, StepRecord)
    for metric in kind.METRICS
}
# The charts of metrics that declare none, or whose title would be a bare name.
TITLES = {
    BEFORE_CLIP.key: GRAD_NORM.title,
    **{phase.key: "seconds in each phase" for phase in PHASES},
    "twin": "twins: {name}",
    "twin_tolerance": "twins: {name}",
}
FIRST: tuple[str, ...] = (LOSS.key, GRAD_NORM.key, "lr", DELTA_NORM.key, "weight_norm", "step_s")
FIRST += tuple(phase.key for phase in PHASES)
_LEGENDS = {BEFORE_CLIP.key: "before clip", "twin_tolerance": "tolerance"}


class Trace(NamedTuple):
    name: str
    buckets: list[Bucket]
    last: float | None
    is_evaluation: bool


@dataclass(frozen=True)
class Chart:
    title: str
    traces: list[Trace]
    left_out: int  # traces
    steps: tuple[int, int]
    spikes: list[Spike]
    findings: list[Finding]
    skipped: list[int]  # steps that a loss scaler left out
    is_bytes: bool
    prefers_log: bool


class Subject(NamedTuple):
    title: str
    keys: list[SeriesKey]


class Charts:
    """Buckets are fetched only for the charts that find room on the page."""

    def __init__(self, history: History) -> None:
        self._history = history
        own: defaultdict[str, list[SeriesKey]] = defaultdict(list)
        logged: defaultdict[str, list[SeriesKey]] = defaultdict(list)
        for key in sorted(history.series(), key=_order):
            if key.metric == "log":
                logged[key.name].append(key)
            elif key.metric in METRICS:  # a later release may have recorded others
                if title := TITLES.get(key.metric, METRICS[key.metric].title):
                    own[title.format(name=key.name)].append(key)
        self._evaluations = history.evaluation_losses()
        if self._evaluations:
            own[LOSS.title] += self._evaluations
        self.own = [Subject(*item) for item in own.items()]
        self.logged = [Subject(*item) for item in logged.items()]
        # All charts share one range of steps, so that they can be read against each other.
        keys = [key for subject in (*self.own, *self.logged) for key in subject.keys]
        ends = [step for key in keys for step in history.span(key) or ()]
        self._steps = min(ends, default=0), max(ends, default=0)

    def chart(self, subject: Subject) -> Chart:
        history = self._history
        metric = METRICS[subject.keys[0].metric]
        is_main = metric in (LOSS, GRAD_NORM)
        findings, spikes = history.findings(), history.spikes()
        keys = self._chosen(subject.keys, findings)
        columns = min(MAX_COLUMNS, COLUMNS_A_CHART // len(keys))
        traces = [
            Trace(
                self._legend(key, keys),
                history.buckets(key, columns),
                self.last(key),
                key in self._evaluations,
            )
            for key in keys
        ]
        skips = history.series("skipped")[:1] if is_main else []
        return Chart(
            title=subject.title,
            traces=traces,
            left_out=len(subject.keys) - len(keys),
            steps=self._steps,
            spikes=[spike for spike in spikes if spike.of == metric.key],
            findings=findings if is_main else [],
            skipped=[bucket.first for key in skips for bucket in history.buckets(key, columns)],
            is_bytes=metric.unit == "bytes",
            prefers_log=metric.log_scale,
        )

    def last(self, key: SeriesKey) -> float | None:
        point = self._history.value(key)
        return point.value if point else None

    def extremes(self, key: SeriesKey) -> tuple[float | None, float | None]:
        buckets = self._history.buckets(key, 2)
        lows = [bucket.low for bucket in buckets if bucket.low is not None]
        highs = [bucket.high for bucket in buckets if bucket.high is not None]
        return min(lows, default=None), max(highs, default=None)

    def _chosen(self, keys: list[SeriesKey], findings: list[Finding]) -> list[SeriesKey]:
        """Ranks with a finding come first. Each metric of the chart gets its turn."""
        suspects = {finding.rank for finding in findings}
        turns: defaultdict[str, int] = defaultdict(int)

        def turn(key: SeriesKey) -> int:
            turns[key.metric] += 1
            return turns[key.metric]

        ranked = sorted(keys, key=lambda key: (key.rank not in suspects, key.rank))
        kept = sorted(ranked, key=turn)[:MAX_TRACES]
        return [key for key in keys if key in kept]

    def _legend(self, key: SeriesKey, keys: list[SeriesKey]) -> str:
        """Only what tells it from the chart's other traces."""
        alike = {(other.track, other.name) for other in keys if other.metric == key.metric}
        declared = METRICS[key.metric].legend
        parts = [declared.format(name=key.name) or _LEGENDS.get(key.metric, "")]
        if key.metric == EVALUATION_LOSS.key:
            parts = ["eval on train" if key.name == TRAINING_SPLIT else f"eval {key.name}".strip()]
        elif len(alike) > 1 and "{name}" not in declared:
            parts.insert(0, self._history.label(key) or "no optimizer")
        elif key.metric == LOSS.key and self._evaluations:
            parts = ["train"]
        elif key.metric == "log" and keys[0].metric == LOSS.key:
            parts = [key.name]
        elif key.metric == GRAD_NORM.key and any(k.metric == BEFORE_CLIP.key for k in keys):
            parts = ["after clip"]
        if len({other.rank for other in keys}) > 1:
            parts.append(f"rank {key.rank}")
        return " ".join(filter(None, parts))


def _order(key: SeriesKey) -> int:
    if key.metric in FIRST:
        return FIRST.index(key.metric)
    return len(FIRST) + key.metric.startswith("twin")  # there may be many of those
