"""Sees trainers and progress bars begin, and reads how far they are. It keeps none alive."""

import functools
import math
import weakref
from collections.abc import Callable
from numbers import Real
from types import GeneratorType
from typing import Any

from ..compat.loggers import LIGHTNING_FIT_LOOP, LIGHTNING_PACKAGES, TQDM_COUNT
from ..compat.patches import Observer, Patches
from ..script.loops import current_stack
from ..script.variables import variables
from ..training.logbook import BAR
from ..training.plans import Bar, Position
from ..training.state import LoopState
from .packages import observe_method

MAX_TOTAL = 10**12  # more stands for "no end"


def install(patches: Patches, state: LoopState) -> None:
    def trainer_began(args: list[Any], kwargs: dict[str, Any]) -> None:
        counts = args[2] if len(args) > 2 else kwargs["state"]
        state.plans.trainer_began(
            "trainer", _weakly(counts, lambda it: _position(it.global_step, it.max_steps))
        )

    def lightning_began(loop: Any, _: Any) -> None:
        trainer = loop.trainer
        if trainer.lightning_module.automatic_optimization:
            # Earlier than this, the estimate would load the data.
            total = trainer.estimated_stepping_batches
            position = _weakly(trainer, lambda it: _position(it.global_step, total))
            state.plans.trainer_began("lightning", position)
        elif start := _manual_position(trainer):
            is_open = _weakly(trainer, lambda it: not it.state.finished)
            position = _weakly(trainer, _manual_position)
            bar = Bar("lightning", is_open, position, start.done, is_iterated=True)
            state.plans.bar_opened(bar)

    def bar_made(bar: Any, _: Any) -> None:
        state.logbook.bar_made(id(bar))
        if not bar.disable:
            is_open = _weakly(bar, lambda it: not it.disable)
            position = _weakly(bar, lambda it: _position(it.n, it.total))
            opened(bar, is_open, position, is_iterated=False)

    def bar_iterated(bar: Any, iterator: Any) -> None:
        if isinstance(iterator, GeneratorType) and not bar.disable:
            is_open = _weakly(iterator, lambda it: it.gi_frame is not None)
            opened(bar, is_open, _weakly(iterator, _iterator_position), is_iterated=True)

    def opened(bar: Any, is_open: Any, position: Any, is_iterated: bool) -> None:
        if start := _position(bar.n, None):
            found = Bar(BAR, is_open, position, start.done, current_stack(), is_iterated, id(bar))
            state.plans.bar_opened(found)

    observe = functools.partial(observe_method, patches)
    trainer = ("transformers.trainer_callback", "CallbackHandler")
    observe(*trainer, "on_train_begin", Observer(trainer_began))
    module, owner = LIGHTNING_FIT_LOOP
    for package in LIGHTNING_PACKAGES:
        observe(f"{package}.{module}", owner, "on_run_start", Observer(_itself, lightning_began))
    observe("tqdm.std", "tqdm", "__init__", Observer(_itself, bar_made))
    observe("tqdm.std", "tqdm", "__iter__", Observer(_itself, bar_iterated))


def _itself(args: list[Any], _: Any) -> Any:
    return args[0]


def _weakly(owner: Any, read: Callable[[Any], Any]) -> Callable[[], Any]:
    """Gives None once the owner is gone."""
    known = weakref.ref(owner)
    return lambda: None if (alive := known()) is None else read(alive)


def _position(done: Any, total: Any) -> Position | None:
    if not (isinstance(done, Real) and math.isfinite(done)):
        return None
    has_end = isinstance(total, Real) and 0 < float(total) < MAX_TOTAL
    return Position(float(done), float(total) if has_end else None)


def _iterator_position(iterator: Any) -> Position | None:
    local = variables(iterator.gi_frame) if iterator.gi_frame else {}
    return _position(local.get(TQDM_COUNT), getattr(local.get("self"), "total", None))


def _manual_position(trainer: Any) -> Position | None:
    """Under manual optimization, Lightning counts each optimizer's steps, so its pace must be found
    as a bar's is. With a limit on both steps and epochs, either may come first."""
    if trainer.max_epochs == -1:
        return _position(trainer.global_step, trainer.max_steps)
    if trainer.max_steps != -1:
        return None
    batches = trainer.num_training_batches
    done = trainer.current_epoch * batches + trainer.fit_loop.epoch_loop.batch_idx
    return _position(done, batches * trainer.max_epochs)
