"""Says what is being trained, and on what."""

from .check import SetupCheck

__all__ = ["SetupCheck"]
