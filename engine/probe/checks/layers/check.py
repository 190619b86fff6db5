"""Decides in which steps the layers are measured.

The check is awake for one step in `TURN_STEPS`, to see whether any weight has stopped getting a
gradient. It looks at the layers in some of those turns: at first, when it has earned a look,
when a weight has newly stalled, and after a pause. For comparing runs, it takes fingerprints in the
first look, and in one after each of the first few calls of `eval()`, which may never be undone.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ...compat import nodes
from ...compat.features import Feature
from ...training.check import Check
from ...training.context import Context
from ...training.events import (
    BackwardFacts,
    Exit,
    LayerCall,
    LiveBackward,
    LoopCall,
    ModuleCall,
    SwitchToEval,
)
from ...training.parameters import Param
from .look import Look
from .rows import prints_of, record_of, rows_of
from .stalls import Examination, stalled_weights

FIRST_TURNS = (0, 4, 16)  # the steps of those that always look
# Large outputs make a look cost up to half of their step, which the count of tensors does not show.
# So looks are never closer than this, and a dead layer is still found within its rule's patience.
TURN_STEPS = 48
LEAST_GAP_SHARE = 0.01  # of the run so far, so that a long recording stays small
INCOME_SHARE = 0.1
INCOME_A_NODE = 0.001  # a step; a recurrent model has few weights and many ops
COST_A_TENSOR = 0.75
LEAST_COST = 4.0
FREE_EXAMINATIONS = 8
PRINTED_EVALUATIONS = 2
HIDDEN_STALL_TURNS = 6  # zero-initialised layers get their gradient long before


@dataclass(slots=True)
class _Turn:
    look: Look | None
    step: int | None = None  # known from its first backward on
    called: set[int] = field(default_factory=set)  # the ids of the outermost modules
    done: set[int] = field(default_factory=set)  # those called before the latest backward
    examination: Examination | None = None
    nodes: int = 0  # in its graphs
    reported_work: int = 0
    stalled: set[Param] = field(default_factory=set)


class LayersCheck(Check):
    name = "layers and dead units"
    needs = (Feature.NODE_ORDER, Feature.ORIGINS)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pace = context.pace(share=INCOME_SHARE, free_turns=len(FIRST_TURNS))
        self._stall_pace = context.pace(share=INCOME_SHARE / 2, free_turns=FREE_EXAMINATIONS)
        self._turn: _Turn | None = None
        self._next_pause: int | None = None
        self._cost, self._next_look_step = LEAST_COST, 0
        self._stalled: set[Param] = set()  # in the last turn
        self._stalled_turns = 0  # in a row
        self._is_look_wanted = False  # in the very next step
        self._are_prints_wanted = True  # in the next look
        self._evaluations_left = PRINTED_EVALUATIONS

    def forward_began(self, call: ModuleCall) -> None:
        if self._turn and self._turn.step is not None and self.loop.step_looks_complete:
            self._end_turn(self._turn)
            if not self._is_look_wanted:
                return
        if not call.grad_enabled:
            return
        turn = self._turn or self._begin_turn()
        if turn.look is None or turn.look.is_truncated:
            return
        if id(call.module) in turn.done:  # a later microbatch
            turn.look.look_away(call.first_node)
        elif _is_part_of_training(call):
            turn.called.add(id(call.module))
            self.context.look_inside()

    def layer_began(self, call: LayerCall) -> None:
        if self._turn and self._turn.look:
            self._turn.look.began(call)

    def layer_ended(self, call: LayerCall, output: Any) -> None:
        if self._turn and self._turn.look:
            self._turn.look.ended(call, output)

    def backward_began(self, backward: LiveBackward) -> None:
        if self._turn is None and self.loop.called_modules():
            return  # it has woken too late for this forward
        turn = self._turn or self._begin_turn()
        if turn.step not in (None, backward.facts.step):
            self._end_turn(turn)
            return
        turn.step, turn.done = backward.facts.step, set(turn.called)
        turn.nodes += len(backward.graph.nodes)
        if turn.look:
            turn.look.backward_began(backward)
            if not self._stalled.isdisjoint(backward.facts.params):
                turn.examination = Examination(self.context, turn.look, backward, self._stalled)
        if self._stalled_turns == HIDDEN_STALL_TURNS:
            self._say_what_is_hidden(backward)

    def backward_ended(self, backward: LiveBackward) -> None:
        turn = self._turn
        if turn is None or turn.look is None:
            return
        turn.look.backward_ended()
        examination, turn.examination = turn.examination, None
        if examination and examination.suspects:
            rows = rows_of(turn.look, self.loop)
            self.context.later(lambda: self.context.emit(examination.evidence(rows)))
        if not turn.reported_work:  # at once, since the script may pause here
            self._report(turn)

    def backward_failed(self, backward: LiveBackward, error: BaseException) -> None:
        if self._turn and self._turn.look:
            self._turn.examination = None
            self._turn.look.backward_ended()

    def backward_measured(self, facts: BackwardFacts) -> None:
        if self._turn:
            self._turn.stalled |= stalled_weights(facts)

    def loop_call(self, call: LoopCall) -> None:
        is_new = self.loop.has_started and self._evaluations_left and not self._are_prints_wanted
        if is_new and isinstance(call, SwitchToEval):
            self._evaluations_left -= 1
            self._is_look_wanted = self._are_prints_wanted = True
            self.context.wake()

    def resumed(self, until: int | None) -> None:
        self._next_pause = until
        self._is_look_wanted = True
        self.context.wake()

    def script_ended(self, ending: Exit) -> None:
        if self._turn:
            self._end_turn(self._turn)

    def close(self) -> None:
        if self._turn and self._turn.look:
            self._turn.look.close()
        self._turn = None

    def _begin_turn(self) -> _Turn:
        is_wanted, self._is_look_wanted = self._is_look_wanted, False
        looks = is_wanted or (self.loop.step >= self._next_look_step and self._pace.due(self._cost))
        self._turn = _Turn(Look(self.context, self._are_prints_wanted) if looks else None)
        self._are_prints_wanted &= not looks
        return self._turn

    def _end_turn(self, turn: _Turn) -> None:
        step = self.loop.step
        if turn.look:
            self._report(turn)  # if later passes have added to it, as a GAN's do
            self._cost = max(COST_A_TENSOR * turn.look.reader.work, LEAST_COST)
            self._next_look_step = step + int(LEAST_GAP_SHARE * step)
        if not turn.stalled <= self._stalled and self._stall_pace.due(self._cost):
            self._is_look_wanted = True
        self._stalled = turn.stalled
        self._stalled_turns = self._stalled_turns + 1 if turn.stalled else 0
        self.close()
        if not self._is_look_wanted:
            early = (first - step for first in FIRST_TURNS if first > step)
            gap = next(early, TURN_STEPS - step % TURN_STEPS)
            if self._next_pause is not None and step < self._next_pause <= step + gap:
                gap, self._is_look_wanted = self._next_pause - step, True
            self._pace.spend(-INCOME_A_NODE * turn.nodes * gap)
            self.context.rest(gap - 1)

    def _report(self, turn: _Turn) -> None:
        look, step = turn.look, turn.step
        if look and step is not None and look.reader.work > turn.reported_work:
            turn.reported_work, is_truncated = look.reader.work, look.is_truncated
            if rows := rows_of(look, self.loop):
                self.context.later(lambda: self.context.emit(record_of(step, rows, is_truncated)))
                if look.takes_prints:
                    self.context.later(lambda: self.context.emit(prints_of(step, look, rows)))

    def _say_what_is_hidden(self, backward: LiveBackward) -> None:
        graph = backward.graph.nodes
        if any(nodes.is_compiled(graph[at]) for at in backward.layout.opaque):
            text = "dead units in compiled code, although some weights there get no gradient"
            self.context.unchecked("dead units", text)


def _is_part_of_training(call: ModuleCall) -> bool:
    """A module may also only transform data, as torchvision's do."""
    has_weights = next(nn.Module.parameters(call.module), None) is not None
    return has_weights or any(type(i) is Tensor and i.requires_grad for i in call.inputs)
