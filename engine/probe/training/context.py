"""All that a check may use, beside its events."""

import functools
from collections.abc import Callable, Sequence, Set
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.nn import Module

from ...records.commands import Settings
from ..tensors.norms import Norms, measure_norms
from ..tensors.readback import Values
from .accumulation import PendingBackward, dropped_from
from .parameters import Param, Track
from .scheduler import Pace
from .state import LoopState


class LoopView:
    """The loop as it is now, read-only."""

    def __init__(self, state: LoopState) -> None:
        self._state = state
        catalog = state.catalog
        self.find, self.model_of, self.tracks_of = catalog.find, catalog.model_of, catalog.tracks_of
        self.modules_by_id = catalog.modules_by_id
        self.is_at_hand = state.readback.is_at_hand
        self.sites_in = state.sites.map_of

    @property
    def step(self) -> int:
        return self._state.clock.step

    @property
    def microbatch(self) -> int:
        """The backwards that this step has done."""
        return self._state.clock.microbatch

    @property
    def has_started(self) -> bool:
        return self._state.clock.started

    @property
    def step_looks_complete(self) -> bool:
        return self._state.clock.step_looks_complete

    @property
    def tracks(self) -> list[Track]:
        return list(self._state.tracks)

    @property
    def called_models(self) -> list[Module]:
        return list(self._state.catalog.roots.values())

    @property
    def loss_scale(self) -> float | None:
        """That of the latest backward whose loss has arrived."""
        return self._state.scaling.scale

    @property
    def world_size(self) -> int:
        return self._state.outbox.world_size

    @property
    def test(self) -> str | None:
        return self._state.test

    def unscaled_tracks(self) -> set[Track]:
        """Those whose gradients GradScaler has unscaled since the latest backward."""
        return set(self._state.scaling.unscaled)

    def called_modules(self) -> Set[int]:
        """The ids of those that have been called in this step."""
        state = self._state
        return state.called_earlier | state.called if state.called else state.called_earlier

    def dropped(self, track: Track) -> Sequence[PendingBackward]:
        """The backwards whose gradients were cleared since the track's last step."""
        return dropped_from(track)

    def identify(self, tensor: Tensor) -> Param:
        """Makes sure that records can refer to a weight, even one that no backward has reached."""
        (param,) = self._state.catalog.resolve([tensor])
        self._state.catalog.announce([param], [tensor])
        return param


class Context:
    def __init__(
        self,
        state: LoopState,
        settings: Settings,
        run: Callable[..., Any],
        suspended: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`run(callback, *args)` makes a late callback on the check's behalf."""
        self.loop, self.settings, self.suspended = LoopView(state), settings, suspended
        outbox = state.outbox
        self.emit, self.unchecked, self.alarm = outbox.emit, outbox.unchecked, outbox.alarm
        self._state, self._run = state, run

    def read(self, tensors: Sequence[Tensor], then: Callable[[list[Values]], None]) -> None:
        """`then` gets the values of these small tensors, which must be the check's own copies."""
        self._state.readback.later(tensors, functools.partial(self._run, then))

    def read_numbers(self, scalars: Sequence[Tensor], then: Callable[[list[Any]], None]) -> None:
        self._state.readback.numbers(scalars, functools.partial(self._run, then))

    def later(self, callback: Callable[..., None], *args: Any) -> None:
        """Calls back in its turn among the facts: those of the events so far have arrived."""
        self._state.readback.then(self._run, callback, *args)

    def read_norms(self, tensors: Sequence[Tensor | None], then: Callable[[Norms], None]) -> None:
        measure_norms(self._state.readback, tensors, functools.partial(self._run, then))

    def wait(self) -> None:
        """Until all that was asked for has arrived. It drains the device, so it must be rare."""
        self._state.readback.drain()

    def pace(self, track: Track | None = None, **terms: Any) -> Pace:
        """A new account, which earns from that track's steps, or else from all. See `Pace`."""
        return Pace(track.income if track else self._state.income, **terms)
