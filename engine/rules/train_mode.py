from ..records.evaluations import EvaluatedInTrainMode
from .base import LISTED_NAMES, Rule

# One batch may be a look at the training loss. It is taken for a validation set only if its size
# differs from training's, and its line has been at it this often.
SINGLE_BATCH_OCCASIONS = 3


class TrainMode(Rule):
    name = "train-mode"
    summary = "a validation pass runs with dropout or batch norm in train mode"
    reads = (EvaluatedInTrainMode,)
    explanation = """\
A pass over new inputs was scored, or drew on a loader that does not train, while dropout or batch
norm was in train mode. `no_grad` and `inference_mode` change no mode. With dropout on, the scores
are noisy and worse than the model is. Batch norm normalizes by the validation batch, and takes it
into its running statistics.

Call `model.eval()` before the pass, and `model.train()` after it. A layer that is built inside
`forward`, or kept in a plain list, is out of `eval()`'s reach: make it a submodule.

It stays quiet when the same inputs are run repeatedly (Monte Carlo dropout), for layers that the
script switches back on after `eval()`, for a pass that only refreshes batch norm's statistics, for
samples that nothing scores, and for passes on every step, such as a teacher's. It does not see
`F.dropout(x)`, whose `training` is true by default. If you adapt batch norm at test time on
purpose, use `--ignore train-mode`.
"""

    def observe(self, record: EvaluatedInTrainMode) -> None:
        is_habit = record.occasion >= SINGLE_BATCH_OCCASIONS and not record.has_training_size
        if record.batches < 2 and not is_habit:
            return
        layers, more = ", ".join(record.layers[:LISTED_NAMES]), len(record.layers) - LISTED_NAMES
        evidence = [f"in train mode: {layers}" + f" and {more} more" * (more > 0)]
        if record.has_dropout:
            evidence.append("with dropout on, the scores are noisy and worse than the model is")
        if record.has_norm:
            evidence.append("the running statistics learn from the validation batches")
        if record.is_unregistered:
            message = f"{record.model} is evaluated with a layer that eval() does not reach."
            remedy = "Build the layer in __init__, as an attribute or in an nn.ModuleList."
        else:
            message = f"{record.model} is evaluated in train mode."
            remedy = "Call model.eval() before this pass, and model.train() after it."
        self.report(
            record.place or record.model,
            record.step,
            message,
            place=record.place,
            subjects=[record.model, *record.layers],
            evidence=evidence,
            remedy=f"{remedy} If it is meant, use --ignore {self.name}.",
        )
