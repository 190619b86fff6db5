from ..records.evidence import ReusedGradient
from .base import Rule


class StaleGradient(Rule):
    name = "stale-gradient"
    summary = "a gradient was applied twice"
    reads = (ReusedGradient,)
    superseded_by = ("non-finite", "not-optimized")
    explanation = """\
`backward()` adds to `.grad`, and `step()` does not clear it. This rule fires when a step is given a
gradient that an earlier step has already used:

- `zero_grad()` is missing, or runs less often than `step()`;
- `step()` runs twice with no backward between;
- a backward that fed one optimizer, such as a generator's, is left in the gradients of another that
  has backwards of its own.

It stays quiet for accumulation between steps, for gradients zeroed in place or through `.data`, for
gradients assigned by hand, and for a shared encoder that sums the backwards of several heads.

Call `optimizer.zero_grad()` once for each `optimizer.step()`, before that step's first backward.
"""

    def observe(self, record: ReusedGradient) -> None:
        optimizer, listed = self.names.optimizer(record.track), self.listed(record.params)
        remedy = "Call zero_grad() once a step, before that step's first backward."
        if record.cause == "another track":
            other = self.names.track(record.other_track or 0)
            evidence = f"the backward on this line fed {other}, and was not cleared from them"
            remedy = f"Call zero_grad() on {optimizer} just before its own backward."
        elif record.cause == "no backward":
            evidence = "no backward reached them since the last step, and .grad is unchanged"
        else:
            evidence = "the backward on this line added to the gradients of the last step"
        self.report(
            record.place,
            record.step,
            f"{optimizer} applied gradients that an earlier step had used, for {listed}.",
            place=record.place,
            params=record.params,
            evidence=[evidence],
            remedy=remedy,
        )
