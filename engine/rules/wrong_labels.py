from collections.abc import Iterator
from typing import NamedTuple

from ..bounded import BoundedDict
from ..records.losses import ClassRun, TokenLabels
from ..records.run import RunEnded
from .base import Context, Rule
from .token_tally import FITS, MAX_SITES, MIN_BATCHES, Tallies, Tally

CAUSAL_VISIBLE_SHARE = 0.1  # of the positions that may attend to the next, in a causal model
PADDING_SHARE = 0.1  # right code has none, and faults have half or more
ENDS_LEFT_OUT = 10
# Chance gives ten steps of one class where a batch is one sample, but not this many labels.
RUN_STEPS, RUN_LABELS = 10, 64
WHOLE_RUN_STEPS = 30
LABELS_A_STEP = 4  # with fewer, the script may be overfitting one sample on purpose
MAX_RUNS = 4096  # the classes of one head whose runs are remembered

_MEANT = " If that is meant, pass --ignore wrong-labels."
_KINDS = ("not shifted", "shifted twice", "padding", "end token")


class _Fault(NamedTuple):
    kind: str
    message: str
    evidence: str
    remedy: str


class WrongLabels(Rule):
    name = "wrong-labels"
    summary = "labels are shifted wrongly, hold padding, lack the end token, or are all one class"
    reads = (TokenLabels, ClassRun)
    across_ranks = True
    explanation = f"""\
Token labels are compared with the ids that the model embeds, over {MIN_BATCHES} batches or more.
A label counts only if it has a weight in the gradient, so a mask after the loss is respected.
Where a model of transformers fuses its loss with its head, as under TRL, its `labels` are read.

| Fault | Evidence | Fix |
|---|---|---|
| Not shifted | In a causal model, {FITS:.0%} of the labels are the token at their own position | \
Score position t against token t + 1 |
| Shifted twice | They are the token two places on | Models of transformers shift by themselves: \
pass `labels=input_ids` |
| Padding | {PADDING_SHARE:.0%} of next-token labels are padding, by `attention_mask` or \
`padding_idx` | Set those labels to -100 |
| No end token | `config.eos_token_id` is attended to after a scored token {ENDS_LEFT_OUT} times, \
and is never a label | Mask by `attention_mask`, not by id |
| One class | A classifier's head got one class on every rank, in a whole run of \
{WHOLE_RUN_STEPS} steps or more | Check how the labels are made |
| Sorted classes | One class for {RUN_STEPS} steps, then another, then the first again | Shuffle |

It stays quiet for masked models, autoencoders, encoder-decoders, a model that shifts its own
inputs, extra heads beside a next-token loss, contrastive targets, a GAN's targets and rare events.
One pass over sorted data is not reported, since class-incremental learning looks the same.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tallies = Tallies()
        self._reported: dict[tuple[int, str], Tally] = {}  # by rank and kind
        # For each head: the latest run of each class, the latest last.
        self._runs: BoundedDict[tuple[int, ...], BoundedDict[int, ClassRun]] = BoundedDict(
            MAX_SITES
        )
        self._whole_runs: BoundedDict[tuple[str, int], dict[int, ClassRun]] = BoundedDict(MAX_SITES)

    def observe(self, record: TokenLabels | ClassRun) -> None:
        if isinstance(record, TokenLabels):
            self._judge_tokens(record)
        elif record.is_whole_run:
            self._whole_runs.setdefault((record.head, record.label), {})[record.rank] = record
        elif record.steps >= RUN_STEPS and record.labels >= RUN_LABELS:
            self._judge_order(record)

    def _judge_tokens(self, record: TokenLabels) -> None:
        tally = self._tallies.add(record, self.context.test)
        own = [other for other in self._tallies.values() if other.last.rank == record.rank]
        moment = (record.step, record.is_evaluation)
        together = [t for t in own if (t.last.step, t.last.is_evaluation) == moment]
        for other in together:
            other.has_next_token_beside |= any(
                t.share(1) >= FITS for t in together if t is not other
            )
        if record.is_evaluation:  # it has no graph, so training must show what the model is
            is_causal = any(t.fits(1) and not t.last.is_evaluation for t in own)
        else:
            is_causal = tally.causal_batches > 0 and tally.visible_share <= CAUSAL_VISIBLE_SHARE
        faults = {fault.kind: fault for fault in _faults(tally, is_causal)}
        for kind in _KINDS:
            if fault := faults.get(kind):
                self._reported.setdefault((record.rank, kind), tally)
                self.report(
                    kind,
                    tally.first.step,
                    f"In evaluation: {fault.message}" if record.is_evaluation else fault.message,
                    place=record.place,
                    rank=record.rank,
                    evidence=[f"{fault.evidence}, in {tally.batches} batches"],
                    remedy=fault.remedy,
                )
            elif self._reported.get((record.rank, kind)) is tally:
                del self._reported[record.rank, kind]
                self.context.findings.withdraw(self.name, kind, record.rank)

    def _judge_order(self, run: ClassRun) -> None:
        runs = self._runs.setdefault((run.rank, run.head_id, run.loads), BoundedDict(MAX_RUNS))
        earlier, between = runs.get(run.label), next(reversed(runs.values()), None)
        runs[run.label] = run
        if earlier and between and between is not earlier:
            self.report(
                ("sorted", run.head),
                earlier.step,
                "The classes come one after another, so each batch holds one class and the model "
                "forgets the others.",
                place=run.place,
                rank=run.rank,
                subjects=[run.head],
                evidence=[
                    f"only class {r.label} from step {r.step}, for {r.steps} steps"
                    + " so far" * (r is run)
                    for r in (earlier, between, run)
                ],
                remedy="Shuffle the data: pass shuffle=True, or use a buffer that spans many "
                f"classes.{_MEANT}",
            )

    def finish(self, end: RunEnded) -> None:
        for by_rank in self._whole_runs.values() if end.status == "completed" else ():
            for run in by_rank.values():
                is_long = run.steps >= WHOLE_RUN_STEPS and run.labels >= LABELS_A_STEP * run.steps
                if is_long and len(by_rank) >= run.world_size:
                    self.report(
                        ("one class", run.head),
                        run.step,
                        f"Every label of the run was {run.label}, so the model has learnt to "
                        "give that answer to any input.",
                        place=run.place,
                        rank=run.rank,
                        subjects=[run.head],
                        evidence=[f"{run.labels:,} labels in {run.steps:,} steps, all one class"],
                        remedy="Check the code that makes the labels, and count each class. A "
                        f"short run on very rare events looks the same.{_MEANT}",
                    )


def _faults(tally: Tally, is_causal: bool) -> Iterator[_Fault]:
    can_be_shifted_wrongly = is_causal and not tally.has_next_token_beside
    if can_be_shifted_wrongly and tally.fits(0):
        yield _Fault(
            "not shifted",
            "The labels are not shifted: each position of a causal model is scored against the "
            "token that it was given.",
            f"{tally.share(0):.0%} of the labels are the input's token at the same position",
            "Score logits[:, :-1] against ids[:, 1:].",
        )
    elif can_be_shifted_wrongly and tally.fits(2):
        yield _Fault(
            "shifted twice",
            "The labels are shifted twice: position t is scored against token t + 2.",
            f"{tally.share(2):.0%} of the labels are the input's token two places on",
            "Shift once. The models of transformers do that themselves, so pass them "
            f"labels=input_ids.{_MEANT}",
        )
    if not tally.fits(1):
        return
    if tally.padding >= PADDING_SHARE * tally.labels:
        yield _Fault(
            "padding",
            f"{tally.padding / tally.labels:.0%} of the labels are padding, which is easy to "
            "predict and makes the loss look better than it is.",
            f"{tally.padding:,} of {tally.labels:,} scored labels go from padding to padding",
            "Set the labels to -100 where attention_mask is 0, or pass the padding id as "
            "ignore_index.",
        )
    is_left_out = tally.ends_left_out >= ENDS_LEFT_OUT and not tally.ends_scored
    if is_left_out and not tally.last.is_evaluation:
        yield _Fault(
            "end token",
            f"The end token (id {tally.last.end_token}) is never a label, so the model does not "
            "learn to stop.",
            f"it follows a scored token {tally.ends_left_out:,} times, and is masked each time",
            "Mask the labels by attention_mask and not by id, or pad with another token.",
        )
