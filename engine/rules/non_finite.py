"""A NaN or Inf reached a loss, gradient, weight, buffer or optimizer state."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import get_args

from ..records.autograd import NonFinite
from ..records.capsules import Capsule
from ..records.evidence import LeftoverNonFinite
from ..records.loop import Backward, ManualUpdate, SkippedStep, Step
from ..records.run import Paused, RunEnded
from .base import MAX_SUBJECTS, Context, Rule
from .ledger import MAX_FINDINGS_A_RULE
from .superseding import ALL, Explained
from .weight_growth import WeightGrowth
from .wording import commands, origins, remedies

# No gradient that float32 can train on needs so small a scale to fit float16.
COLLAPSED_SCALE = 2.0**-10
# A run that ends on this many skips in a row, at a scale of 1 or less or at one that no longer
# falls, was not going to recover.
FINAL_SKIPS = 8
STUCK_SKIPS = 100  # at one scale, after which the end is not waited for
# A warning is held back until the script has moved on, since most are errors an instant later. A
# script that only skips never does move on, so this many bad values end the wait too.
MAX_HELD_BACK = 64
_WITHOUT_BACKWARD = ("evaluation", "unused loss")
Read = (
    NonFinite | LeftoverNonFinite | SkippedStep | Step | ManualUpdate | Backward | Paused | Capsule
)


@dataclass
class Skips:
    """The steps that a loss scale has skipped on one track since its last update."""

    first: SkippedStep
    last: SkippedStep
    count: int = 0
    counted: int = 0
    at_last_scale: int = 0


class NonFiniteRule(Rule):
    name = "non-finite"
    summary = "a NaN or Inf reached a loss, gradient, weight or buffer, and where it arose"
    severity = "error"
    reads = get_args(Read)
    explanation = """\
It is an error when the script trains on the value, dies of it, or ends with it in its weights or
buffers. It is a warning when the script sets it aside itself (it skips the batch, or restores its
weights and trains on), or when only an evaluation has it.

One finding names the first cause; the later steps that it spoils add to the count. The phase is
`input` (data or initial weights), `forward`, `backward` or `optimizer`. For a backward origin the
line is that of the forward op.

The origin is `exact` if the op was seen to take finite values and give bad ones, `inferred` if it
is the only explanation that fits, and otherwise `unknown`. The finding then gives a
command that checks every op of that step: `tui replay` where the step was kept in a capsule, and
otherwise a repeat of the run with `--trace-step`.

Masks of -inf, NaN labels that are left out of the loss, and gradient overflows that a loss scale
absorbs are healthy. Steps that keep being skipped until the scale collapses or sticks are reported.
So is a bad gradient that outlasts its skipped step, because no `zero_grad()` follows.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._cause: tuple[Hashable, NonFinite] | None = None
        self._counted_step = -1
        self._reach: frozenset[int] = frozenset()  # of the latest bad parameters
        self._under_scaler: NonFinite | None = None
        self._remote: NonFinite | None = None
        self._skips: dict[int, Skips] = {}
        self._with_leftovers: set[int] = set()  # tracks, until they update again
        self._growth = WeightGrowth(self.names)
        self._errors: set[tuple[Hashable, str | None]] = set()  # keys, each with its test
        self._held_back = 0  # bad values since the last release
        self._capsules: dict[int, Capsule] = {}  # the full ones, by step
        # For each finding that advises a trace: its step, and what the remedy says before that.
        self._untraced: dict[tuple[Hashable, str | None], tuple[int, str]] = {}

    def observe(self, record: Read) -> None:
        if isinstance(record, Backward):
            if self._held_back and math.isfinite((record.loss or 0) + (record.grad_norm or 0)):
                self._release()
        elif isinstance(record, Paused):
            self._release()
        elif isinstance(record, Capsule):
            self._kept(record)
        elif isinstance(record, Step):
            self._growth.observe(record)
            self._stepped(record)
        elif isinstance(record, ManualUpdate):
            self._growth.observe(record)
        elif isinstance(record, SkippedStep):
            self._skipped(record)
        elif isinstance(record, LeftoverNonFinite):
            self._left_over(record)
        elif record.scaled:
            self._under_scaler = record  # the latest: at a high scale any op may overflow
        elif record.outcome == "undone":
            self._undone(record)
        else:
            self._spoiled(record)

    def finish(self, end: RunEnded) -> None:
        for skips in self._skips.values():
            is_low = skips.count >= FINAL_SKIPS and skips.last.loss_scale <= 1
            if is_low or skips.at_last_scale >= FINAL_SKIPS:
                self._collapsed(skips)
        if self._remote and not self.context.findings.has(self.name):
            self._spoiled(replace(self._remote, maybe_remote=False))
        self._release()

    def _release(self) -> None:
        self._held_back = 0
        self.context.findings.release(self.name)

    def _undone(self, record: NonFinite) -> None:
        why = f"by step {record.step} the script had set it aside, and its weights were finite"
        findings, rank, test = self.context.findings, self.context.rank, self.context.test
        for key in [key for key, known in self._errors if known == test]:
            self._errors.remove((key, test))
            findings.soften(self.name, key, rank, test, why)
        self._remote = self._remote and replace(self._remote, outcome="harmless")

    def _stepped(self, step: Step) -> None:
        self._with_leftovers.discard(step.track)
        if self._skips.pop(step.track, None) and not self._skips:
            self._under_scaler = None

    def _spoiled(self, record: NonFinite) -> None:
        is_sequel = record.repeat and (bool(record.holders) or record.reached == "exit")
        is_new_step = record.step != self._counted_step and not is_sequel
        is_new_step |= record.reached in _WITHOUT_BACKWARD  # these begin no step
        self._counted_step = self._counted_step if is_sequel else record.step
        if self._remote and record.outcome == "harm":
            self._remote = replace(self._remote, outcome="harm")
        if record.maybe_remote:  # the rank on which it arose reports it
            self._remote = self._remote or record
            return
        if not record.repeat:
            key: Hashable = (record.phase, record.op, record.place, record.weight)
            if record.culprit == "data":
                key = (record.phase, None, None, None)
            is_new_step |= self._cause is None or key != self._cause[0]
            self._cause = key, record
        if self._cause:
            self._report_cause(*self._cause, record, int(is_new_step))

    def _report_cause(self, key: Hashable, first: NonFinite, latest: NonFinite, count: int) -> None:
        if latest.outcome == "harm":
            self._errors.add((key, self.context.test))
        is_error = (key, self.context.test) in self._errors
        if not is_error:
            self._held_back += 1
            self.context.findings.hold_back(self.name)
        cause = replace(first, holders=latest.holders or first.holders)
        cause = replace(cause, outcome="harm" if is_error else "harmless")
        message = origins.message(cause, self._weight(cause))
        self._report(key, cause, cause.step, message, count, self._spoilt(latest))
        if self._held_back >= MAX_HELD_BACK:
            self._release()

    def _spoilt(self, record: NonFinite) -> Explained:
        """A bad gradient or weight spoils all that its optimizer trains; a bad loss, anything."""
        if record.reached in ("evaluation", "buffer"):
            return Explained(frozenset(), record.step)
        bad = frozenset(record.params)
        if not bad <= self._reach:
            held = map(self.names.params_of, self.names.tracks)
            self._reach = bad.union(*(params for params in held if not bad.isdisjoint(params)))
        return Explained(self._reach if bad else ALL, record.step)

    def _weight(self, record: NonFinite) -> str | None:
        if record.weight is None:
            return next(iter(record.holders), None)
        return self.names.param(record.weight)

    def _skipped(self, skip: SkippedStep) -> None:
        skips = self._skips.setdefault(skip.track, Skips(skip, skip))
        is_same = skip.loss_scale == skips.last.loss_scale
        skips.last, skips.at_last_scale = skip, skips.at_last_scale * is_same + 1
        skips.count += 1
        if skip.loss_scale <= COLLAPSED_SCALE or skips.at_last_scale >= STUCK_SKIPS:
            self._collapsed(skips)

    def _left_over(self, record: LeftoverNonFinite) -> None:
        self._with_leftovers.add(record.track)
        optimizer = self.names.optimizer(record.track)
        self.report(
            ("left over", record.place),
            record.step,
            "A NaN or Inf was left in the gradients when its step was skipped. Each later backward "
            "adds to it, so nothing is being learnt.",
            place=record.place,
            subjects=[optimizer],
            explains=Explained(self.names.params_of(record.track), record.step),
            evidence=[f"{record.backwards} backwards in a row found it in .grad, with no update"],
            remedy="Call zero_grad() once a step, also when the step is skipped.",
            phase="backward",
        )

    def _collapsed(self, skips: Skips) -> None:
        if skips.last.track in self._with_leftovers:
            return
        is_during = self._cause is not None and self._counted_step >= skips.first.step
        if is_during and self._cause and self._cause[1].reached not in _WITHOUT_BACKWARD:
            key, known = self._cause  # it explains the skips, which have not helped
            self._report_cause(key, known, replace(known, step=skips.last.step, outcome="harm"), 0)
            return
        if skips.counted == skips.count:
            return
        first, last = skips.first.loss_scale, skips.last.loss_scale
        fate = f"stayed at {last:g}" if first == last else f"collapsed from {first:g} to {last:g}"
        message = (
            f"The script skipped {skips.count} steps in a row and its loss scale {fate}, "
            "so nothing is being learnt."
        )
        cause = self._under_scaler
        if cause is not None:
            cause = replace(cause, outcome="harm")
            message += " " + origins.message(cause, self._weight(cause))
        else:
            cause = NonFinite(
                step=skips.last.step, phase="backward", certainty="unknown", place=skips.last.place
            )
        spoilt = Explained(self.names.params_of(skips.last.track), skips.last.step)
        self._report(
            "collapse", cause, skips.first.step, message, skips.count - skips.counted, spoilt
        )
        skips.counted = skips.count

    def _report(
        self,
        key: Hashable,
        cause: NonFinite,
        step: int,
        message: str,
        count: int,
        spoilt: Explained,
    ) -> None:
        began_in = [] if cause.weight is None else [cause.weight]
        params = list(dict.fromkeys([*began_in, *cause.params]))
        names = [self.names.param(param) for param in (began_in or params)[:MAX_SUBJECTS]]
        growth = self._growth.blown_up(step) if remedies.may_be_overflow(cause) else []
        remedy = remedies.remedy(cause, bool(growth))
        if cause.certainty == "unknown" and cause.can_trace and not cause.traced:
            advice = cause.step, remedy if growth else ""
            if len(self._untraced) < MAX_FINDINGS_A_RULE:
                self._untraced.setdefault((key, self.context.test), advice)
            remedy = self._search_advice(*advice)
        self.report(
            key,
            step,
            message,
            place=cause.place,
            params=params,
            subjects=[cause.module] * bool(cause.module) + (names or cause.holders),
            explains=spoilt,
            count=count,
            severity="warning" if cause.outcome == "harmless" else "error",
            evidence=origins.evidence(cause) + growth,
            samples=cause.rows.samples if cause.rows else None,
            remedy=remedy,
            phase=cause.phase,
            op=cause.op,
            certainty=cause.certainty,
        )

    def _search_advice(self, step: int, before: str) -> str:
        if capsule := self._capsules.get(step):
            command = commands.replay_command(capsule)
        else:
            command = commands.trace_command(
                self.context.run.command if self.context.run else [], step
            )
        return f"{before} To find the exact op, run: {command}".lstrip()

    def _kept(self, capsule: Capsule) -> None:
        """A capsule may come after its finding, and may make way for that of a later error."""
        if capsule.kind == "full":
            self._capsules[capsule.step] = capsule
        elif capsule.cause == "error":
            self._capsules.pop(capsule.step, None)
        for (key, test), (step, before) in self._untraced.items():
            if step == capsule.step:
                remedy = self._search_advice(step, before)
                self.context.findings.advise(self.name, key, self.context.rank, test, remedy)
