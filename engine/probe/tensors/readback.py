"""Brings values to the host, and never makes an accelerator wait for that."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import accelerator
from ..compat.lifetimes import never_free
from ..compat.modes import is_capturing
from .transfers import Transfer

Callback = Callable[[list[Tensor]], None]

MAX_WAITING = 20_000  # callbacks; a script with no backward and no step reaches no `collect`


class _Part(NamedTuple):
    """Where the values of one tensor go."""

    arrays: list[Any]
    at: int
    shape: torch.Size


class Readback:
    """One queue of callbacks, which run in the order in which they were given.

    What is on the CPU needs no journey, so its callback runs at once unless others are waiting.
    What is on an accelerator leaves in one copy at the next `send`, and arrives at the `collect`
    after that. The core calls both at fixed places in a step, so the lag never depends on timing.

    A hook on a node may call `later` at any moment, from any thread. So that only appends: its
    tensors first, and then their callback.
    """

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self.lags_on_host = False  # values from the CPU come as late as an accelerator's
        self.never_lags = False  # waits for each value, as in a traced step
        self.is_waiting = False  # a callback that is given now would have to wait its turn
        self._on_error = on_error
        self._queue: deque[Callable[[], None]] = deque()
        self._sent = 0  # of the queue
        self._unsent: list[tuple[Any, _Part, Tensor]] = []  # each with its stream
        self._begun: list[tuple[Transfer, list[_Part]]] = []  # with no event behind them yet
        self._in_transit: list[tuple[Transfer, list[_Part]]] = []
        self._streams: set[Any] = set()  # on which copies have begun since the last `send`
        self._events: dict[Any, Any] = {}  # the latest of each stream
        self._latest_stream: Any = None
        self._is_delivering = False

    def is_at_hand(self, tensor: Tensor) -> bool:
        """Its values may be read directly."""
        return self.never_lags or (tensor.is_cpu and not self.lags_on_host)

    def later(self, tensors: Sequence[Tensor], callback: Callback) -> None:
        """`callback` gets these real, dense tensors on the CPU, in float64. Nothing else may write
        to them."""
        arrays: list[Any] = [None] * len(tensors)
        for index, tensor in enumerate(tensors):
            if self.is_at_hand(tensor):
                arrays[index] = tensor.detach().cpu().double()
            else:
                part = _Part(arrays, index, tensor.shape)
                self._unsent.append((self._stream_of(tensor), part, tensor))
        if self.is_waiting or not all(map(self.is_at_hand, tensors)):
            self._enqueue(functools.partial(callback, arrays))
        else:
            callback(arrays)

    def to_host(self, tensor: Tensor) -> Transfer:
        """Its values as they are now, in their own dtype. Only a callback that is given after this
        may read them."""
        if self.never_lags:
            return Transfer(tensor, waits=True)
        transfer = self._begin(tensor, self._stream_of(tensor), [])
        self._enqueue(lambda: None)
        return transfer

    def _begin(self, tensor: Tensor, stream: Any, parts: list[_Part]) -> Transfer:
        transfer = Transfer(tensor, waits=stream is None)
        self._begun.append((transfer, parts))
        self._streams.add(stream)
        return transfer

    def numbers(self, scalars: Sequence[Tensor], callback: Callable[[list[Any]], None]) -> None:
        """`callback` gets the values that these tensors of one element have now."""
        if all(map(self.is_at_hand, scalars)):
            self.then(callback, list(map(Tensor.item, scalars)))
        else:
            copies = [scalar.detach().clone() for scalar in scalars]
            self.later(copies, lambda arrays: callback([array.item() for array in arrays]))

    def then(self, action: Callable[..., None], *args: Any) -> None:
        """Runs `action` once all that was asked for so far has arrived."""
        if self.is_waiting:
            self._enqueue(functools.partial(action, *args))
        else:
            action(*args)

    def worked_out(self, callback: Callable[[Any], None], values: Any) -> None:
        """As `then`, for values that were worked out from tensors on the CPU."""
        if self.is_waiting or (self.lags_on_host and not self.never_lags):
            self._enqueue(functools.partial(callback, values))
        else:
            callback(values)

    def _enqueue(self, call: Callable[[], None]) -> None:
        self._queue.append(call)
        if not self._is_delivering:
            self.is_waiting = True
        if len(self._queue) > MAX_WAITING:
            self.drain()

    def send(self) -> None:
        """Starts the copies, and does not wait for them."""
        due = len(self._queue)
        if due == self._sent or is_capturing():
            return
        leaving = self._unsent.copy()
        kinds: dict[tuple[Any, ...], list[tuple[_Part, Tensor]]] = {}
        for stream, part, tensor in leaving:
            kinds.setdefault((stream, tensor.device, tensor.dtype), []).append((part, tensor))
        for (stream, *_), entries in kinds.items():
            with accelerator.on_stream(stream):
                pieces = [tensor.reshape(-1) for _, tensor in entries]
                flat = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
                self._begin(flat, stream, [part for part, _ in entries])
        del self._unsent[: len(leaving)]  # if the device ran out of memory, they leave next time
        while self._streams:
            if (stream := self._streams.pop()) is not None:
                self._events[stream] = stream.record_event()
        self._in_transit += self._begun
        self._begun, self._sent = [], due

    def collect(self) -> None:
        """Waits for what has been sent, but not for the work that was queued behind it."""
        if not self._sent or self._is_delivering or is_capturing():
            return
        self._unpack()
        self.is_waiting, self._is_delivering = False, True
        try:
            while self._sent:
                self._sent -= 1
                try:
                    self._queue.popleft()()
                except Exception as error:
                    self._on_error(error)
        finally:
            self._is_delivering = False
            if self._queue:
                self.is_waiting = True

    def _unpack(self) -> None:
        while self._events:
            self._events.popitem()[1].synchronize()
        while self._in_transit:
            transfer, parts = self._in_transit.pop()
            transfer.land()
            if not parts:  # it came from `to_host`, whose caller has it
                continue
            values, start = transfer.values.double().detach(), 0
            for arrays, index, shape in parts:
                arrays[index] = values[start : start + shape.numel()].reshape(shape)
                start += shape.numel()

    def drain(self) -> None:
        """Waits for everything, which leaves the device idle."""
        while self.is_waiting and not is_capturing():
            self.send()
            self.collect()

    def has_device_failed(self) -> bool:
        """After an assert in a kernel, or a bad address, every call to the device raises."""
        try:
            if self._latest_stream is not None and not is_capturing():
                self._latest_stream.record_event()
        except RuntimeError:
            return True
        return False

    def abandon(self) -> None:
        """Forgets what is waiting, but frees none of it: that can abort a forked process."""
        never_free(self._queue, self._unsent, self._events)
        self._queue, self._unsent, self._events = deque(), [], {}
        self._begun, self._in_transit, self._streams = [], [], set()
        self._sent, self.is_waiting = 0, False

    def after_fork(self) -> None:
        self.abandon()
        self._latest_stream = None

    def _stream_of(self, tensor: Tensor) -> Any:
        """The one on which it is being computed. None if its device has no streams."""
        if tensor.is_cpu:
            return None
        self._latest_stream = accelerator.current_stream(tensor.device)
        return self._latest_stream
