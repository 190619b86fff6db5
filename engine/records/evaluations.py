"""Evaluation passes, and what the rules on them judge."""

from .base import Metric, StepRecord

EVALUATION_LOSS = Metric("evaluation_loss", "", field="loss")  # it is drawn on the chart of `LOSS`


class EvaluationPass(StepRecord, frozen=True, kw_only=True, tag="evaluation_pass"):
    PUBLIC = True
    JSON_TYPE = "evaluation"
    METRICS = (EVALUATION_LOSS,)

    step: int
    batches: int
    loss: float | None  # the mean of torch's loss functions in it
