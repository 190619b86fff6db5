"""The checks that run in the script's process, in the order in which they see each event."""

from .checks import Check

CHECKS: tuple[type[Check], ...] = ()
