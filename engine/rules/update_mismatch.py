"""An optimizer did not do what its algorithm says."""

from ..records.updates import UpdateChecked
from ..records.updates import UpdateMismatch as Mismatch
from .base import Context, Rule


class UpdateMismatch(Rule):
    name = "update-mismatch"
    summary = "an update or stored moment differs from the published rule"
    severity = "error"
    reads = (Mismatch, UpdateChecked)
    superseded_by = ("non-finite",)
    explanation = """\
A sample of each parameter's elements is read before and after `step()`, and the step is worked out
again in float64 from the published algorithm and that group's settings. The new weight, or a moment
in `optimizer.state`, was further from the result than rounding in its dtype can explain.

It is an error in a class from the tested list, or one with a registered oracle. It is a warning in
a class of your own, which is matched by its name, settings and state. If a known slip reproduces
the numbers, the finding names it: weight decay coupled, missing, doubled or applied after the
update; bias correction missing or off by a step; eps inside the root; another group's settings; an
ignored option; no update at all. For Adam, AdamW and SGD it also names any one line that is written
wrongly. A subclass or variant whose next steps do not fit that slip has the finding withdrawn.

If your class differs on purpose, give it an oracle with `engine.register_oracle`, or pass
`--ignore update-mismatch`.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._accused: dict[str, int] = {}  # by class, the track on which that began

    def observe(self, record: Mismatch | UpdateChecked) -> None:
        if isinstance(record, Mismatch):
            self._accused.setdefault(record.optimizer, record.track)
            self._mismatched(record)
        elif record.is_variant:
            for optimizer in [name for name, t in self._accused.items() if t == record.track]:
                del self._accused[optimizer]
                self.withdraw(optimizer)

    def _mismatched(self, record: Mismatch) -> None:
        rule = f"the {record.algorithm} rule" if record.algorithm else "its registered oracle"
        message = (
            f"{record.optimizer} did not follow {rule} for {self.listed(record.params)} "
            f"in group {record.group}: {record.slip or self._difference(record)}."
        )
        self.report(
            record.optimizer,  # one mistake in a class shows in all its groups and instances
            record.step,
            message,
            place=record.place,
            params=record.params,
            severity="error" if record.known else "warning",
            evidence=self._evidence(record),
            remedy=_remedy(record),
        )

    def _difference(self, record: Mismatch) -> str:
        return f"{record.quantity} became {record.actual:.8g}, not {record.expected:.8g}"

    def _evidence(self, record: Mismatch) -> list[str]:
        subject = self.names.param(record.params[0]) + (str(record.element or ""))
        if record.quantity != "weight":
            subject = f"{record.quantity} of {subject}"
        error = abs(record.actual - record.expected)
        lines = [f"{subject}: expected {record.expected:.8g}, actual {record.actual:.8g}"]
        if record.before is not None:
            wanted, made = record.expected - record.before, record.actual - record.before
            lines.append(
                f"change from {record.before:.8g}: expected {wanted:.5g}, actual {made:.5g}"
            )
        lines.append(
            f"the error, {error:.2g}, is {error / record.tolerance:.3g} times the tolerance; "
            f"{record.elements_off} of {record.elements} sampled elements are off ({record.kernel})"
        )
        if record.also:
            lines.append(f"also off: {', '.join(record.also)}")
        return lines


def _remedy(record: Mismatch) -> str:
    if "listed twice" in record.slip:
        return "Give each parameter to the optimizer once; tied weights are one parameter."
    if not record.algorithm:
        return "Compare step() with the oracle that was registered for it."
    if record.known:
        return (
            "This is a fault in the library or its kernel. Try fused=False, foreach=False or "
            "float32 weights, and report it with the versions."
        )
    return (
        f"Compare {record.optimizer}.step() with the published rule. If it differs on purpose, "
        "describe it with engine.register_oracle."
    )
