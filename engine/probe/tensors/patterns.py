"""Tells apart tensors that have the same norm, by one number that gives none of their values away.

A tensor's pattern is its product with a fixed, random-looking wave, over its norm. It is about 1 in
size, and unlike a checksum it moves only a little when the values are rounded.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .pieces import pieces

MIN_ELEMENTS = 16  # fewer could be worked out from their pattern and their norm
PIECE_ELEMENTS = 1 << 18  # the same on every device, since the pattern depends on the cuts
DIGITS = 4
_PRIME, _MULTIPLIER = 67_108_859, 41_475_557


class Waves:
    """Each device's wave is made once, and freed with this object. No generator is drawn from."""

    def __init__(self) -> None:
        self._by_device: dict[torch.device, Tensor] = {}

    def products(self, tensor: Tensor) -> list[Tensor]:
        """A scalar for each piece of a dense tensor of real numbers, or none for a tiny one."""
        cut = pieces(tensor, PIECE_ELEMENTS) if tensor.numel() >= MIN_ELEMENTS else ()
        return [(piece * self._shaped_as(piece)).sum() for piece in cut]

    def _shaped_as(self, piece: Tensor) -> Tensor:
        count, wave = piece.numel(), self._by_device.get(piece.device)
        if wave is None or len(wave) < count:
            places = torch.arange(1, count + 1, device=piece.device)
            residues = places.mul_(places).mul_(_MULTIPLIER).remainder_(_PRIME)
            wave = self._by_device[piece.device] = residues.float().div_(_PRIME / 2).sub_(1)
        return wave[:count].view(piece.shape)


def pattern(products: Sequence[float], norm: float | None) -> float | None:
    """None for a tensor that is tiny, all zero, or not finite."""
    if not products or not norm or not math.isfinite(norm):
        return None
    total = sum(product * (2 + math.sin(at)) for at, product in enumerate(products))
    return round(total / norm, DIGITS)
