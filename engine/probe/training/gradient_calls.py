"""Follows training that never calls `backward`, but `torch.func.grad` or `torch.autograd.grad`.

Such calls also serve penalties, saliency maps and inner loops. So they count only in a process that
has run no backward, and only once an optimizer steps or the differentiated tensors have moved.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...bounded import BoundedDict
from ...records.base import Place
from ...records.loop import Backward, ManualUpdate
from ..compat import transforms
from ..compat.modes import in_backward, is_recording, unobserved
from ..script.frames import user_place
from ..tensors.norms import measure_norms, total
from ..tensors.readable import scalar
from ..tensors.snapshot import Snapshot
from .accumulation import MAX_PENDING, PendingBackward
from .events import GradientCall
from .state import LoopState

MAX_TRIALS = 64  # calls after which tensors that have not moved are taken to be fixed
MAX_PLACES = 8
_UNSEEN = (
    "training through torch.func.grad or autograd.grad: saved tensors, the origin of a NaN, "
    "the rules about gradients, and under vmap the loss and the norm"
)


@dataclass(slots=True, eq=False)
class _Call:
    place: Place | None
    tensors: int  # how many it differentiates
    is_batched: bool  # under `vmap`, so its values only tell whether there is a NaN
    step: int = 0
    loss: float | None = None
    grad_norm: float | None = None
    # Since the call before it on the same line:
    earlier: "_Call | None" = None
    delta_norm: float | None = None
    is_estimated: bool = False


class GradientCalls:
    def __init__(
        self, state: LoopState, notify: Callable[..., None], begin_step: Callable[[], None]
    ) -> None:
        self.waiting: deque[_Call] = deque(maxlen=MAX_PENDING)  # to be counted, or for a step
        self._state, self._notify, self._begin_step = state, notify, begin_step
        self._before: BoundedDict[Place | None, tuple[_Call, Snapshot]] = BoundedDict(MAX_PLACES)
        self._trials = 0
        self._is_training = False

    def forget(self) -> None:
        """A backward has come, or nothing has moved."""
        self.waiting.clear()
        self._before.clear()

    @unobserved
    def ended(
        self, roots: Sequence[Any], inputs: Sequence[Any], grads: Sequence[Any], creates_graph: bool
    ) -> bool:
        """True if the call has been counted as a step."""
        readback, has_optimizer = self._state.readback, any(True for _ in self._state.tracks)
        if len(roots) != 1 or not inputs or in_backward() or is_recording():
            return False
        if not (has_optimizer or self._is_training or self._trials < MAX_TRIALS):
            self.forget()
            return False
        root, depth, is_batched = transforms.unwrap(roots[0])
        # `torch.func` always makes a graph. Otherwise that shows a call inside a loss.
        if depth > 1 or (creates_graph and not depth):
            return False
        weights = [transforms.unwrap(tensor).tensor for tensor in inputs]
        if not (isinstance(root, Tensor) and roots[0].numel() == 1 and self._are_weights(weights)):
            return False
        call = _Call(user_place(), len(weights), is_batched)
        self.waiting.append(call)
        with transforms.switched_off():
            readback.collect()
            if not is_batched and (loss := scalar(root)) is not None:
                readback.numbers([loss], lambda got: setattr(call, "loss", got[0]))
            if has_optimizer:
                return False
            self._measure(call, weights, [transforms.unwrap(grad).tensor for grad in grads])
            self._count()
        return self._is_training

    def _are_weights(self, tensors: list[Any]) -> bool:
        """One bare tensor beside a model is its input, unless it is as large as the weights."""
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            return False
        if len(tensors) > 1 or isinstance(tensors[0], torch.nn.Parameter):
            return True
        return sum(map(Tensor.numel, self._state.catalog.called_parameters())) in (
            0,
            tensors[0].numel(),
        )

    def _measure(self, call: _Call, weights: list[Tensor], grads: list[Any]) -> None:
        readback = self._state.readback
        self._trials += 1
        measure_norms(readback, grads, lambda norms: setattr(call, "grad_norm", total(norms)))
        earlier, snapshot = self._before.get(call.place, (None, None))
        self._before[call.place] = call, Snapshot(weights)
        if snapshot and earlier and earlier.tensors == call.tensors:
            call.earlier = earlier
            call.is_estimated = bool(snapshot.sampled)
            snapshot.measure(readback, weights, functools.partial(self._moved, call))
        readback.send()

    def _moved(self, call: _Call, deltas: list[float], norms: list[float]) -> None:
        """Fresh random tensors lie further apart than their own size. A move to NaN counts."""
        call.delta_norm = total(deltas)
        if call.delta_norm and not call.delta_norm > 1.001 * (total(norms) or 0.0):
            self._is_training = True

    def _count(self) -> None:
        """With no optimizer, each call is a step."""
        state = self._state
        while self._is_training and self.waiting:
            state.outbox.connect()
            state.outbox.unchecked("gradient calls", _UNSEEN)
            self._begin_step()
            call = self.waiting.popleft()
            call.step = state.clock.step
            state.clock.backward_done(())
            state.readback.then(self._report, call, state.clock.now_s())

    def _report(self, call: _Call, time_s: float) -> None:
        emit, earlier, call.earlier = self._state.outbox.emit, call.earlier, None
        if earlier and call.delta_norm is not None:
            emit(
                ManualUpdate(
                    step=earlier.step,
                    delta_norm=call.delta_norm,
                    delta_estimated=call.is_estimated,
                    place=call.place,
                )
            )
        emit(
            Backward(
                step=call.step,
                microbatch=0,
                loss=call.loss,
                grad_norm=None if call.is_batched else call.grad_norm,
                saved_bytes=None,
                time_s=time_s,
            )
        )
        self._notify(
            "gradient_call_measured", GradientCall(call.step, call.place, call.loss, call.grad_norm)
        )

    @unobserved
    def feed_step(self) -> None:
        """An optimizer is about to step. Calls from other lines than the last were inner ones."""
        state, place = self._state, self.waiting[-1].place
        state.outbox.unchecked("gradient calls", _UNSEEN)
        calls = [call for call in self.waiting if call.place == place]
        state.readback.then(self._feed, calls, state.clock.step)
        self.forget()

    def _feed(self, calls: list[_Call], step: int) -> None:
        for call in calls:
            pending = PendingBackward(step, call.loss, call.place, False, False)
            self._state.accumulator.open(pending, [], [], None)
        loss = sum(call.loss or 0.0 for call in calls)
        self._notify("gradient_call_measured", GradientCall(step, calls[0].place, loss, None))
