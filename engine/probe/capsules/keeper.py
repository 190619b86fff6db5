"""Decides when a step is kept: at a first error, and at the first few spikes."""

import functools
import math
import os
from typing import Any

from torch.nn import Module

from ...records.autograd import NonFinite
from ...records.evidence import LeftoverNonFinite, ScaledClip
from ...records.spikes import Spike
from ...records.updates import UpdateMismatch
from ..compat.lifetimes import never_free
from ..compat.modes import unobserved
from ..control.connection import Connection
from ..script.frames import frames_of, user_frames, users
from ..training.batches import LoadedBatch
from ..training.check import Check
from ..training.context import Context
from ..training.events import Exit, LiveBackward, LiveStep, LossCall, ModuleCall, StepFacts
from ..training.parameters import Track
from ..training.state import LoopState
from . import evidence
from .held import Microbatch
from .tape import Tape
from .writer import Writer

MAX_SPIKES = 4
MAX_BAD_LOSSES = 25  # whose evidence is read; a script may skip bad batches for ever
# The next step is kept once a loss scale has fallen this low, or has skipped this many in a row.
COLLAPSED_SCALE = 2.0**-10
STUCK_SKIPS = 100
SURELY_SCALED_LIMIT = 0.005  # a clip to less than this, once unscaled, is an error
NOT_OF_A_STEP = ("evaluation", "unused loss")


class Keeper(Check):
    """The first NaN or Inf is kept at once, since only later steps tell whether it does harm. If
    it does none, the first one that does is kept too."""

    name = "capsules"

    def __init__(self, context: Context, state: LoopState, connection: Connection) -> None:
        super().__init__(context)
        self._clock, self._tracks = state.clock, state.tracks
        self._tape = Tape(state)
        self._writer = Writer(state, context.settings, connection, self._tape)
        self._awaited, self._pid = connection.awaited, os.getpid()
        self._kept: list[int] = []  # the steps of errors
        self._due: int | None = None  # a bad step that is kept once its last microbatch is in
        self._cause_step: int | None = None  # where the latest NaN or Inf began
        self._is_done = False  # with errors
        self._spikes = self._bad_losses = 0
        self._skips = self._skipped_at = 0  # by a loss scale, and the step of those
        self._updates = self._updated_step = 0  # likewise, by optimizers
        self._optimizers = self._version = 0  # how many there were at that version of the tracks
        # Its next step is kept. By the time that a skip is known, the script may have moved on.
        self._collapsed: Track | None = None
        on_record: dict[Any, Any] = {
            NonFinite: self._non_finite,
            LeftoverNonFinite: self._leftover,
            Spike: self._spike,
            ScaledClip: self._scaled_clip,
            UpdateMismatch: self._update_mismatch,
        }
        for kind, hook in on_record.items():  # `later` makes a failure this check's own
            self._awaited[kind] = functools.partial(context.later, unobserved(hook))

    def close(self) -> None:
        self._awaited.clear()
        if os.getpid() == self._pid:
            self._tape.release()
            self._tape.forget_calls()
        else:
            never_free(self._tape)  # to free a device's memory can abort a forked process

    def batch_loaded(self, batch: LoadedBatch) -> None:
        self._tape.wants_mark = True

    def forward_began(self, call: ModuleCall) -> None:
        self._tape.called(call)

    def loss_computed(self, call: LossCall) -> None:
        self._tape.loss_computed(call.arguments.get("target"))

    def model_deleted(self, model: Module) -> None:
        self._keep_due()
        self._tape.model_deleted(model)

    def loss_measured(self, backward: LiveBackward) -> None:
        facts, tape = backward.facts, self._tape
        microbatch = tape.close_microbatch(backward)
        if self._collapsed and not self._is_done:
            if self._collapsed in (facts.tracks or [self._collapsed]):
                self._due = facts.step
        if self._due is not None or not math.isfinite(facts.loss or 0.0):
            self._unhealthy(backward, microbatch)
        if not facts.tracks:  # the script updates its weights by hand
            if facts.step >= tape.learn_at_step:
                tape.learn(facts.step)
            tape.loosen()

    def _unhealthy(self, backward: LiveBackward, microbatch: Microbatch) -> None:
        facts = backward.facts
        if self._is_done or facts.pending.reevaluation:  # a line search tries bad weights
            return
        if not math.isfinite(facts.loss or 0.0) and self._bad_losses < MAX_BAD_LOSSES:
            self._bad_losses += 1
            microbatch.evidence = evidence.of_graph(backward.graph.nodes)
        if self._collapsed or not self._kept:
            self._due = facts.step
            if not (facts.tracks and self._has_more_to_come()):
                self._keep_due(backward)

    def _has_more_to_come(self) -> bool:
        tape = self._tape
        return len(tape.microbatches) < tape.usual_microbatches and tape.holder.is_within_budget

    def step_began(self, step: LiveStep) -> None:
        if step.facts.step >= self._tape.learn_at_step:
            self._tape.learn(step.facts.step)
        if self._due is not None:
            self._keep_due()
        elif self._bad_losses and any(map(_is_trained_on, self._tape.microbatches)):
            # From an accelerator, the record of that harm would come after the update.
            self._harm(step.facts.step)

    def step_measured(self, facts: StepFacts) -> None:
        """With several optimizers, the calls before one's update may serve another's backward."""
        if self._version != self._tracks.version:
            self._version, self._optimizers = self._tracks.version, len(list(self._tracks))
        if self._optimizers > 1:
            self._updates = self._updates + 1 if self._updated_step == facts.step else 1
            self._updated_step = facts.step
            if self._updates < self._optimizers:
                return
        self._tape.release()

    def step_skipped(self, track: Track, scale: float | None) -> None:
        self._keep_due()
        self._tape.release()
        self._skips = self._skips + 1 if self._skipped_at == self._clock.step else 1
        self._skipped_at = self._clock.step  # which stands still until an update
        if (scale or 1.0) <= COLLAPSED_SCALE or self._skips >= STUCK_SKIPS:
            self._collapsed = track
            self._is_done |= self._clock.step in self._kept

    def script_ended(self, ending: Exit) -> None:
        if self._due is not None:
            frames = [frame for frame, _ in users(frames_of(ending.traceback))]
            if self._tape.calls:
                self._tape.close_at_exit(self._due, evidence.of_frames(frames))
            self._keep(self._due, frames=frames)

    def _non_finite(self, record: NonFinite) -> None:
        if record.scaled or record.reached in NOT_OF_A_STEP or record.outcome == "undone":
            return
        if not record.repeat:
            self._cause_step = record.step
        if record.outcome == "harm" and {record.step, self._cause_step} & {*self._kept}:
            self._is_done = True
        elif self._is_done:
            return
        elif record.reached == "exit":  # `script_ended` follows, and has the frames
            self._due = record.step if self._due is None else self._due
        elif record.outcome == "harm":
            self._harm(record.step)
        elif not self._kept and self._due is None:
            self._due = record.step
            if self._clock.step != record.step or not self._has_more_to_come():
                self._keep_due()

    def _leftover(self, record: LeftoverNonFinite) -> None:
        """No later step would be bad in a replay, which begins with no gradients."""
        self._is_done = True

    def _scaled_clip(self, record: ScaledClip) -> None:
        is_error = record.limit / record.loss_scale < SURELY_SCALED_LIMIT and record.loss_scale > 1
        if is_error and not self._kept:
            self._keep(record.step, was_bad=False)

    def _update_mismatch(self, record: UpdateMismatch) -> None:
        if record.known and not self._kept:
            self._keep(record.step, was_bad=False, is_written=True)

    def _spike(self, record: Spike) -> None:
        if self._spikes < MAX_SPIKES and record.step not in self._kept:
            self._spikes += 1
            self._writer.write_spike(record, list(user_frames()))

    def _harm(self, step: int) -> None:
        if not self._is_done and step not in self._kept:
            self._keep(step)
        self._is_done = True

    def _keep_due(self, backward: LiveBackward | None = None) -> None:
        if self._due is not None:
            self._keep(self._due, backward=backward)

    def _keep(self, step: int, frames: Any = None, **known: Any) -> None:
        self._due = None
        self._is_done |= self._collapsed is not None
        self._kept.append(step)
        self._writer.write_error(step, list(user_frames()) if frames is None else frames, **known)


def _is_trained_on(microbatch: Microbatch) -> bool:
    facts = microbatch.facts
    if facts is None or facts.by_grad_scaler or facts.pending.cleared_at:
        return False
    return not (math.isfinite(facts.loss or 0.0) or facts.pending.reevaluation)
