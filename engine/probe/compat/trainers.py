"""Where trainers count their steps and epochs, which the user's code may read in a step."""

from typing import Any

_LOOP = ("fit_loop", "epoch_loop")
_LIGHTNING = (
    (*_LOOP, "automatic_optimization", "optim_progress", "optimizer", "step", "total", "completed"),
    (*_LOOP, "manual_optimization", "optim_step_progress", "total", "completed"),
    ("fit_loop", "epoch_progress", "current", "completed"),
)
# By the name of a base class: the attributes that lead from an instance to each count.
_COUNTERS = {
    "LightningModule": [("_trainer", *path) for path in _LIGHTNING],
    "TrainerState": [("global_step",), ("epoch",)],
}


def counter_paths(value: Any) -> list[tuple[str, ...]]:
    return [path for kind in type(value).__mro__ for path in _COUNTERS.get(kind.__name__, ())]
