"""The sentences that findings share with the exceptions of the scenario API under plain Python."""

import math

from .autograd import GradientChecked, GradientMismatch
from .updates import TensorDistance


def gradcheck_message(record: GradientChecked) -> str:
    if record.error:
        return f"The backward of {record.function} raised {record.error}"
    inputs = ", ".join(dict.fromkeys(mismatch.input for mismatch in record.mismatches))
    if all(mismatch.order == 2 for mismatch in record.mismatches):
        return f"The second derivative of {record.function} is wrong for {inputs}."
    return f"The backward of {record.function} disagrees with its forward for {inputs}."


def gradcheck_evidence(record: GradientChecked) -> list[str]:
    lines = [_slopes(mismatch) for mismatch in record.mismatches]
    return [*lines, f"checked in {record.dtype}, with a random grad_output"]


def _slopes(mismatch: GradientMismatch) -> str:
    return (
        f"{mismatch.input}: along a random direction the backward gives a slope of "
        f"{mismatch.from_backward:.6g}, and finite differences give {mismatch.from_differences:.6g}"
        + (f"; {mismatch.hint}" if mismatch.hint else "")
    )


def describe_distance(tensor: TensorDistance) -> str:
    if tensor.note:
        return f"{tensor.name} {tensor.note}"
    if math.isnan(tensor.max_abs_diff):
        return f"{tensor.name} or its twin holds NaN"
    return (
        f"{tensor.name} is {tensor.max_abs_diff:.2g} from its twin "
        f"(relative {tensor.max_rel_diff:.2g})"
    )
