"""Says so if this process has built an optimizer, and ends with no gradient and no step."""

from torch.utils.data import get_worker_info

from ...bounded import BoundedDict
from ...records.base import Place
from ...records.schedules import UnusedOptimizer
from ..training.check import Check
from ..training.context import Context
from ..training.events import (
    Differentiation,
    LoopCall,
    OptimizerBuilt,
    OptimizerLoad,
    SwitchToEval,
    WeightsLoad,
)

MAX_EVAL_SITES = 64


class NoTrainingCheck(Check):
    name = "no-training"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._built: tuple[str, Place] | None = None  # the first optimizer's class and line
        self._seen: set[type] = set()  # the kinds of call that there have been
        self._has_evaluated = False
        self._eval_calls: BoundedDict[tuple[int, Place | None], int] = BoundedDict(MAX_EVAL_SITES)

    def loop_call(self, call: LoopCall) -> None:
        self._seen.add(type(call))
        if isinstance(call, OptimizerBuilt) and call.place and not self._built:
            self._built = type(call.optimizer).__name__, call.place
        elif isinstance(call, SwitchToEval) and not self.loop.has_started:
            site = id(call.module), call.place
            self._eval_calls[site] = self._eval_calls.get(site, 0) + 1

    def evaluation_began(self) -> None:
        self._has_evaluated = True

    def process_ended(self) -> None:
        has_trained = self.loop.has_started or Differentiation in self._seen
        if self._built and not has_trained and not get_worker_info():
            self.context.emit(
                UnusedOptimizer(
                    optimizer=self._built[0],
                    loaded_weights=WeightsLoad in self._seen,
                    loaded_state=OptimizerLoad in self._seen,
                    evaluated=self._has_evaluated,
                    eval_calls=max(self._eval_calls.values(), default=0),
                    place=self._built[1],
                )
            )
