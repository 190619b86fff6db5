from ..records.evidence import TrainedInEvalMode, UsedInTrainMode
from .base import LISTED_NAMES, Rule


class WrongMode(Rule):
    name = "eval-mode"
    summary = "a model or schedule-free optimizer is in the wrong mode"
    reads = (TrainedInEvalMode, UsedInTrainMode)
    explanation = """\
A model with dropout or batch norm was switched to eval mode, evaluated, and then trained without
`model.train()`. Dropout is off and the batch statistics are frozen from there on.

It stays quiet when single layers are held in eval mode, when `eval()` is followed at once by
training, and for a model that the step does not update, such as a teacher.

The rule also fires when a model is evaluated, or saved without its optimizer, while a schedule-free
optimizer is in train mode. Its weights are then the training iterate, not the average. Call
`optimizer.eval()` first, and `optimizer.train()` afterwards.
"""

    def observe(self, record: TrainedInEvalMode | UsedInTrainMode) -> None:
        if isinstance(record, UsedInTrainMode):
            self.report(
                self.names.track(record.track),
                record.step,
                f"The model was {record.use} while {record.optimizer} was in train mode.",
                place=record.place,
                subjects=[record.optimizer],
                evidence=["its weights were the training iterate, not the average"],
                remedy="Call optimizer.eval() first, and optimizer.train() afterwards.",
            )
            return
        layers = ", ".join(record.layers[:LISTED_NAMES])
        more = len(record.layers) - LISTED_NAMES
        self.report(
            record.place,
            record.step,
            f"{record.model} is being trained in the eval mode that an evaluation left on.",
            place=record.place,
            subjects=[record.model, *record.layers],
            evidence=[f"switched off or frozen: {layers}" + (f" and {more} more" * (more > 0))],
            remedy="Call model.train() after the evaluation.",
        )
