"""Puts a failed gradient check into words, for a finding or for an exception."""

from ...records.autograd import GradientChecked, GradientMismatch


def message(record: GradientChecked) -> str:
    if record.error:
        return f"The backward of {record.function} raised {record.error}"
    inputs = ", ".join(dict.fromkeys(mismatch.input for mismatch in record.mismatches))
    if all(mismatch.order == 2 for mismatch in record.mismatches):
        return f"The second derivative of {record.function} is wrong for {inputs}."
    return f"The backward of {record.function} disagrees with its forward for {inputs}."


def evidence(record: GradientChecked) -> list[str]:
    lines = [_slopes(mismatch) for mismatch in record.mismatches]
    return [*lines, f"checked in {record.dtype}, with a random grad_output"]


def _slopes(mismatch: GradientMismatch) -> str:
    return (
        f"{mismatch.input}: along a random direction the backward gives a slope of "
        f"{mismatch.from_backward:.6g}, and finite differences give {mismatch.from_differences:.6g}"
        + (f"; {mismatch.hint}" if mismatch.hint else "")
    )
