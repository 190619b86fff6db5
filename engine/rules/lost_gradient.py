from dataclasses import replace

from ..bounded import BoundedDict
from ..records.base import Place
from ..records.evidence import DiscardedGradient
from ..records.loop import Step
from ..records.names import MAX_TRACKS
from .base import Context, Rule

STEPS_IN_A_ROW = 3  # fewer could be a script's own choice to skip a batch


class LostGradient(Rule):
    name = "lost-gradient"
    summary = "a gradient was cleared or overwritten before any step used it"
    reads = (DiscardedGradient, Step)
    superseded_by = ("non-finite",)
    explanation = f"""\
A backward's gradients were cleared, and none of them had reached an optimizer step or moved a
weight. The run trains on less data than it computes. This rule fires when that happens:

- on {STEPS_IN_A_ROW} steps in a row, as with `zero_grad()` inside the microbatch loop, or between
  `backward()` and `step()`;
- on {STEPS_IN_A_ROW} steps in a row to a buffer that should add up the microbatches' gradients,
  but gives the step only the first or the last of them, for all parameters or for some;
- to an unfinished accumulation, as at the end of an epoch;
- 20 times with no step at all.

It stays quiet for steps that GradScaler or the script skips, a step given up for lack of memory, a
closure's later evaluations, two-pass optimizers, gradients that are copied and assigned back, and a
separate backward in a script that reads `.grad` or differentiates its inputs (Fisher information,
saliency, attacks).

Clear the gradients once a step, and step on what is left over at the end of an epoch.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._runs: BoundedDict[int, tuple[DiscardedGradient, DiscardedGradient]]  # first and last
        self._runs = BoundedDict(MAX_TRACKS)
        # By track and line: the step at which that line first cleared an unused gradient.
        self._began: BoundedDict[tuple[int, Place | None], int] = BoundedDict(MAX_TRACKS)
        self._starved: Step | None = None  # the latest step that had no gradient at all

    def observe(self, record: DiscardedGradient | Step) -> None:
        if isinstance(record, Step):
            self._starved = self._starved if record.params else record
        elif not self._has_other_cause(record):
            first, last = self._runs.get(record.track, (record, record))
            first = first if record.track_step <= last.track_step + 1 else record
            self._runs[record.track] = (first, record)
            began = self._began.setdefault((record.track, record.cleared_at), record.step)
            if record.kept:
                if record.track_step - first.track_step + 1 >= STEPS_IN_A_ROW:
                    self._report_overwritten(record, first.step)
            elif record.used is None:
                if not record.inspected or not record.track_step:
                    self._report(record, "Call step() after backward().")
            elif record.track_step - first.track_step + 1 >= STEPS_IN_A_ROW:
                self._report(first, "Call zero_grad() once a step, before its first backward.")
            elif record.same_site and record.count < record.used and not record.inspected:
                # Leftovers vary by epoch, and the earlier ones may have looked like skips.
                remedy = "Step on the leftover microbatches, or carry them over."
                self._report(replace(record, step=began), remedy)

    def _has_other_cause(self, record: DiscardedGradient) -> bool:
        starved = self._starved
        if starved and starved.track != record.track and starved.step >= record.step:
            return True  # it was meant for a track that it cannot reach: that is `no-gradient`
        if record.same_site:
            return record.reaches_inputs and record.may_be_read
        return record.used != 0 and (record.reaches_inputs or record.may_be_read)

    def _report_overwritten(self, record: DiscardedGradient, step: int) -> None:
        place, optimizer = record.cleared_at or record.place, self.names.optimizer(record.track)
        self.report(
            place,
            step,
            f"Of a step's {record.count + 1} backwards, {optimizer} got only the {record.kept} "
            "one's gradients.",
            place=place,
            params=record.params,
            evidence=[
                "the script takes the gradients out of .grad after each backward",
                f"those given for {self.listed(record.params)} have the norms of that one alone",
            ],
            remedy="Add each microbatch's gradient to the buffer, with add_ or +=, and clear the "
            "buffer once a step.",
        )

    def _report(self, record: DiscardedGradient, remedy: str) -> None:
        optimizer = self.names.optimizer(record.track)
        if record.used is None:
            share = f"{record.count} backwards in a row were"
        else:
            share = f"{record.count} of a step's {record.count + record.used} backwards "
            share += "was" if record.count == 1 else "were"
        evidence = [f"they reached {self.listed(record.params)}"]
        if record.place and record.cleared_at:
            evidence.append(f"backward on line {record.place.line}, cleared on this line")
        self.report(
            record.cleared_at or record.place,
            record.step,
            f"{share} cleared before {optimizer} used the gradients.",
            place=record.cleared_at or record.place,
            params=record.params,
            evidence=evidence,
            remedy=remedy,
        )
