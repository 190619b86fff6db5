"""Finds where a NaN or Inf arose. `check.py` is the way in."""
