"""Pairs a checkpoint's keys with a model's, where the names differ by whole dotted parts."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

# This many keys are compared with all of the model's. What sets them apart is tried on the rest.
SEARCHED_KEYS = 32

Shapes = Mapping[str, tuple[int, ...] | None]  # by key; all None where they are not known


class Pairing(NamedTuple):
    pairs: list[tuple[str, str]]  # a key of the checkpoint's, and the model's that it fits
    extra_parts: list[str]  # the checkpoint's names have them, and the model's do not
    lacking_parts: list[str]


def pair(skipped: Shapes, unfilled: Shapes) -> Pairing:
    keys = list(skipped)
    differing: set[str] = set()
    for key in keys[:: len(keys) // SEARCHED_KEYS + 1]:
        fitting = (other for other, shape in unfilled.items() if shape == skipped[key])
        if found := [parts for other in fitting if (parts := _difference(key, other))]:
            nearest = min(found, key=len)
            differing.update(nearest)

    def without(key: str) -> tuple[str, ...]:
        return tuple(part for part in key.split(".") if part not in differing)

    free: dict[object, list[str]] = {}
    for other, shape in unfilled.items():
        free.setdefault((without(other), shape), []).append(other)
    pairs = []
    for key in keys:
        fitting_keys = free.get((without(key), skipped[key]), [])
        if match := next((other for other in fitting_keys if _difference(key, other)), None):
            fitting_keys.remove(match)
            pairs.append((key, match))
    extra = _distinct(_left_over(key, other) for key, other in pairs)
    return Pairing(pairs, extra, _distinct(_left_over(other, key) for key, other in pairs))


def _difference(key: str, other: str) -> list[str]:
    return _left_over(key, other) or _left_over(other, key)


def _left_over(longer: str, shorter: str) -> list[str]:
    """The parts whose removal makes one name of the other. Empty if none do."""
    wanted, left = shorter.split("."), []
    parts = longer.split(".")
    if len(parts) <= len(wanted) or parts[-1] != wanted[-1]:
        return []
    for part in reversed(parts):
        if wanted and part == wanted[-1]:
            wanted.pop()
        else:
            left.append(part)
    return [] if wanted else left[::-1]


def _distinct(differences: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(".".join(parts) for parts in differences if parts))
