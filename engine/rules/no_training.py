from ..records.loop import Backward, SkippedStep, Step
from ..records.run import CAPTURED, UNWATCHED, RunEnded, Unchecked
from ..records.schedules import UnusedOptimizer
from .base import Context, Rule


class NoTraining(Rule):
    name = "no-training"
    summary = "an optimizer was built, and the run ended with no backward and no step"
    reads = (UnusedOptimizer, Backward, Step, SkippedStep, Unchecked)
    across_ranks = True
    superseded_by = ("non-finite",)
    explanation = """\
The script built an optimizer and exited with 0, but none of its processes took a gradient or an
optimizer step. The training loop was empty. The usual causes are `drop_last=True` with fewer
samples than a batch, a data set that found no files, an iterator that was used up, and a resume
from the last epoch.

It stays quiet if the script fails or is stopped, if any child process or CUDA graph trains, and for
a run that loads weights and evaluates them once, as under an `--evaluate` flag.

Print `len(loader)` and the range of epochs. If the run was not meant to train, use
`--ignore no-training`.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._unused: UnusedOptimizer | None = None
        self._may_have_trained = False

    def observe(self, record: UnusedOptimizer | Backward | Step | SkippedStep | Unchecked) -> None:
        if isinstance(record, UnusedOptimizer):
            self._unused = self._unused or record
        elif not isinstance(record, Unchecked) or record.key in (UNWATCHED, CAPTURED):
            self._may_have_trained = True

    def finish(self, end: RunEnded) -> None:
        unused = self._unused
        if not unused or self._may_have_trained or end.status != "completed":
            return
        has_looped = unused.eval_calls > 1
        if unused.loaded_weights and unused.evaluated and not has_looped:
            return
        evidence = ["no process of the run called backward() or step()"]
        remedy = (
            "Check that the training loader gives batches: with drop_last=True, a data set smaller "
            "than one batch gives none."
        )
        if has_looped:
            evidence.append(f"the model was put in eval mode {unused.eval_calls} times on one line")
        elif unused.loaded_state:
            evidence.append("an optimizer's state was loaded, as on a resume")
            remedy = "Check that the checkpoint leaves epochs to run, and that there are batches."
        self.report(
            None,
            0,
            f"{unused.optimizer} was built, but the run ended without training.",
            place=unused.place,
            rank=unused.rank,
            subjects=[unused.optimizer],
            evidence=evidence,
            remedy=f"{remedy} If the run was not meant to train, use --ignore no-training.",
        )
