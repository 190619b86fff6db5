"""Recordings: writing them, finding them, and reading them back."""

from .format import RecordingError
from .reader import Recording
from .recorder import Recorder
from .repeats import repeat_verdict

__all__ = ["Recorder", "Recording", "RecordingError", "repeat_verdict"]
