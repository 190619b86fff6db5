"""Recordings: writing them, finding them, and reading them back."""

from .file import is_recording
from .format import RecordingError
from .reader import Recording
from .recorder import Recorder
from .repeats import RestartComparison, repeat_verdict

__all__ = [
    "Recorder",
    "Recording",
    "RecordingError",
    "RestartComparison",
    "is_recording",
    "repeat_verdict",
]
