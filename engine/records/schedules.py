"""Evidence of how the loop drives its optimizers: schedulers, clips, and no steps at all."""

from typing import Literal

from .base import Place, Record

Waste = Literal["no tensors", "untrained", "no gradients", "cleared"]


class SchedulerPace(Record, tag="scheduler_pace"):
    """How often a scheduler has been stepped. Sent ever more rarely, and once at its end."""

    step: int  # the first one of its optimizer's that it saw
    track: int
    scheduler: str  # its class
    optimizer_steps: int  # only a sample of them, while it moves on every step
    moves: int  # of those steps, the ones that found it further on
    quick_moves: int = 0  # of those, the ones that came a single step after the last
    length: int | None = None  # the calls of `step()` that it was built to get from there
    counts_batches: bool = False  # its class is made to be stepped on every batch
    is_last: bool = False  # it has been deleted, or the script has run to its end
    place: Place | None = None  # where it was built


class OrphanedScheduler(Record, tag="orphaned_scheduler"):
    """A scheduler goes on while its optimizer stands still. Another optimizer steps the same
    parameters, at a rate that does not change."""

    step: int  # at which it first did
    track: int  # the one that steps
    scheduler: str
    moves: int  # 0 if its own optimizer has stepped again after all
    lr: float | None = None  # of that track
    scheduled_lr: float | None = None
    place: Place | None = None


class RestartedSchedule(Record, tag="restarted_schedule"):
    """An optimizer's state was loaded, and its scheduler then counted from 0."""

    step: int
    track: int
    scheduler: str
    saved_lr: float
    saved_initial_lr: float
    base_lr: float  # the scheduler's
    first_lr: float  # the scheduler's at 0
    place: Place | None = None
    loaded_at: Place | None = None


class WastedClip(Record, tag="wasted_clip"):
    """A line clips again and again, no step gets what it clipped, and steps go unclipped."""

    step: int  # the first such step
    track: int  # of the latest step that went unclipped
    steps: int  # in a row; 0 if the line has turned out to work after all
    limit: float
    waste: Waste
    largest_norm: float | None = None  # of the gradients that those steps got
    place: Place | None = None


class UnusedOptimizer(Record, tag="unused_optimizer"):
    """A process that built an optimizer ends, and has never taken a gradient or a step."""

    optimizer: str  # its class
    loaded_weights: bool = False
    loaded_state: bool = False  # an optimizer's
    evaluated: bool = False  # it has called a module with no grad
    eval_calls: int = 0  # the most that one line made for one module
    place: Place | None = None
