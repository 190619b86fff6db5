"""Follows two runs of one rank from step to step, and says what first set them apart.

A cause may lie well before the step at which the runs leave the tolerance, and rounding grows by
itself. So a step is blamed only where the gap between the runs jumps, and within that step only
the first thing that differs by more than what came before it could account for.
"""

from typing import Literal, NamedTuple

from ...records.batches import Role
from ...records.loop import Step
from .differences import Difference, Stage, differ, in_columns, in_starts, paired_updates
from .fingerprints import Batches, in_batches, in_layers, in_settings, in_shapes
from .moments import CLASS, Moment, Update

Kind = Literal["weights", "data", "forward", "gradient", "optimizer", "unknown"]

ROUNDING = 1e-6  # a relative gap below this is float32's own
RESOLUTION = 1e-7  # two float32 losses that are equal may hide this much
JUMP = 1_000  # a gap that grows by less may be an earlier one, amplified
NOISE = 10  # times the greatest gap so far, it may be the same one
SLOW_STEPS = 2  # a setting such as momentum shows only this much later
# These often differ between runs that compute the same, so they explain no change that comes later.
_IMPLEMENTATION = (CLASS, "foreach", "fused", "capturable", "differentiable")
_UNSEEN_BATCHES = "the recordings do not show whether the batches were the same"


class Cause(NamedTuple):
    kind: Kind
    step: int  # the first at which it differs
    subject: str | None
    text: str  # a sentence with no full stop, since the evidence may follow
    evidence: Difference | None = None


class _Setting(NamedTuple):
    since: int
    difference: Difference


class Tracer:
    def __init__(self, rtol: float, atol: float) -> None:
        self.suspect: Cause | None = None  # what differed while all the measurements were equal
        self._origin: Cause | None = None  # of the latest jump
        self._atol, self._least_gap = atol, max(rtol / NOISE, ROUNDING)
        self._peak = 0.0  # the greatest gap in the earlier steps
        self._first_gap_step: int | None = None
        self._harmless_role: int | None = None  # such tensors have differed to no effect
        self._settings: dict[tuple[int, str], _Setting] = {}  # those that differ, by turn and name
        self._knows_start = False

    def feed(self, a: Moment, b: Moment, found: list[Difference], parts: bool) -> None:
        """`parts`: the runs leave the tolerance at this step."""
        batches = in_batches(a, b)
        self._knows_start |= bool(a.starts and b.starts)
        has_news = self._note_settings(a, b)
        has_news |= batches.role is not None and batches.role != self._harmless_role
        gap = max([each.gap(self._atol) for each in found], default=0.0)
        may_differ = a.starts or a.layers or batches.role is not None or self._settings
        if may_differ and not (self._peak or self.suspect):
            self.suspect = self._before_the_loss(a, b, batches) or self._setting(a.step, None)
        if batches.role is not None and self._origin and self._origin.kind == "data":
            pass  # the batches go on differing
        elif gap > max(self._least_gap, JUMP * self._peak) or (parts and has_news):
            self._origin = self._explain(a, b, found, batches) or self._origin
        elif batches.role is not None:
            self._harmless_role = batches.role
        if gap and not self._peak:
            self._first_gap_step = a.step
        self._peak = max(self._peak, gap)

    def cause(self, step: int) -> Cause:
        """Of the parting at that step, which is the latest that was fed."""
        if cause := self._origin or self.suspect:
            return cause._replace(step=step) if cause.kind == "unknown" else cause
        since = step if self._first_gap_step is None else self._first_gap_step
        text = f"what differs first, at step {since}, is so small that it may be rounding"
        return _unknown(step, text)

    def _note_settings(self, a: Moment, b: Moment) -> bool:
        """True if one has begun to differ."""
        earlier, self._settings = self._settings, {}
        for turn, (x, y) in enumerate(paired_updates(a, b)):
            for name, found in in_settings(x, y, ROUNDING).items() if x and y else ():
                known = earlier.get((turn, name))
                self._settings[turn, name] = _Setting(known.since if known else a.step, found)
        return not self._settings.keys() <= earlier.keys()

    def _explain(
        self, a: Moment, b: Moment, found: list[Difference], batches: Batches
    ) -> Cause | None:
        """None if the jump may be no more than an earlier difference that has grown."""
        noise = max(self._least_gap, NOISE * self._peak)
        clear = [each for each in found if each.gap(self._atol) > noise]
        if not clear:
            return self._before_the_loss(a, b, batches) or self._setting(a.step, None)
        first = clear[0]
        if first.stage is Stage.RESULT:
            text = f"training is the same through step {a.step}, so look at what computes it"
            return Cause("unknown", a.step, first.quantity, f"{first.quantity} differs, but {text}")
        if first.stage is Stage.START:
            return self._start(a, b)
        x, y = paired_updates(a, b)[first.turn]
        assert x and y
        own = [each for each in found if each.turn == first.turn and each.stage < Stage.RESULT]
        clear = [each for each in clear if each.turn == first.turn and each.stage is first.stage]
        if first.stage is Stage.UPDATE and (setting := self._setting(a.step, first.turn)):
            if setting.step == a.step or not self.suspect:
                return setting
        if own[0].stage < Stage.UPDATE and (cause := self._before_the_loss(a, b, batches)):
            return cause
        if first.stage is Stage.LOSS:
            return self._forward(a, b, x, y, batches)
        if first.stage is Stage.GRADIENT:
            return self._gradient(a.step, x, y, own, clear, batches)
        return self._setting(a.step, first.turn) or _update(a.step, x, own, clear)

    def _before_the_loss(self, a: Moment, b: Moment, batches: Batches) -> Cause | None:
        if a.starts and (cause := self._start(a, b)):
            return cause
        step, outputs = a.step, in_layers(a, b, self._least_gap)
        since = f"The batches differ from step {step}"
        if batches.role not in (None, Role.LATER, self._harmless_role):
            if batches.role == Role.LABELS:
                return Cause("data", step, "labels", f"{since}, in their labels alone")
            return Cause("data", step, batches.name, f"{since}, in the argument `{batches.name}`")
        if outputs.layer == "":
            return Cause("data", step, None, since)
        # Without checksums, only the inputs' norms show that a layer was given the same.
        if outputs.layer and (batches.same_inputs or (a.layers and not a.layers.names[0])):
            text = f"`{outputs.layer}` is the first layer to differ, at step {step}"
            return Cause("forward", step, outputs.layer, text, outputs.evidence)
        return None

    def _start(self, a: Moment, b: Moment) -> Cause | None:
        at = f" at step {a.step}" if a.step else ""
        if shape := in_shapes(a, b):
            text = f"The models differ{at}, first in `{shape.parameter}`"
            return Cause("weights", a.step, shape.parameter, text, shape)
        apart = [d for d in in_starts(a, b, False) if d.gap(self._atol) > self._least_gap]
        if not apart:
            return None
        first, count = apart[0], len({each.parameter for each in apart})
        text = f"The starting weights differ{at}, in `{first.parameter}`"
        text += f" and {count - 1:,} more" if count > 1 else ""
        if first.quantity == "pattern":
            return Cause("weights", a.step, first.parameter, f"{text}: one norm, but other values")
        return Cause("weights", a.step, first.parameter, text, first)

    def _forward(
        self, a: Moment, b: Moment, x: Update, y: Update, batches: Batches
    ) -> Cause | None:
        step, earlier = a.step, self._origin or self.suspect
        if earlier and step - earlier.step <= SLOW_STEPS:
            return None
        outputs = in_layers(a, b, self._least_gap)
        if _moved_between_steps(x, y):
            return _unknown(step, "the weights are further apart than this step's updates explain")
        if batches.role == Role.LATER:
            text = f"a later call's `{batches.name}` differs, which may be data or a model's output"
            return _unknown(step, text)
        if batches.role is not None:
            return _unknown(step, "the batches differ, but have done so before to no effect")
        if not (self._knows_start and batches.same_inputs):
            return _unknown(step, _UNSEEN_BATCHES)
        if not batches.same_labels:
            same = "every layer's output is" if outputs.are_same else "the inputs are"
            return _unknown(step, f"{same} the same, but the labels were not seen")
        if outputs.are_same and differ(x.first_loss, y.first_loss):
            text = f"The loss is computed differently at step {step}"
            return Cause("forward", step, "loss", f"{text}, from the same outputs and labels")
        text = f"The forward pass differs at step {step}, on the same batch"
        return Cause("forward", step, None, f"{text}. No layer is known to differ there")

    def _gradient(
        self,
        step: int,
        x: Update,
        y: Update,
        own: list[Difference],
        clear: list[Difference],
        batches: Batches,
    ) -> Cause | None:
        upstream = max([d.relative for d in own if d.stage is Stage.LOSS], default=0.0)
        if max(d.gap(self._atol) for d in clear) < JUMP * max(upstream, RESOLUTION):
            return None
        raw: list[Difference] = []
        if x.backward and y.backward:
            listed = in_columns(x.backward, y.backward, "grad_norm", 0)
            noise = max(self._least_gap, NOISE * self._peak)
            raw = [each for each in listed if each.gap(self._atol) > noise]
            if not raw:
                return _changed_after_backward(step, x, y, clear)
        # A new model's loss may be the same for any batch.
        if x.loss is None or not (step or batches.same_inputs):
            return _unknown(step, _UNSEEN_BATCHES)
        text = f"The gradients differ at step {step}, although the loss does not"
        # A backward lists its parameters from the loss on.
        if first := next((each for each in raw or clear if each.parameter), None):
            text += f", first in `{first.parameter}`"
        return Cause("gradient", step, first and first.parameter, text, first)

    def _setting(self, step: int, turn: int | None) -> Cause | None:
        """The latest to have begun to differ. Another class explains all its other settings."""
        listed = [
            (-since, name != CLASS, name in _IMPLEMENTATION, at, found)
            for at, ((own, name), (since, found)) in enumerate(self._settings.items())
            if turn in (own, None) and (name not in _IMPLEMENTATION or step - since <= SLOW_STEPS)
        ]
        if not listed:
            return None
        since, *_, found = min(listed)
        return setting_cause(found, -since, f"from step {-since}")


def setting_cause(found: Difference, step: int, when: str) -> Cause:
    name = found.quantity
    text = f"The optimizer's {name} differ{'' if name == 'betas' else 's'} {when}"
    return Cause("optimizer", step, name, text, found._replace(quantity=""))


def furthest(differences: list[Difference]) -> Difference:
    """Of the first quantity among them, since that is the cause of those after it."""
    alike = [each for each in differences if each.quantity == differences[0].quantity]
    return max(alike, key=lambda each: each.relative)


def _unknown(step: int, why: str) -> Cause:
    return Cause("unknown", step, None, f"The cause is unknown: {why}")


def _update(step: int, x: Update, own: list[Difference], clear: list[Difference]) -> Cause | None:
    """Adam turns the rounding in a gradient of almost zero into an update of full size."""
    upstream = {d.parameter: d.relative for d in own if d.stage is Stage.GRADIENT}
    clear = [d for d in clear if d.parameter] or clear
    clear = [d for d in clear if d.relative > JUMP * upstream.get(d.parameter, 0.0)]
    if not clear:
        return None
    text = f"The updates differ at step {step}, although the gradients do not"
    are_all = x.written and 1 < len(x.written.names) <= len({d.parameter for d in clear})
    name = None if are_all else furthest(clear).parameter
    return Cause("optimizer", step, name, f"{text}, most in `{name}`" if name else text)


def _changed_after_backward(step: int, x: Update, y: Update, clear: list[Difference]) -> Cause:
    named = [each for each in clear if each.parameter]
    if lone := next((each for each in named if each.a is None or each.b is None), None):
        text = f"At step {step} both runs give `{lone.parameter}` a gradient, but only"
        side = "A" if lone.b is None else "B"
        return Cause("optimizer", step, lone.parameter, f"{text} {side}'s optimizer gets it")
    text = f"differ at step {step}, although the backward passes gave the same"
    if _was_clipped(x) or _was_clipped(y):
        return Cause("gradient", step, "clipping", f"The clipped gradients {text}")
    name = named[0].parameter if len(named) == 1 else None
    which = f"of `{name}`" if name else "that the optimizer got"
    return Cause("gradient", step, name, f"The gradients {which} {text}")


def _was_clipped(update: Update) -> bool:
    if not (update.written and isinstance(step := update.written.record, Step)):
        return False
    before, after = step.grad_norm_before_clip, step.grad_norm
    return before is not None and after is not None and after < before * (1 - ROUNDING)


def _moved_between_steps(x: Update, y: Update) -> bool:
    """The norms were equal after the last step, so only this step's updates should part them."""
    first, second = x.written and x.written.record, y.written and y.written.record
    if not (isinstance(first, Step) and isinstance(second, Step)):
        return False
    if first.weight_norm is None or second.weight_norm is None:
        return False
    moved = (first.delta_norm or 0.0) + (second.delta_norm or 0.0)
    return (
        abs(first.weight_norm - second.weight_norm) > moved + JUMP * RESOLUTION * first.weight_norm
    )
