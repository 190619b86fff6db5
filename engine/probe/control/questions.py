"""Answers the dashboard's questions about a paused script."""

from dataclasses import replace

from torch import Tensor

from ...records.batches import BatchContents
from ...records.commands import Evaluate, Inspect, Question, ShowBatch
from ...records.inspection import Answer, Inspection, TensorView
from ..compat.modes import unobserved
from ..tensors.randomness import random_states_kept
from ..training.changes import LastChanges
from ..training.guard import Guard
from ..training.state import LoopState


class Questions:
    def __init__(self, guard: Guard, state: LoopState, changes: LastChanges) -> None:
        self._guard, self._state, self._changes = guard, state, changes

    def answer(self, command: Question) -> Answer:
        from . import prompt

        with self._guard.suspended():  # a backward at the prompt is no microbatch
            if isinstance(command, Evaluate):
                return prompt.answer(command, self._state)
            return self._inspect(command) if isinstance(command, Inspect) else self._batch(command)

    @unobserved
    def _batch(self, command: ShowBatch) -> BatchContents:
        from .batch_rows import batch_contents

        try:
            with random_states_kept():  # the script's own decoder is called
                return batch_contents(self._state.feed, command.request)
        except Exception as failure:
            return BatchContents(request=command.request, error=f"Cannot read the batch: {failure}")

    def _inspect(self, command: Inspect) -> Inspection:
        try:
            views = self._views(command.param)
            error = "" if views else "this tensor no longer exists"
        except Exception as failure:
            views, error = [], f"cannot read this tensor: {failure}"
        return Inspection(request=command.request, param=command.param, views=views, error=error)

    @unobserved
    def _views(self, param_id: int) -> list[TensorView]:
        from .inspection import view_tensor

        param = self._state.catalog.by_id(param_id)
        weight = param.tensor() if param else None
        if param is None or weight is None:
            return []
        change, estimated = self._changes.of(param)
        if change is not None and change.numel() == weight.numel():
            change = change.reshape(weight.shape)
        tensors = {"weight": weight, "gradient": weight.grad, "last update": change}
        for track in param.tracks:
            state = getattr(track.optimizer(), "state", {}).get(weight, {})
            if isinstance(state, dict):
                tensors.update({str(k): v for k, v in state.items() if isinstance(v, Tensor)})
        views = [view_tensor(role, t) for role, t in tensors.items() if t is not None]
        return [
            replace(v, estimated=True) if estimated and v.role == "last update" else v
            for v in views
        ]
