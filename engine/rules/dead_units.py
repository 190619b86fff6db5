from dataclasses import dataclass

from ..bounded import BoundedDict
from ..records.layers import NIL_GRADIENT, FlatActivation, StalledWeights
from ..records.loop import Backward, Step
from ..records.names import MAX_PARAMS
from .base import LISTED_NAMES, MAX_SUBJECTS, Context, Rule

DEAD_STEPS = 50  # zero initialisation stalls a layer for up to 3
SOLVED_LOSS = 1e-9  # with nothing left to learn, no gradient is wanted
LARGE_INPUT = 50.0  # standardised data stays far below it
REWORDING_STEPS = 50


@dataclass(slots=True)
class _Stall:
    """A weight's unbroken run of steps with no gradient."""

    first_step: int
    last_step: int
    lr: float | None  # of the update before it; None if it began with the training
    steps: int = 1


class DeadUnits(Rule):
    name = "dead-units"
    summary = "a whole layer is zero or saturated, so nothing before it learns"
    reads = (Backward, Step, StalledWeights)
    superseded_by = (
        *("non-finite", "loss-divergence"),
        # Each of these can push a layer one way until it is dead.
        *("wrong-labels", "wrong-loss-input", "loss-broadcast"),
        *("stale-gradient", "wrong-backward", "update-mismatch"),
    )
    explanation = f"""\
Every output of an activation was zero, as a ReLU's can be, or saturated, as a tanh's or a
sigmoid's can be, and the weight before it has had no gradient for {DEAD_STEPS} steps or more (a
norm below {NIL_GRADIENT:g}). Modules and functions both count. It is a suspicion while the run
goes on, and ends if the gradient comes back.

It stays quiet for sparse activations, for a layer that gets a gradient by another path or whose
input is all zero, for a hinge or a confident output where the loss wants no change, and while the
loss is 0. It cannot see inside compiled code, reentrant checkpoints, FSDP or a fused LSTM.

A layer that is dead from the start has inputs that are too large, a bad initialisation, or a ReLU
on the model's output. One that dies later was thrown there by a large update: lower the learning
rate, or warm it up. If the layer is meant to be shut, use `--ignore dead-units`.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._stalls: BoundedDict[int, _Stall] = BoundedDict(MAX_PARAMS)
        self._flat: BoundedDict[int, FlatActivation] = BoundedDict(MAX_PARAMS)  # by weight
        self._lrs: BoundedDict[int, float] = BoundedDict(MAX_PARAMS)  # by track
        self._suspected: dict[str, tuple[list[int], int]] = {}  # by model: the weights, and when

    def observe(self, record: Backward | Step | StalledWeights) -> None:
        if isinstance(record, Step):
            self._lrs[record.track] = max(filter(None, record.lrs), default=0.0)
        elif isinstance(record, StalledWeights):
            for param in record.params:
                self._flat.pop(param, None)
            for flat in filter(_is_to_blame, record.flat):
                self._flat.setdefault(flat.param, flat)
        else:
            self._follow(record)
            if self._flat or self._suspected:
                self._judge(record.step)

    def _follow(self, record: Backward) -> None:
        is_solved = record.loss is not None and abs(record.loss) < SOLVED_LOSS
        for param, norm in zip(record.params, record.grad_norms, strict=False):
            if norm is None:
                continue
            if norm >= NIL_GRADIENT or is_solved:
                if param in self._stalls:
                    del self._stalls[param]
            elif (stall := self._stalls.get(param)) is not None:
                stall.steps += record.step > stall.last_step
                stall.last_step = record.step
            elif norm < NIL_GRADIENT:  # and no NaN
                lr = self._lrs.get(record.tracks[0]) if record.tracks else None
                self._stalls[param] = _Stall(record.step, record.step, lr)

    def _judge(self, step: int) -> None:
        """Layers that die together have one cause, so each model gives one finding."""
        dead: dict[str, list[int]] = {}
        for param in self._flat:
            stall, info = self._stalls.get(param), self.names.params.get(param)
            if stall and info and stall.steps >= DEAD_STEPS:
                dead.setdefault(info.model, []).append(param)
        for model in self._suspected.keys() - dead.keys():
            del self._suspected[model]
            self.withdraw(model)
        for model, params in dead.items():
            before, worded_at = self._suspected.get(model, ([], 0))
            if params != before or step - worded_at >= REWORDING_STEPS:
                self._suspected[model] = params, step
                self._word(model, params)

    def _word(self, model: str, params: list[int]) -> None:
        flat, stall = self._flat[params[0]], self._stalls[params[0]]
        weight = self.names.param(flat.param)
        state = "saturated" if flat.is_saturated else "zero"
        names = [self._flat[param].name for param in params]
        evidence = [
            f"all outputs of this {flat.op} are {state}, for the whole batch",
            f"{weight} has had no gradient for at least {stall.steps:,} steps in a row",
        ]
        if flat.input_max is not None:
            evidence.append(f"the inputs of that layer reach {flat.input_max:.3g}")
        if stall.first_step and stall.lr:
            evidence.append(f"the learning rate was {stall.lr:g} when its gradient stopped")
        if others := names[1:]:
            more = f" and {len(others) - LISTED_NAMES} more" * (len(others) > LISTED_NAMES)
            evidence.append(f"also dead: {', '.join(others[:LISTED_NAMES])}{more}")
        self.suspect(
            model,
            stall.first_step,
            f"From step {stall.first_step}, layer {flat.name} is {state} for every input, "
            f"so no gradient gets through it to {weight}.",
            place=flat.place,
            params=params,
            subjects=[*names, *map(self.names.param, params)][:MAX_SUBJECTS],
            evidence=evidence,
            remedy=f"{_remedy(flat, stall)} If it is meant to be shut, use --ignore dead-units.",
        )


def _is_to_blame(flat: FlatActivation) -> bool:
    """With no gradient at all, a last activation is a met hinge, and a hidden one is behind another
    that is dead, or behind weights of zero."""
    return flat.input_max != 0 and (flat.is_hidden if flat.is_pulled is None else flat.is_pulled)


def _remedy(flat: FlatActivation, stall: _Stall) -> str:
    if (flat.input_max or 0.0) > LARGE_INPUT:
        return (
            "Scale that layer's inputs to about 1: standardise the data, or add a norm before it."
        )
    if not flat.is_hidden and not flat.is_saturated:
        return f"Take the {flat.op} off the output, or use softplus to keep it positive."
    if stall.lr:
        return "Lower the learning rate, or warm it up: a large update is the likeliest cause."
    return "Check how that layer's weights and bias are initialised."
