"""All that a check may use, beside its events."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from ...records.commands import Settings
from ..script.frames import has_stack_room
from ..tensors.norms import Norms, measure_norms
from .accumulation import PendingBackward, dropped_from
from .batches import Rows
from .events import LiveBackward
from .parameters import Param, Track
from .scheduler import Pace
from .state import LoopState

MAX_REST_STEPS = 500


class LoopView:
    """The loop as it is now, read-only."""

    def __init__(self, state: LoopState) -> None:
        self._state = state
        catalog = state.catalog
        self.find, self.model_of, self.tracks_of = catalog.find, catalog.model_of, catalog.tracks_of
        self.modules_by_id = catalog.modules_by_id
        self.is_at_hand = state.readback.is_at_hand
        self.called_modules = state.called_modules
        self.sites_in = state.sites.map_of

    @property
    def step(self) -> int:
        return self._state.clock.step

    @property
    def microbatch(self) -> int:
        """The backwards that this step has done."""
        return self._state.clock.microbatch

    @property
    def backward_calls(self) -> int:
        return self._state.clock.backward_calls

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
        """Those whose gradients GradScaler has unscaled since a backward last reached them."""
        return set(self._state.scaling.unscaled)

    def dropped(self, track: Track) -> Sequence[PendingBackward]:
        """The backwards whose gradients were cleared since the track's last step."""
        return dropped_from(track)

    def identify(self, tensor: Tensor) -> Param:
        """Makes sure that records can refer to a weight, even one that no backward has reached."""
        (param,) = self._state.catalog.resolve([tensor])
        self._state.catalog.announce([param], [tensor])
        return param


class Attention(NamedTuple):
    """How one check changes which events it gets."""

    tell: Callable[..., None]  # calls one of its hooks, by name
    rest: Callable[[int], None]  # until that step is over
    wake: Callable[[], None]
    ignore: Callable[[tuple[str, ...]], None]


_NO_CHECK = Attention(*[lambda *_: None] * 4)


class Context:
    def __init__(
        self,
        state: LoopState,
        settings: Settings,
        run: Callable[..., Any],
        suspended: Callable[[], AbstractContextManager[None]],
        attention: Attention = _NO_CHECK,
    ) -> None:
        """`run(callback, *args)` makes a late callback on the check's behalf."""
        self.loop, self.settings, self.suspended = LoopView(state), settings, suspended
        outbox = state.outbox
        self.emit, self.unchecked, self.alarm = outbox.emit, outbox.unchecked, outbox.alarm
        self.to_host = state.readback.to_host
        self._state, self._run, self._attention = state, run, attention

    def rest(self, steps: int | None = None) -> None:
        """The check gets only `RARE_HOOKS` for what is left of this step and for `steps` more, and
        so costs nothing. By default it rests longer as the run goes on. Values that it has asked
        for still arrive."""
        step = self._state.clock.step
        if steps is None:
            steps = min(step // 2, MAX_REST_STEPS)
        self._attention.rest(step + steps)

    def ignore(self, *hooks: str) -> None:
        """The check gets none of these hooks until it calls this again, with others or none."""
        self._attention.ignore(hooks)

    def wake(self) -> None:
        """Ends a rest at once, as for an evaluation or after a load."""
        self._attention.wake()

    def wake_on_news(self) -> None:
        """Ends one rest early: when a new model is called, or a backward reaches other weights
        than the last did. In a GAN or with no optimizer, every backward may."""
        if self._attention.wake not in self._state.catalog.on_news:
            self._state.catalog.on_news.append(self._attention.wake)

    def wake_at_new_passes(self) -> None:
        """From now on, a rest ends before the first batch of any pass over a loader."""
        self._state.batches.on_new_pass.append(self._attention.wake)

    def look_inside(self) -> None:
        """In `forward_began`: asks for `layer_began` and `layer_ended` until that call returns. It
        costs a few microseconds a layer, so take turns at it. Compiled code stays closed."""
        if has_stack_room():
            self._state.inside.append(self._attention.tell)

    def read_rows(self, backward: LiveBackward, then: Callable[[Rows | None], None]) -> None:
        """In `loss_measured`: `then` gets each row's own loss, or None if that cannot be told."""
        self._state.feed.read_rows(backward, functools.partial(self._run, then))

    def rows_behind(self, roots: Sequence[Any]) -> Rows | None:
        """As `read_rows` for any loss with a graph, but with empty `losses` where those cannot be
        told. It waits for the device, so it must be rare."""
        return self._state.feed.rows_behind(roots)

    def read_tensors(self, tensors: Sequence[Tensor], then: Callable[[list[Tensor]], None]) -> None:
        """`then` gets these small tensors on the CPU, in float64. They must be the check's own."""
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
