"""What the loop rules judge. Most are sent only when something unusual happens."""

from .base import Place, Record


class ReusedGradient(Record, frozen=True, kw_only=True, tag="reused_gradient"):
    """A step was given gradients that an earlier step had already used."""

    step: int
    track: int
    params: list[int]
    place: Place | None = None
