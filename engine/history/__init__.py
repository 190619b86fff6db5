"""What a view draws from: a bounded model of a run, live or recorded."""

from .model import History
from .output import OutputLine
from .parameters import ParamPoint, ParamRow
from .points import Bucket, Point, SeriesKey
from .progress import RunState

__all__ = [
    "Bucket",
    "History",
    "OutputLine",
    "ParamPoint",
    "ParamRow",
    "Point",
    "RunState",
    "SeriesKey",
]
