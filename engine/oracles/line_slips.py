"""Slips that nobody has listed: each edit of one line of a rule, tried on the stored numbers."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from . import lines
from .arrays import at, where
from .base import RATE_ERROR, WEIGHT, Inputs, Outputs, Written
from .lines import OLD, Edit
from .rounding import Rounded, lift
from .slips import Rule, Slip

COUNT = "step"
MAX_COUNT_JUMP = 512  # each is a run of the oracle


def candidates(
    written: Written, step: Inputs, element: int, is_near: Callable[[Mapping[str, Any]], bool]
) -> Iterator[Slip]:
    """There are hundreds, so each is first tried on one element, in plain numbers."""
    given = {name: at(value.value, element) for name, value in _given(written, step).items()}
    for spelling, text in enumerate(written.spellings(step)):
        for edit in lines.edits(text, written.vocabulary):
            if is_near(_outputs(written, step, lines.run(text, given, edit))):
                apply = partial(_apply, written, spelling, edit)
                telling = edit.text not in written.vocabulary.meant
                yield Slip(_described(written, edit), apply, telling, steady=True)


def _given(written: Written, step: Inputs) -> dict[str, Rounded]:
    given = {
        "w_old": step.weight,
        "grad": -step.grad if step.settings.get("maximize") else step.grad,
        "lr": step["lr"],
        "weight_decay": step.decay,
    }
    for name, key in written.vocabulary.stored:
        given[name + OLD] = step.count - 1 if key == COUNT else step.moment(key)
    for name, setting in written.settings(step).items():
        given[name] = Rounded(float(setting), 2 * RATE_ERROR * abs(setting))
    return {name: lift(value) for name, value in given.items()}


def _outputs(written: Written, step: Inputs, values: Mapping[str, Any]) -> Outputs:
    outputs = {key: values[name] for name, key in written.vocabulary.stored if name in values}
    if COUNT in outputs:
        outputs[COUNT] = float(lift(outputs[COUNT]).value) + step.stored_count - step.count
    return {**outputs, WEIGHT: lift(values["w"])}


def _apply(written: Written, spelling: int, edit: Edit, rule: Rule, step: Inputs) -> Outputs:
    text = written.spellings(step)[spelling]
    return _outputs(written, step, lines.run(text, _given(written, step), edit))


def _described(written: Written, edit: Edit) -> str:
    key = dict(written.vocabulary.stored).get(edit.name)
    computed = edit.text.partition(" = ")[2]
    if key == COUNT and computed == edit.name + OLD:
        return "its step count never advances, so bias correction stays as it is"
    if not edit.of_store:
        return f"its numbers fit `{edit.text}` in place of `{edit.line}`"
    if computed == edit.name + OLD:
        return f"the new {key} is used and never stored"
    return f"{key} is overwritten in place, and is left holding `{computed}`"


def count_jump(step: Inputs, after: Mapping[str, Any]) -> Slip | None:
    """One count for all parameters, advanced in the loop over them: each sees its own value."""
    jump = after.get(COUNT, 0) - step.stored_count + 1
    if "betas" not in step.settings or not 1 < jump <= MAX_COUNT_JUMP:
        return None

    def apply(rule: Rule, step: Inputs) -> Outputs:
        outputs = rule(step)
        best = outputs[WEIGHT]
        for ahead in range(1, int(jump)):
            other = rule(step.counted(ahead))[WEIGHT]
            nearer = abs(other.value - after[WEIGHT]) < abs(best.value - after[WEIGHT])
            value = where(nearer, other.value, best.value)
            best = Rounded(value, where(nearer, other.error, best.error), best.precision)
        return {**outputs, WEIGHT: best, COUNT: after[COUNT]}

    return Slip(f"its step count advances by {jump:g} in one step", apply)
