"""What checks are told of the training loop.

A live event holds the script's tensors, so a check must not keep one. Facts hold only numbers and
the probe's own objects. On an accelerator, they come on entry to the next backward or step.
"""

import weakref
from collections.abc import Sequence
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
from .parameters import Param, Track


class ModuleCall(NamedTuple):
    """The outermost call of a module, outside any backward."""

    module: Module
    inputs: Sequence[Any]  # its arguments, by position and by keyword
    grad_enabled: bool  # in the script; checks always run with no grad
    first_node: int  # the number that the first node made in it will get


class LiveBackward(NamedTuple):
    """A top-level pass that accumulates into `.grad`: one microbatch."""

    pending: PendingBackward  # stands for this pass in later events
    step: int
    microbatch: int
    place: Place | None
    roots: Sequence[Any]
    graph: Graph
    layout: Layout
    saved: SavedBytes
    params: list[Param]  # these three grow if a nested pass reaches more
    tensors: list[Tensor]  # those that receive the gradients of `params`
    tracks: list[Track]
    loss: float | None  # free of the scale
    scale: float | None  # GradScaler's, if it scaled this loss
    held_norms: Norms | None  # of `.grad` on entry; None if there was none at all


class NestedBackward(NamedTuple):
    """A reentrant checkpoint's own pass, inside `outer`."""

    outer: LiveBackward
    roots: Sequence[Any]
    graph: Graph
    layout: Layout


class BackwardFacts(NamedTuple):
    pending: PendingBackward
    step: int
    microbatch: int
    place: Place | None
    params: list[Param]
    tracks: list[Track]
    loss: float | None
    scale: float | None
    held_norms: Norms | None
    grad_norms: Norms  # free of the scale


class LiveStep(NamedTuple):
    """One call of a real optimizer's `step`."""

    optimizer: Any
    track: Track
    step: int
    track_step: int
    place: Place | None
    params: list[Param]  # all of the optimizer's, in the order of its groups
    tensors: list[Tensor]
    active: list[int]  # the indices of those that have a gradient
    active_params: list[Param]
    grad_norms: Norms  # of the active ones, free of the scale
    grad_scale: float | None  # if a fused optimizer is given gradients that are still scaled
    inputs: StepInputs | None  # None for an optimizer inside another, which shares its track


class StepFacts(NamedTuple):
    """Of an outermost step. The norms cover the active parameters."""

    optimizer: weakref.ref[Any]
    track: Track
    step: int
    track_step: int
    place: Place | None
    params: list[Param]
    active: list[int]
    active_params: list[Param]
    grad_norms: Norms
    delta_norms: list[float]  # these two are empty if the weights cannot be read
    weight_norms: list[float]


class Clip(NamedTuple):
    """One of the clipping functions of `torch.nn.utils` is about to run."""

    limit: float | None
    place: Place | None


class ScaleRead(NamedTuple):
    """The script asks GradScaler for its scale."""


class SwitchToEval(NamedTuple):
    module: Module
    place: Place | None
    caller: CodeType | None  # the user's function that calls `eval()`


class Save(NamedTuple):
    content: Any  # as given to `torch.save`


class FunctionCall(NamedTuple):
    """A custom `autograd.Function` is applied with grad enabled. Seen only under `--gradcheck`."""

    function: Any
    arguments: Sequence[Any]
    keywords: dict[str, Any]


LoopCall = Clip | ScaleRead | SwitchToEval | Save | FunctionCall


class Exit(NamedTuple):
    traceback: TracebackType | None  # of the exception or SystemExit that ends the script
    was_stopped: bool  # by the user or by `--max-steps`
