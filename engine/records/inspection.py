"""Answers to questions asked of a paused script."""

from .base import Part, Place, Record


class Answer(Record):
    """It may hold weights or a sample's contents, so it is for the screen and is never written."""

    request: int


class TensorView(Part):
    """Statistics are over the finite elements, and None if there are none."""

    role: str  # "weight", "gradient", "last update", or an optimizer state's key
    shape: list[int]
    dtype: str
    elements: int
    zeros: int = 0
    nans: int = 0
    infs: int = 0
    low: float | None = None
    high: float | None = None
    mean: float | None = None
    std: float | None = None
    norm: float | None = None
    histogram: list[int] = []  # equal bins from low to high
    heat: list[list[float]] = []  # the largest magnitude in each block; NaN or Inf if it holds one
    estimated: bool = False  # from a sample


class Inspection(Answer, tag="inspection"):
    param: int
    views: list[TensorView] = []
    error: str = ""


class Evaluation(Answer, tag="evaluation"):
    text: str  # what it printed, then its value or its error
    failed: bool = False
    place: Place | None = None  # of the frame that `up` or `down` has moved to
    source: str = ""  # the text of that frame's file
