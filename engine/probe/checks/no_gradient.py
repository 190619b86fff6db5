"""Finds an optimizer's trainable parameters that no backward reaches."""

from ...records.evidence import IdleParams
from ..training.catalog import Param
from ..training.check import BackwardPass, Check, Update


class IdleParameters(Check):
    name = "no-gradient"

    def install(self) -> None:
        self._reached: list[Param] = []
        self._called: set[int] = set()

    def step_started(self, step: int) -> None:
        self._called = set(self.probe.modules.called)
        self.probe.modules.called.clear()

    def after_backward(self, backward: BackwardPass) -> None:
        self._reached = backward.params

    def before_update(self, update: Update) -> None:
        if update.settlement is None:
            return
        idle = []
        if len(update.active) < len(update.params) or 0 in update.grad_norms:
            norms = dict(zip(update.active, update.grad_norms, strict=True))
            reached = {param.id for param in self._reached}
            for feed in (*update.settlement.used, *update.settlement.dropped):
                reached.update(feed.params or ())
            idle = [
                param
                for index, param in enumerate(update.params)
                if norms.get(index, 0) == 0
                and (index not in norms or update.track.reached)
                and param.id not in reached
                and update.tensors[index].requires_grad
            ]
        if not idle and self not in update.track.notes:
            return
        state = ([param.id for param in idle], [p.id for p in idle if self._was_called(p)])
        if state != update.track.notes.get(self, ([], [])):
            update.track.notes[self] = state
            self.probe.emit(
                IdleParams(
                    step=update.step, track=update.track.id, params=state[0], called=state[1]
                )
            )

    def _was_called(self, param: Param) -> bool:
        owner = id(param.module())
        return owner in self._called or owner in self.probe.modules.called
