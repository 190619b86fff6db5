"""Answers the dashboard's questions about a paused script."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from msgspec.structs import replace
from torch import Tensor

from ...records.commands import Evaluate, Inspect
from ...records.inspection import Evaluation, Inspection, TensorView
from ..compat.state import local_shard, unobserved
from ..script.frames import user_frame

if TYPE_CHECKING:
    from ..session import Probe


class Questions:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def answer(self, command: Evaluate | Inspect) -> None:
        probe = self._probe
        was_active, probe.active = probe.active, False  # a backward at the prompt is no microbatch
        try:
            if isinstance(command, Evaluate):
                probe.emit(_evaluate(command))
            else:
                probe.emit(self._inspect(command))
        finally:
            probe.active = was_active

    def _inspect(self, command: Inspect) -> Inspection:
        try:
            views = unobserved(self._views, command.param)
            error = "" if views else "this tensor no longer exists"
        except Exception as failure:
            views, error = [], f"cannot read this tensor: {failure}"
        return Inspection(request=command.request, param=command.param, views=views, error=error)

    def _views(self, param_id: int) -> list[TensorView]:
        from .inspection import view_tensor

        param = self._probe.catalog.by_id(param_id)
        weight = param.tensor() if param else None
        if param is None or weight is None:
            return []
        change, estimated = self._probe.updates.last_change(param)
        if change is not None and change.numel() == weight.numel():
            change = change.reshape(weight.shape)
        tensors = {"weight": weight, "gradient": weight.grad, "last update": change}
        for track in param.tracks:
            state = getattr(track.optimizer(), "state", {}).get(weight, {})
            if isinstance(state, dict):
                tensors.update({str(k): v for k, v in state.items() if isinstance(v, Tensor)})
        views = [
            view_tensor(role, tensor if (shard := local_shard(tensor)) is None else shard)
            for role, tensor in tensors.items()
            if tensor is not None
        ]
        return [
            replace(v, estimated=True) if estimated and v.role == "last update" else v
            for v in views
        ]


def _evaluate(command: Evaluate) -> Evaluation:
    from .prompt import evaluate

    text, failed = evaluate(command.source, user_frame() or sys._getframe())
    return Evaluation(request=command.request, text=text, failed=failed)
