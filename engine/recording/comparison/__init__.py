"""Finds where two recorded runs part, and why.

`moments` gathers each run's records by step, `matching` lines the two runs up, `differences` lists
what differs within one step, and `causes` follows that from step to step. `setups` compares how the
runs began.
"""

from .causes import Cause
from .differences import ATOL, RTOL, Difference
from .matching import Comparison, Parting

__all__ = ["ATOL", "RTOL", "Cause", "Comparison", "Difference", "Parting"]
