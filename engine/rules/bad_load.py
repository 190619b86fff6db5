import itertools
import math
from dataclasses import dataclass, field

from ..bounded import BoundedDict
from ..records.loads import FirstLoss, FreshOptimizer, SkippedKeys
from ..records.loop import Step
from ..records.names import MAX_TRACKS
from .base import Context, Rule

PAIRED_SHARE = 0.5  # of a checkpoint's keys; right loads have none that pair, and faults most
NEAR_RATE = 0.05
FALLING_STEPS = 10
TRAINED_STEPS = 50  # a model with fewer may still be worse than a guess
# Times the loss of a uniform guess. A language model on other text stays under 0.9.
WORSE_THAN_CHANCE = 1.3
# An overfitted classifier is worse than that too, but its predictions do not follow the labels.
AGREEMENT_MARGIN = 0.5
ACCURACY_MARGIN = 0.15  # with the right names, the accuracy would be above that agreement
KNOWN_SHARE = 0.5  # with less, the labels are new classes


@dataclass(slots=True)
class _Start:
    record: FreshOptimizer
    rates: list[float] = field(default_factory=list)


class BadLoad(Rule):
    name = "bad-load"
    summary = (
        "a load matched almost nothing, left the optimizer's state behind, or gave a model that no "
        "longer fits its data"
    )
    reads = (SkippedKeys, FreshOptimizer, FirstLoss, Step)
    explanation = f"""\
A checkpoint was loaded with no error, but not as it was saved. The finding points at the load.

- **Skipped keys.** `load_state_dict(strict=False)` or `from_pretrained` left half or more of the
  checkpoint unused, and those keys fit unfilled weights but for a part of the name, such as
  `module.` or `_orig_mod.`. Or no key was used at all. Loads are judged together when a model is
  next called, so a loader may try again. A new head, an adapter or borrowed layers are fine.
- **A fresh optimizer.** The weights came from a file of `torch.load`'s that also holds an
  optimizer's state, and the same kind of optimizer begins on them with none. A new task starts that
  way too, so there must be a sign of a resume: another optimizer was restored from that file, or
  the scheduler is under way, or the rate starts within {NEAR_RATE:.0%} of the saved one and falls
  on each of {FALLING_STEPS} steps.
- **Changed ids.** After an optimizer's state of {TRAINED_STEPS} steps or more is loaded, the first
  `cross_entropy` or `nll_loss` is {WORSE_THAN_CHANCE} times that of a guess, or more. For a
  language model that is enough. A classifier must also be right under other names: rows with one
  label get one prediction. Ids that come from a `set` or from `os.listdir` change between
  launches.

Not seen: a resume at a constant rate with nothing else restored, and a lost position in the data. A
new task that reuses class ids, or a resume that resets the optimizer on purpose, looks like the
fault: use `--ignore bad-load`.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._starts: BoundedDict[int, _Start] = BoundedDict(MAX_TRACKS)

    def observe(self, record: SkippedKeys | FreshOptimizer | FirstLoss | Step) -> None:
        if isinstance(record, Step):
            if record.track in self._starts:
                self._stepped(record)
        elif isinstance(record, SkippedKeys):
            self._skipped(record)
        elif isinstance(record, FreshOptimizer):
            self._fresh(record)
        else:
            self._first_loss(record)

    def _skipped(self, record: SkippedKeys) -> None:
        message = f"{record.used} of the checkpoint's {record.keys} keys went into {record.model}"
        if record.paired >= PAIRED_SHARE * record.keys:
            changes = [("without", record.extra_parts), ("with", record.lacking_parts)]
            how = " or ".join(f"{word} `{parts[0]}.`" for word, parts in changes if parts)
            message += f"; {record.paired} of the rest fit {how} in their names."
            remedy = "Rename the keys before the load, or save the model without its wrapper."
        elif not (record.used or record.model_was_filled):
            message += ", so the load changed nothing."
            remedy = "Rename the keys to the model's."
            if record.nested:
                remedy = f"Load checkpoint[{record.nested[0]!r}], and not the dict around it."
        else:
            return
        self.report(
            ("keys", record.place),
            record.step,
            message,
            place=record.place,
            subjects=record.unfilled,
            evidence=[
                f"the checkpoint has {record.skipped[0]}, and the model has {record.unfilled[0]}",
                "weights that got no key keep the values that they had",
            ],
            remedy=f"{remedy} strict=True makes such a load fail.",
        )

    def _fresh(self, record: FreshOptimizer) -> None:
        if record.other_was_restored:
            self._report_fresh(record, "another optimizer was restored from that checkpoint")
        elif record.scheduler_position > 1:  # some loops step it once before they train
            self._report_fresh(record, f"its scheduler goes on from {record.scheduler_position:g}")
        elif record.saved_lr:
            self._starts[record.track] = _Start(record)

    def _stepped(self, step: Step) -> None:
        start = self._starts[step.track]
        start.rates.append(next(iter(step.lrs), None) or 0.0)
        if len(start.rates) <= FALLING_STEPS:
            return
        del self._starts[step.track]
        record, rates, saved_lr = start.record, start.rates, start.record.saved_lr or 0.0
        # The first step may still have the constructor's rate, if the schedule is set after it.
        near = [rate for rate in rates[:2] if abs(rate - saved_lr) <= NEAR_RATE * saved_lr]
        is_new_schedule = near[:1] == [record.default_lr]
        if near and not is_new_schedule and all(a > b for a, b in itertools.pairwise(rates[1:])):
            sign = f"the rate goes on at {near[0]:.3g} after the checkpoint's {saved_lr:.3g}"
            self._report_fresh(record, f"{sign}, and keeps falling")

    def _report_fresh(self, record: FreshOptimizer, sign: str) -> None:
        optimizer = self.names.optimizer(record.track)
        self.report(
            ("optimizer", record.place),
            record.step,
            f"The run resumes from a checkpoint, but {optimizer} starts with no state.",
            place=record.place,
            subjects=[optimizer],
            evidence=[
                f"{', '.join(record.state_keys)} began anew for {self.names.track(record.track)}",
                f"it looks like a resume: {sign}",
            ],
            remedy="Save each optimizer's state_dict(), and load it into the optimizer that will "
            "step: without it the first updates are of another size. If a reset is meant, use "
            "--ignore bad-load.",
        )

    def _first_loss(self, record: FirstLoss) -> None:
        chance, steps = math.log(record.classes), record.saved_steps
        if (
            not record.loss >= WORSE_THAN_CHANCE * chance
            or (steps or TRAINED_STEPS) < TRAINED_STEPS
        ):
            return
        evidence = [f"{record.accuracy:.0%} of the first {record.rows} predictions are right"]
        within, across = record.agreement_within or 0.0, record.agreement_across or 0.0
        is_renamed = within >= max(across + AGREEMENT_MARGIN, record.accuracy + ACCURACY_MARGIN)
        if is_renamed and record.known_share > KNOWN_SHARE:
            evidence.append(
                f"yet rows with one label share a prediction {within:.0%} of the time, and other "
                f"rows {across:.0%}"
            )
        elif not (record.predicts_tokens and steps):
            return
        if steps:
            evidence.append(f"the loaded optimizer had taken {steps} steps")
        kind = "token" if record.predicts_tokens else "class"
        self.report(
            ("ids", record.place),
            record.step,
            f"After this load the loss is {record.loss:.3g}, where a guess among {record.classes} "
            f"would give {chance:.3g}: the {kind} ids or the data have changed.",
            place=record.place,
            evidence=evidence,
            remedy=f"Save the mapping to {kind} ids with the checkpoint, or sort it: the order of "
            "a set or of os.listdir() differs between launches. If this is a new task, use "
            "--ignore bad-load.",
        )
