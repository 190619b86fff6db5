"""What checks are told of the training loop.

A live event holds the script's tensors and no values, and a check must not keep one. Facts hold
only numbers and the probe's own objects, and are filled in as the values arrive. That is at once on
the CPU, and from an accelerator by the end of the next backward.
"""

import weakref
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from types import CodeType, TracebackType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from ...records.base import Place
from ..graph.layouts import Layout
from ..graph.saved_bytes import SavedBytes
from ..graph.walk import Graph
from ..tensors.norms import Norms
from .accumulation import PendingBackward, StepInputs
from .checkpoints import SavedOptimizer
from .parameters import Param, Track


class ModuleCall(NamedTuple):
    """The outermost call of a module, outside any backward."""

    module: Module
    inputs: Sequence[Any]  # its arguments, by position and by keyword
    grad_enabled: bool  # in the script; checks always run with no grad
    first_node: int  # the number that the first node made in it will get
    keywords: Sequence[str] = ()  # the names of the last of `inputs`


class LayerCall(NamedTuple):
    """A call of a module within a `ModuleCall` that a check has asked to look inside."""

    module: Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    depth: int  # 0 for the outermost module itself
    first_node: int


class LossCall(NamedTuple):
    """A loss function of `torch.nn.functional` has returned, outside any backward."""

    function: str
    arguments: Mapping[str, Any]  # by name, with the defaults: "input", "target", "reduction", ...
    loss: Any
    place: Place | None


@dataclass(slots=True, eq=False)
class BackwardFacts:
    pending: PendingBackward  # stands for this pass in later events
    step: int
    microbatch: int
    place: Place | None
    params: list[Param]  # these two grow if a nested pass reaches more
    tracks: list[Track]
    by_grad_scaler: bool = False  # it has scaled the loss
    has_loss: bool = False  # each root is one number
    # With the loss:
    loss: float | None = None  # free of the scale
    scale: float | None = None  # the loss scale, if there is one
    held_norms: Norms | None = None  # of `.grad` on entry; None if there was none at all
    # After the pass:
    grad_norms: Norms = field(default_factory=list)  # free of the scale
    grad_norm: float | None = None  # their total


class LiveBackward(NamedTuple):
    """A top-level pass that accumulates into `.grad`: one microbatch."""

    facts: BackwardFacts
    thread: int  # that called it; on an accelerator, its nodes run on others
    roots: Sequence[Any]
    graph: Graph
    layout: Layout
    saved: SavedBytes
    tensors: list[Tensor]  # those that receive the gradients of `facts.params`
    adds_to_gradients: bool  # some `.grad` is there already


class NestedBackward(NamedTuple):
    """A reentrant checkpoint's own pass, inside `outer`."""

    outer: LiveBackward
    roots: Sequence[Any]
    graph: Graph
    layout: Layout


@dataclass(slots=True, eq=False)
class StepFacts:
    """Of one call of a real optimizer's `step`. The norms cover the active parameters."""

    optimizer: weakref.ref[Any]
    track: Track
    step: int
    microbatches: int  # the backwards of this step so far
    place: Place | None
    params: list[Param]  # all of the optimizer's, in the order of its groups
    active: list[int]  # the indices of those that have a gradient
    active_params: list[Param]
    is_main: bool  # False for an optimizer inside another, which shares its track
    trainable: list[bool]  # for each of `params`
    called: Set[int]  # the ids of the modules that have been called in this step
    # With the gradients:
    track_step: int = 0
    is_skipped: bool = False  # by a fused optimizer, to which GradScaler has handed an overflow
    grad_scale: float | None = None  # if a fused optimizer is given gradients that are still scaled
    grad_norms: Norms = field(default_factory=list)  # free of the scale
    # These three are only for a main step that is not skipped.
    grad_norm: float | None = None  # their total
    norm_before_clip: float | None = None  # None if nothing was clipped
    inputs: StepInputs | None = None
    # After the outermost step. They stay empty if the weights cannot be read.
    delta_norms: list[float] = field(default_factory=list)
    weight_norms: list[float] = field(default_factory=list)
    delta_norm: float | None = None  # the totals, which may cover idle parameters too
    weight_norm: float | None = None


class LiveStep(NamedTuple):
    facts: StepFacts
    optimizer: Any
    tensors: list[Tensor]  # of `facts.params`
    calls: int  # the track's earlier main steps, fused skips included
    is_one_of_many: bool  # of this step's optimizers, as where each parameter has its own


class GradientCall(NamedTuple):
    """A step's calls of `torch.func.grad` or `autograd.grad`: see `gradient_calls.py`."""

    step: int
    place: Place | None
    loss: float | None
    grad_norm: float | None  # None where an optimizer is about to be given the gradients


class Clip(NamedTuple):
    """One of the clipping functions of `torch.nn.utils` is called, or accelerate's."""

    limit: float | None
    place: Place | None
    tensors: Sequence[Tensor] | None = None  # the parameters that it was given, if they were seen


class ScaleRead(NamedTuple):
    """The script asks GradScaler for its scale."""


class SwitchToEval(NamedTuple):
    module: Module
    place: Place | None
    caller: CodeType | None  # the user's function that calls `eval()`


class Save(NamedTuple):
    content: Any  # as given to `torch.save`


class FileLoad(NamedTuple):
    """`torch.load` has returned a dict."""

    content: dict[Any, Any]


class WeightsLoad(NamedTuple):
    """A module's `load_state_dict` has returned, or transformers' `from_pretrained` is about to."""

    module: Module
    given: dict[Any, Any] | None  # None where only the names below are known
    missing: Collection[str]
    unexpected: Collection[str]
    place: Place | None


class OptimizerLoad(NamedTuple):
    """An optimizer's `load_state_dict` has returned."""

    optimizer: Any
    saved: SavedOptimizer
    place: Place | None


class OptimizerBuilt(NamedTuple):
    """By its constructor, and not by unpickling. It may have no groups yet."""

    optimizer: Any
    place: Place | None


class SchedulerBuilt(NamedTuple):
    """One of torch's constructors has returned. That of a subclass may still be running."""

    scheduler: Any
    place: Place | None


class Differentiation(NamedTuple):
    """`autograd.grad` or `torch.func.grad` is called in a process that has run no backward."""


class FunctionCall(NamedTuple):
    """A custom `autograd.Function` is applied with grad enabled. Seen only under `--gradcheck`."""

    function: Any
    arguments: Sequence[Any]
    keywords: dict[str, Any]


Load = FileLoad | WeightsLoad | OptimizerLoad
Built = OptimizerBuilt | SchedulerBuilt
LoopCall = ScaleRead | SwitchToEval | Save | Load | Built | Differentiation | FunctionCall


class Exit(NamedTuple):
    traceback: TracebackType | None  # of the exception or SystemExit that ends the script
    was_stopped: bool  # by the user or by `--max-steps`
