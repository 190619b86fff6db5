"""Recordings: writing them, finding them, and reading them back."""

from .format import RecordingError
from .recorder import Recorder

__all__ = ["Recorder", "RecordingError"]
