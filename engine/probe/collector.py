"""Keeps a walked graph from bringing on full garbage collections.

The walk gives each node a Python object, which lives as long as the graph. Those that a collection
of the middle generation finds count as long-lived, and enough of them start a full collection: a
fifth of a second with torch loaded.
"""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

LARGE_GRAPH_NODES = 700  # the objects that start a young collection, by default
YOUNG_COLLECTIONS_A_STEP = 4


def collect_before_walk(expected_nodes: int) -> None:
    """If the middle generation's turn would come during this step, take it now."""
    if expected_nodes >= LARGE_GRAPH_NODES and gc.isenabled():
        young_collections = gc.get_count()[1]
        if young_collections > max(gc.get_threshold()[1] - YOUNG_COLLECTIONS_A_STEP, 0):
            gc.collect(1)


def without_collector(function: Callable[..., Result], *args: Any) -> Result:
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return function(*args)
    finally:
        if was_collecting:
            gc.enable()
