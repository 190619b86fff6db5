"""Cuts a tensor into views, so that work on a large one needs little memory of its own."""

from collections.abc import Iterator

from torch import Tensor


def pieces(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """In order, with at most `limit` elements each. One is several whole rows, or lies within one.

    The cuts depend on the shape alone, so the pieces of two tensors of one shape line up.
    """
    if tensor.numel() <= limit:
        yield tensor
    elif rows := limit // (tensor.numel() // len(tensor)):
        for start in range(0, len(tensor), rows):
            yield tensor[start : start + rows]
    else:
        for row in range(len(tensor)):
            yield from pieces(tensor[row], limit)
