"""Finds where tensors lie in flat copies, by their first values. It waits for the device."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

HEAD_ELEMENTS = 16
MAX_PADDING = 1024  # zeros between two tensors, or at the end of a buffer


class Span(NamedTuple):
    buffers: list[int]  # those that hold a part of it
    offset: int | None  # in the only one; None if an equal tensor could be there instead


class Layout(NamedTuple):
    spans: dict[int, Span]  # by the tensor's index
    unexplained: list[int]  # buffers that hold something else, such as the middle of a tensor
    doubtful: list[int]  # tensors that were not found, but begin like one that was


def find_layout(buffers: Sequence[Tensor], tensors: Sequence[Tensor]) -> Layout:
    """The buffers are read end to end, since partitions may cut through a tensor."""
    heads = [tensor.reshape(-1)[:HEAD_ELEMENTS].tolist() for tensor in tensors]
    dtypes = {tensor.dtype for tensor in tensors}
    waiting = [index for index, head in enumerate(heads) if head]
    spans: dict[int, Span] = {}
    unexplained: list[int] = []
    at, running = 0, []  # `running` are the buffers of the latest tensor
    for number, buffer in enumerate(buffers):
        if at:
            running.append(number)
        while at < len(buffer):
            window = buffer[at : at + HEAD_ELEMENTS]
            seen = {dtype: window.to(dtype).tolist() for dtype in dtypes}
            fits = [i for i in waiting if _begin_alike(heads[i], seen[tensors[i].dtype])]
            if fits:
                index, place = fits[0], waiting.index(fits[0])
                waiting = waiting[place + 1 :] + waiting[:place]  # its successor is likeliest
                end, running = at + tensors[index].numel(), [number]
                is_sure = heads.count(heads[index]) == 1 and any(heads[index])
                spans[index] = Span(running, at if is_sure and end <= len(buffer) else None)
                at = end
            elif zeros := int((buffer[at : at + MAX_PADDING] == 0).cumprod(0).sum()):
                at += zeros
            else:
                unexplained.append(number)
                at = len(buffer)
        at -= len(buffer)
    if at:  # the rest of that tensor is on another rank
        unexplained += running
    alike = {(tuple(heads[index]), tensors[index].numel()) for index in spans}
    doubtful = [i for i in waiting if (tuple(heads[i]), tensors[i].numel()) in alike]
    return Layout(spans, unexplained, doubtful)


def _begin_alike(head: list[float], window: list[float]) -> bool:
    return head[: len(window)] == window[: len(head)]
