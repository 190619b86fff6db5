"""The interface of a check."""

from typing import Any, ClassVar

from torch.nn import Module

from ..compat.features import Feature
from .batches import LoadedBatch
from .context import Context
from .events import (
    BackwardFacts,
    Clip,
    Exit,
    GradientCall,
    LayerCall,
    LiveBackward,
    LiveStep,
    LoopCall,
    LossCall,
    ModuleCall,
    NestedBackward,
    StepFacts,
)
from .parameters import Track


class Check:
    """Override the hooks that you need, and list the class in `checks/registry.py`.

    Hooks run under the probe's lock, with no grad, no autocast and the script's modes switched
    off. A check that raises is switched off and listed as unchecked. Its other methods must be
    private, so that a misspelt hook is an error rather than a check that never runs.
    """

    name: ClassVar[str]  # as shown under `unchecked`
    needs: ClassVar[tuple[Feature, ...]] = ()  # it does not run on a torch that lacks one
    hooks: ClassVar[list[str]] = []  # those that it overrides

    def __init_subclass__(cls) -> None:
        for name, value in vars(cls).items():
            if callable(value) and not name.startswith("_") and name not in HOOKS:
                raise TypeError(f"{cls.__name__}.{name} is none of the hooks: {', '.join(HOOKS)}")
        cls.hooks = [hook for hook in HOOKS if getattr(cls, hook) is not getattr(Check, hook)]

    def __init__(self, context: Context) -> None:
        self.context, self.loop = context, context.loop

    def batch_loaded(self, batch: LoadedBatch) -> None: ...

    def forward_began(self, call: ModuleCall) -> None: ...

    def forward_ended(self, call: ModuleCall, output: Any) -> None:
        """Not called if the module raised."""

    def layer_began(self, call: LayerCall) -> None:
        """Only after `context.look_inside()`."""

    def layer_ended(self, call: LayerCall, output: Any) -> None:
        """Not called if the module raised."""

    def loss_computed(self, call: LossCall) -> None: ...

    def evaluation_began(self) -> None:
        """Before the first of a run of module calls with no grad. It may be a teacher's, too."""

    def evaluation_ended(self) -> None:
        """Before the next call of a model with grad, the next backward, or the script's end."""

    def model_deleted(self, model: Module) -> None:
        """One that has been called is about to be freed. Weak references to it may be dead."""

    def backward_began(self, backward: LiveBackward) -> None:
        """The saved tensors are alive."""

    def loss_measured(self, backward: LiveBackward) -> None:
        """The loss has arrived, the saved tensors can be read, and no optimizer has stepped since.
        On an accelerator the pass itself may have run."""

    def backward_nested(self, nested: NestedBackward) -> None: ...

    def backward_ended(self, backward: LiveBackward) -> None:
        """The gradients are in place, but their norms may not have arrived."""

    def backward_failed(self, backward: LiveBackward, error: BaseException) -> None: ...

    def backward_measured(self, facts: BackwardFacts) -> None: ...

    def gradient_call_measured(self, call: GradientCall) -> None: ...

    def track_began(self, step: LiveStep) -> None:
        """Just before `step_began`, for the first main step of each track."""

    def step_began(self, step: LiveStep) -> None:
        """After the closure's first return, if there is one. The weights have not been written."""

    def gradients_measured(self, facts: StepFacts) -> None:
        """For a main step that is not skipped: its gradient norms and inputs have arrived."""

    def step_ended(self, step: LiveStep) -> None:
        """Not called if `step` raised."""

    def weights_written(self, step: LiveStep) -> None:
        """For a main step, once the wrappers around it have returned too."""

    def step_measured(self, facts: StepFacts) -> None:
        """For a main step that is not skipped: its deltas have arrived."""

    def step_skipped(self, track: Track, scale: float | None) -> None:
        """For an overflow, under the track's own scale. It comes in its turn among the facts."""

    def clipped(self, clip: Clip) -> None: ...

    def loop_call(self, call: LoopCall) -> None: ...

    def resumed(self, until: int | None) -> None:
        """The script goes on after a pause, perhaps until a step that somebody wants to see."""

    def script_ended(self, ending: Exit) -> None:
        """Called once, while the frames that the script ends in still hold their variables."""

    def process_ended(self) -> None:
        """After the script's atexit handlers. It is the last chance to emit."""

    def close(self) -> None:
        """Lets go of everything. Called when the check, or the whole probe, is switched off."""


HOOKS = tuple(name for name, value in vars(Check).items() if callable(value) and name[0] != "_")
# A check gets these even while it rests.
RARE_HOOKS = {"evaluation_began", "evaluation_ended", "model_deleted", "loop_call", "step_skipped"}
RARE_HOOKS |= {"track_began", "resumed", "script_ended", "process_ended", "close"}
