from ..records.evidence import ScaledClip
from .base import Rule

# A limit this large, once divided by the scale, was meant for scaled gradients.
MEANT_LIMIT = 0.1
MEANT_LIMIT_IF_SCALE_READ = 0.005


class ScaledClipping(Rule):
    name = "scaled-clip"
    summary = "clipping came before unscaling"
    severity = "error"
    reads = (ScaledClip,)
    explanation = """\
`clip_grad_norm_` or `clip_grad_value_` shrank gradients that still carried the loss scale.
Unscaling then divides the clipped gradients again, so the real limit is thousands of times lower
than the one written, and moves with the scale.

It stays quiet if the clip changed nothing, or if the limit allows for the scale, as in
`max_norm * scaler.get_scale()`.

Unscale before clipping: with GradScaler, call `scaler.unscale_(optimizer)`.
"""

    def observe(self, record: ScaledClip) -> None:
        real_limit = record.limit / record.loss_scale
        meant = MEANT_LIMIT_IF_SCALE_READ if record.scale_was_read else MEANT_LIMIT
        if real_limit >= meant or record.loss_scale <= 1:
            return
        optimizer = self.names.optimizer(record.track)
        self.report(
            record.place,
            record.step,
            f"{optimizer}'s gradients were clipped to {record.limit:g} while still scaled by "
            f"{record.loss_scale:g}, so the real limit is {real_limit:.3g}.",
            place=record.place,
            subjects=[optimizer],
            evidence=[f"gradient norm {record.norm_before:.3g} became {record.norm_after:.3g}"],
            remedy="Unscale before clipping, as with scaler.unscale_(optimizer).",
        )
