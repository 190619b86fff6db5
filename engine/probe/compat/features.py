"""Looks up torch's private names, and keeps the list of those that this torch lacks."""

import enum
import operator
import sys
from collections.abc import Callable
from typing import Any


class Feature(enum.Enum):
    """What rests on private names. The value is shown under `unchecked` if one is missing."""

    BACKWARD = "backward passes"
    NESTED_PASSES = "reentrant checkpoints on an accelerator"
    STEPS = "optimizer steps"
    MODULE_CALLS = "module calls"
    COMPILED = "steps that run in a compiled function"
    UNOBSERVED = "whether the script's own modes, autocast and profiler see our measurements"
    SAVED_TENSORS = "saved tensors"
    NODE_ORDER = "the order of autograd's nodes"
    ORIGINS = "where a NaN or Inf arose"
    LINES = "the lines and modules of ops"
    VERSIONS = "in-place changes of gradients"
    TRANSFORMS = "training through torch.func"
    LOADERS = "the batches of DataLoaders, and their dataset indices"
    TRACE = "--trace-step"
    GRADCHECK = "--gradcheck"
    REDIRECTION = "some requests for CUDA under --device"
    OPTIONAL = ""  # there is another way, so nothing goes unchecked


NAMES: dict[str, Feature] = {}  # every private name that has been asked for
MISSING: dict[str, Feature] = {}


def find(path: str) -> Any:
    """What `torch.<path>` is, or None. It imports nothing, not even through a lazy attribute."""
    found: Any = sys.modules["torch"]
    for name in path.split("."):
        is_module = isinstance(found, type(sys))
        found = vars(found).get(name) if is_module else getattr(found, name, None)
    return found


def private(path: str, feature: Feature, fallback: Any = None) -> Any:
    """`torch.<path>`, or else `fallback`, and then the feature counts as missing."""
    NAMES[path] = feature
    found = find(path)
    if found is None:
        MISSING[path] = feature
    return fallback if found is None else found


def private_attribute(path: str, feature: Feature, fallback: Any) -> Callable[[Any], Any]:
    """A getter for an attribute of a class's instances, such as `Tensor._version`."""
    if private(path, feature) is None:
        return lambda _: fallback
    return operator.attrgetter(path.rpartition(".")[2])


def has(feature: Feature) -> bool:
    return feature not in MISSING.values()


def lack(path: str) -> str:
    return f"torch {sys.modules['torch'].__version__} has no {path}"
