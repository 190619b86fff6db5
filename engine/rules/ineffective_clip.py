from ..records.schedules import Waste, WastedClip
from .base import Rule

MEASURING_LIMIT = 1e4  # a limit this large is how a script asks for the norm alone

_CAUSES: dict[Waste, tuple[str, str]] = {
    "no tensors": (
        "is given no parameters",
        "Pass model.parameters() anew on each call, or make a list of them once: a generator or "
        "a filter is empty after its first use.",
    ),
    "untrained": (
        "is given parameters that have no gradients and that no optimizer holds",
        "Clip the parameters that the optimizer holds.",
    ),
    "no gradients": (
        "runs while its parameters have no gradients",
        "Clip after backward() and before step().",
    ),
    "cleared": (
        "gets only gradients that are cleared before the next step of their optimizer",
        "Clip after backward() and before step(), and clip the parameters of the optimizer that "
        "is about to step. Under Lightning, set Trainer(gradient_clip_val=...).",
    ),
}


class IneffectiveClip(Rule):
    name = "ineffective-clip"
    summary = "clipping gets no gradients, or none that a step then uses"
    reads = (WastedClip,)
    superseded_by = ("stale-gradient",)
    explanation = f"""\
A line calls `clip_grad_norm_`, `clip_grad_value_` or accelerate's clip, and yet the optimizer got
unclipped gradients on 8 steps in a row. The clip:

- is given a generator or a `filter` that has been used up, as by the optimizer's constructor;
- comes before `backward()` or after `step()`, as any clip in Lightning's `training_step` does;
- or is given another model's parameters.

It stays quiet for a limit of {MEASURING_LIMIT:,.0f} or more, which only measures the norm. It also
does for frozen and idle parts, skipped steps, gradients that are copied out, weights that are then
updated by hand, and steps that another line clips. The finding is withdrawn if the line begins to
work. Loops with no optimizer, and clips in compiled code, are not judged.

Clip between `backward()` and `step()`. If the call is there only for the norm that it returns, use
`get_total_norm`, or `--ignore ineffective-clip`.
"""

    def observe(self, record: WastedClip) -> None:
        if not record.steps:
            self.withdraw(record.place)
        elif record.limit < MEASURING_LIMIT:
            optimizer, (cause, remedy) = self.names.optimizer(record.track), _CAUSES[record.waste]
            evidence = [f"{optimizer} got unclipped gradients on {record.steps} steps in a row"]
            if record.largest_norm:
                evidence.append(f"their norm was up to {record.largest_norm:.3g}")
            self.report(
                record.place,
                record.step,
                f"The clip to {record.limit:g} has no effect: it {cause}.",
                place=record.place,
                concerns=self.names.params_of(record.track),
                subjects=[optimizer],
                evidence=evidence,
                remedy=remedy,
            )
