"""The events of a training loop, and the interface of the checks that observe them."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor
from torch.nn import Module

from ...records.base import Place

if TYPE_CHECKING:
    from ..graph.walk import Graph
    from ..session import Probe
    from ..tensors.norms import Norms
    from .accumulation import Feed, Settlement
    from .catalog import Param
    from .tracks import Track


@dataclass(slots=True, eq=False)
class BackwardPass:
    """A top-level backward. Keep no reference to it: it holds the script's tensors."""

    roots: list[Any]
    graph: Graph  # after `before_backward`, only its first node is left; then none
    params: list[Param]  # grows if a nested pass reaches more
    tensors: list[Tensor]  # those that receive the gradients of `params`
    tracks: list[Track]
    place: Place | None
    reaches_inputs: bool  # some leaf is no parameter
    step: int = 0
    microbatch: int = 0
    reevaluation: bool = False  # in a closure that this step has called before
    # Known from `before_backward` on:
    loss: float | None = None  # free of the scale
    scale: float | None = None  # GradScaler's, if it scaled this loss
    held_norms: Norms | None = None  # of `.grad` on entry; None if there was none at all
    feed: Feed | None = None
    # Known in `backward_measured`:
    grad_norms: Norms = field(default_factory=list)  # free of the scale


@dataclass(slots=True, eq=False)
class Update:
    """One call of a real optimizer's `step`. Keep no reference to it."""

    optimizer: Any
    track: Track
    outermost: bool  # False for the optimizer inside a wrapper, which has no statistics
    place: Place | None
    params: list[Param]  # all of the optimizer's, in the order of its groups
    tensors: list[Tensor]
    step: int = 0
    track_step: int = 0
    closure_calls: int = 0
    notes: dict[Any, Any] = field(default_factory=dict)  # a check's own, from one hook to the next
    # Known from `before_update` on:
    active: list[int] = field(default_factory=list)  # indices of the params that have a gradient
    active_params: list[Param] = field(default_factory=list)
    grad_norms: Norms = field(default_factory=list)  # of the active ones, free of the scale
    grad_scale: float | None = None  # if a fused optimizer is given gradients still scaled
    settlement: Settlement | None = None  # the backwards that fed an outermost update
    # Known in `update_measured`, for the active ones; empty if the weights cannot be read:
    delta_norms: list[float] = field(default_factory=list)
    weight_norms: list[float] = field(default_factory=list)
    estimated: list[Param] = field(default_factory=list)  # these two may come from a sample


@dataclass(slots=True, eq=False)
class Stretch:
    """Routine steps that the checks were not shown, and what the last of them left."""

    track: Track
    params: list[Param]
    steps: int = 0
    grad_norms: Norms = field(default_factory=list)
    weight_norms: list[float] = field(default_factory=list)
    grad_ids: list[int] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # of the gradients


class Check:
    """Override what you need, and list the class in `registry.py`.

    All hooks but the two for roots run under the probe's lock, with no grad, no autocast and the
    script's modes switched off. A check that raises is switched off and listed as unchecked.
    """

    name: ClassVar[str]

    def __init__(self, probe: Probe) -> None:
        self.probe = probe

    def install(self) -> None:
        """Patch through `probe.patches`, and guard callbacks with `probe.guarded(self, ...)`."""

    def uninstall(self) -> None:
        """Also called when the check, or the whole probe, is switched off."""

    def optimizer_built(self) -> None:
        """Called early in its constructor."""

    def root_entered(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """An outermost module call, outside any backward, in the script's own grad mode."""

    def root_left(self, module: Module, output: Any) -> None:
        """Not called if the module raised."""

    def step_started(self, step: int) -> None:
        """At its first backward or update, so after its first forward."""

    def before_backward(self, backward: BackwardPass) -> None:
        """The loss is known, and the saved tensors are alive."""

    def nested_backward(self, backward: BackwardPass, graph: Graph) -> None:
        """A reentrant checkpoint is about to run a pass of its own inside `backward`."""

    def after_backward(self, backward: BackwardPass) -> None:
        """The gradients are in place, but their norms may not have arrived."""

    def backward_failed(self, backward: BackwardPass, error: BaseException) -> None: ...

    def backward_measured(self, backward: BackwardPass) -> None:
        """On an accelerator, this comes on entry to the next backward or update."""

    def before_update(self, update: Update) -> None:
        """After the closure's first return, if there is one. Never for a skipped step."""

    def after_update(self, update: Update) -> None: ...

    def update_measured(self, update: Update) -> None:
        """For outermost updates. On an accelerator, on entry to the next backward or update."""

    def update_skipped(self, track: Track) -> None:
        """GradScaler found an overflow."""

    def can_rest(self) -> bool:
        """Whether it can do without seeing the next steps, while they only repeat the last one."""
        return True

    def cruised(self, stretch: Stretch) -> None:
        """It has rested through these steps: see `cruise.py`."""

    def script_ending(self, traceback: TracebackType | None) -> None:
        """Once. The traceback is that of the exception or SystemExit that ends the script."""

    def finish(self) -> None:
        """The last chance to emit."""
