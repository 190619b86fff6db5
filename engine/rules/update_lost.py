"""Updates are made, but the model does not move."""

from ..records.updates import StaleModel, UpdatesLost
from .base import Rule

LISTED_SHARES = 5


class UpdateLost(Rule):
    name = "update-lost"
    summary = "updates are rounded away in low precision, or never reach the model"
    reads = (UpdatesLost, StaleModel)
    superseded_by = ("non-finite",)
    explanation = """\
bfloat16 has 8 significant bits and float16 has 11. An update below half the gap between
neighbouring values leaves the weight as it was, however often it is repeated: in bfloat16 a gain of
1.0 ignores any step under 0.002. The finding gives the share of the movement that the optimizer's
rule asked for and that was lost, once it has been 90% or more over ten checked steps. A warm-up, or
the tail of a schedule that anneals to zero, does not count.

Keep the weights in float32 and use autocast, or keep float32 master weights.

With master weights, the same rule reports a model tensor that stands still while its master moves
away, which means that the copy back after `step()` is missing.
"""

    def observe(self, record: UpdatesLost | StaleModel) -> None:
        if isinstance(record, StaleModel):
            self._stale(record)
        else:
            self._rounded(record)

    def _rounded(self, record: UpdatesLost) -> None:
        shares = list(zip(record.params, record.shares, strict=True))[:LISTED_SHARES]
        least, most = f"{record.shares[-1]:.0%}", f"{record.shares[0]:.0%}"
        amount = most if least == most else f"{least} to {most}"
        self.report(
            ("rounded", self.names.optimizer(record.track), record.dtype),
            record.step,
            f"{record.dtype} rounds away {amount} of the updates to {self.listed(record.params)}.",
            place=record.place,
            params=record.params,
            evidence=[
                *(f"{self.names.param(param)}: {share:.1%} lost" for param, share in shares),
                f"a typical update of {self.names.param(record.params[0])} is "
                f"{record.typical_update:.2g}; its values lie {record.typical_spacing:.2g} apart",
            ],
            remedy="Keep these weights in float32 and use autocast, or optimize float32 master "
            "weights and copy them back.",
        )

    def _stale(self, record: StaleModel) -> None:
        self.report(
            ("stale", self.names.optimizer(record.track)),
            record.step,
            f"The model no longer follows its master weights: {self.listed(record.params)} stood "
            f"still while {self.names.optimizer(record.track)} moved the masters.",
            place=record.place,
            params=record.params,
            evidence=[f"after {record.steps} steps they are up to {record.max_abs_diff:.2g} apart"],
            remedy="Copy each master weight into its model tensor after optimizer.step().",
        )
