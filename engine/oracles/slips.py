"""Known mistakes in an update rule. One that reproduces the stored numbers explains a mismatch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from .base import WEIGHT, Form, Inputs, Outputs

Rule = Callable[[Inputs], Outputs]


@dataclass(frozen=True)
class Slip:
    text: str  # completes "The numbers fit one explanation: ..."
    apply: Callable[[Rule, Inputs], Outputs]
    telling: bool = True  # nobody does it on purpose, so it counts in a subclass or variant too
    steady: bool = False  # it is in the code of the rule, so later steps must fit it as well


def _with(step: Inputs, **settings: Any) -> Inputs:
    return replace(step, settings={**step.settings, **settings})


def _setting(text: str, telling: bool = True, **settings: Any) -> Slip:
    return Slip(text, lambda rule, step: rule(_with(step, **settings)), telling)


def _form(text: str, *forms: Form) -> Slip:
    def apply(rule: Rule, step: Inputs) -> Outputs:
        return rule(replace(step, forms=step.forms.union(forms)))

    return Slip(text, apply, steady=True)


def _shrunk_first(rule: Rule, step: Inputs) -> Outputs:
    return rule(replace(step, weight=step.weight * (1 - step["lr"] * step.decay)))


def _coupled_too(rule: Rule, step: Inputs) -> Outputs:
    decay = -step.decay if step.settings.get("maximize") else step.decay
    return rule(replace(step, grad=step.grad + decay * step.weight))


def _shrunk_after(rule: Rule, step: Inputs) -> Outputs:
    outputs = rule(_with(step, weight_decay=0.0))
    return {**outputs, WEIGHT: outputs[WEIGHT] * (1 - step["lr"] * step.decay)}


def _shrunk_without_lr(rule: Rule, step: Inputs) -> Outputs:
    return rule(replace(_with(step, weight_decay=0.0), weight=step.weight * (1 - step.decay)))


def _ascending(rule: Rule, step: Inputs) -> Outputs:
    outputs = rule(step)
    return {**outputs, WEIGHT: 2 * step.decayed()[0] - outputs[WEIGHT]}


def _decay_slips(step: Inputs) -> Iterator[Slip]:
    twice = "weight decay is applied twice"
    yield _setting("weight decay is missing", weight_decay=0.0)
    if step.decoupled:
        text = "weight decay is coupled: it is added to the gradient and goes through the moments"
        yield _setting(text, decoupled_weight_decay=False)
    else:
        text = "weight decay is decoupled: it shrinks the weight and never joins the gradient"
        yield _setting(text, telling=False, decoupled_weight_decay=True)
    yield Slip(twice, _shrunk_first)
    yield _setting(twice, weight_decay=2 * step.decay)
    yield Slip(f"{twice}, once through the gradient", _coupled_too)
    yield Slip("weight decay is applied after the update, not before it", _shrunk_after)
    yield Slip("weight decay is not multiplied by the learning rate", _shrunk_without_lr, False)


def _moment_slips(step: Inputs) -> Iterator[Slip]:
    missing = "bias correction is missing"
    yield _form(missing, Form.FIRST_UNCORRECTED, Form.SECOND_UNCORRECTED)
    yield _form(f"{missing} from the first moment", Form.FIRST_UNCORRECTED)
    yield _form(f"{missing} from the second moment", Form.SECOND_UNCORRECTED)
    yield _form("bias correction is off by a step: it runs one ahead", Form.CORRECTION_AHEAD)
    yield _form("bias correction is off by a step: it runs one behind", Form.CORRECTION_BEHIND)
    yield _form("bias correction stays at its first step", Form.CORRECTION_STUCK)
    yield _setting("the two betas are swapped", betas=tuple(reversed(step["betas"])))


def candidates(
    step: Inputs, optional: Mapping[str, Any], elsewhere: Mapping[str, Mapping[str, Any]]
) -> Iterator[Slip]:
    """Likeliest first. `elsewhere` holds other settings of the optimizer, by whose they are."""
    if step.decay and "lr" in step.settings:
        yield from _decay_slips(step)
    for whose, settings in elsewhere.items():
        differing = {k: v for k, v in settings.items() if step.settings.get(k, v) != v}
        for key, value in differing.items():
            text = f"it uses {whose} {key}, {_shown(value)}, not {_shown(step[key])}"
            yield _setting(text, **{key: value})
        if len(differing) > 1:
            yield _setting(f"it uses {whose} {' and '.join(differing)}", **differing)
    if "betas" in step.settings:
        yield from _moment_slips(step)
    if "eps" in step.settings:
        yield _form("eps is inside the square root", Form.EPS_INSIDE_ROOT)
    for option, off in optional.items():
        if step[option] != off and "decay" not in option:
            yield replace(_setting(f"the option {option} is ignored", **{option: off}), steady=True)
    yield Slip("the update has the wrong sign", _ascending, telling=False)
    yield _setting("it climbs the gradient", False, maximize=not step.settings.get("maximize"))


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
