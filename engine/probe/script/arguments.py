"""What the arguments of the script's calls stand for."""

import inspect

from torch import nn

IGNORED_LABEL = -100  # the default of torch's losses, and of models that compute their own


def positional_names(module: nn.Module, count: int) -> list[str]:
    """What its `forward` calls that many arguments. It runs none of the script's code."""
    forward = inspect.getattr_static(type(module), "forward", None)
    bare = inspect.unwrap(forward) if inspect.isfunction(forward) else None
    code = getattr(bare, "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    return [names[at] if at < len(names) else f"input {at}" for at in range(count)]
