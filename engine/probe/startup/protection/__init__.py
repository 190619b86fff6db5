"""Keeps a replayed script from changing the user's files, and from reporting to anyone."""


def protect() -> None:
    """For each Python process of a replay, before any of its own code."""
