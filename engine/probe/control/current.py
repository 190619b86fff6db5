"""The batch, loss, model and optimizer of the step at which the script is paused."""

from typing import Any

from ..training.rows import Microbatch
from ..training.state import LoopState


def current_step(state: LoopState) -> dict[str, Any]:
    """By those four names. What is not known is left out."""
    latest = state.feed.held[-1] if state.feed.held else None
    tracks = state.unstepped or sorted(state.tracks, key=lambda track: -track.last_step_number)
    trained = (p.model.root() for track in tracks for p in track.params[:1] if p.model)
    found = {
        "batch": latest and _batch(latest),
        "loss": latest and latest.loss,
        "model": next(filter(_is_there, trained), latest and latest.model and latest.model()),
        "optimizer": next(filter(_is_there, (track.optimizer() for track in tracks)), None),
    }
    return {name: value for name, value in found.items() if value is not None}


def _is_there(value: Any) -> bool:
    return value is not None


def _batch(microbatch: Microbatch) -> Any:
    """A dict if the model takes its inputs by name, and else the inputs and then the targets."""
    inputs = microbatch.parts[0].inputs if microbatch.parts else []
    targets = [part.target for part in microbatch.parts if part.target is not None][:1]
    if inputs and not any(name[:1].isdigit() for name, _ in inputs):
        named = dict(inputs)
        return named if "labels" in named or not targets else {"target": targets[0], **named}
    given = {tensor.data_ptr() for _, tensor in inputs}
    tensors = [*(t for _, t in inputs), *(t for t in targets if t.data_ptr() not in given)]
    return tuple(tensors) if len(tensors) > 1 else next(iter(tensors), None)
