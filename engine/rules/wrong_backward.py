"""A custom backward disagrees with its forward."""

from ..records.autograd import GradientChecked
from ..records.wording import gradcheck_evidence, gradcheck_message
from .base import Rule


class WrongBackward(Rule):
    name = "wrong-backward"
    summary = "a custom backward disagrees with its forward"
    reads = (GradientChecked,)
    explanation = """\
The gradient that a backward returns for a random `grad_output` is compared with finite differences
of the forward, in float64 where the function allows it.

`--gradcheck` does this for each `autograd.Function` of your own, on copies of its first inputs. It
gives a warning, because a straight-through estimator or a gradient reversal layer is wrong on
purpose: silence one with `--ignore wrong-backward:ClassName`.

`engine.gradcheck(function, *inputs)` also checks the second order, and a failure is an error. A
`once_differentiable` function is checked to first order only, which is listed as unchecked.
"""

    def observe(self, record: GradientChecked) -> None:
        if record.passed:
            return
        remedy = "Derive the backward again, and check that it multiplies by grad_output."
        if any(mismatch.order == 2 for mismatch in record.mismatches):
            remedy = (
                "Compute the backward from the saved inputs and outputs with torch ops, or mark "
                "it @once_differentiable."
            )
        elif not record.explicit:
            remedy += f" If it is meant to differ: --ignore {self.name}:{record.function}"
        self.report(
            (record.function, record.place, record.explicit),
            record.step,
            gradcheck_message(record),
            place=record.place,
            severity="error" if record.explicit else "warning",
            subjects=[record.function],
            evidence=gradcheck_evidence(record),
            remedy=remedy,
        )
