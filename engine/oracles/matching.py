"""Decides which rule an optimizer is held to, and how firmly."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from . import ORACLES
from .base import Oracle
from .custom import REGISTERED

_INSTALLED = {name: oracle for oracle in ORACLES for name in oracle.installed}
_BY_NAME = {oracle.name.lower(): oracle for oracle in ORACLES}
_NOT_ELEMENT_WISE = ("Adafactor", "LBFGS", "Muon")

# Words in a class's name that claim no change to the algorithm. Any other word may ("ClippedAdam").
_PLAIN_WORDS = re.compile(
    "my|our|own|custom|manual|hand|handmade|handwritten|homemade|from|scratch|simple|plain|basic|"
    "naive|minimal|mini|tiny|toy|vanilla|reference|py|python|torch|fast|flat|fused|foreach|optim|"
    "optimi[sz]er|impl|with|momentum"
)
# Keys that choose a kernel or keep books; schedulers and wrappers add some.
_IDLE_KEYS = re.compile(
    "params|param_names|name|foreach|fused|capturable|differentiable|step|train_mode|scheduled_lr|"
    "counter|(initial|max|min|swa)_lr|(base|max)_momentum"
)
_SETTING_ALIASES = {
    "lr": ("learning_rate",),
    "eps": ("epsilon",),
    "weight_decay": ("wd",),
    "decoupled_weight_decay": ("decoupled", "adam_w_mode"),
}
_BETA_PAIRS = (("beta1", "beta2"), ("beta_1", "beta_2"), ("b1", "b2"))
_STATE_ALIASES = {
    "exp_avg": ("m", "m1", "mu", "first_moment", "momentum"),
    "exp_avg_sq": ("v", "m2", "nu", "second_moment"),
    "momentum_buffer": ("buf", "buffer", "momentum", "velocity", "v"),
    "square_avg": ("v",),
    "sum": ("sum_sq", "accumulator"),
    "step": ("t", "steps", "count", "step_count"),
}
COUNT_NAMES = ("step", *_STATE_ALIASES["step"])
# Attributes that may switch a part of the rule off, so that its absence would be no slip.
_SWITCHES = re.compile("bias|correct|coupl|exclu|no_decay|skip")


class Unmatched(Exception):
    """The optimizer cannot be checked. The message says why, and follows its name."""


class Departs(Unmatched):
    """Its rule differs in a way that may be meant, so what seemed a slip in it was none."""


@dataclass(frozen=True)
class Match:
    oracle: Oracle
    known: bool = False  # an installed class from the tested list, or one with a registered oracle
    registered: bool = False
    rewritten: bool = False  # the user's own step, which may follow a published variant
    doubt: str = ""  # why it may differ on purpose; then only a known slip is reported

    def state_key(self, stored: str) -> str:
        """The oracle's name for a key of `optimizer.state`."""
        if self.rewritten and stored not in self.oracle.state:
            for key in self.oracle.state:
                if stored in _STATE_ALIASES.get(key, ()):
                    return key
        return stored

    def settings(self, group: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
        """The group's settings under the oracle's names. Values may still be tensors."""
        if self.registered:
            return {key: value for key, value in group.items() if key != "params"}
        for option in self.oracle.refused:
            if group.get(option):
                raise Unmatched(f"no oracle covers its option {option}")
        # pytorch_optimizer keeps `maximize` on the optimizer; a hand-written class may keep any.
        spare = attributes if self.rewritten else {"maximize": attributes.get("maximize", False)}
        source = {**spare, **group}
        settings = dict(self.oracle.optional)
        for key in (*self.oracle.required, *self.oracle.optional):
            names = (key, *_SETTING_ALIASES.get(key, ())) if self.rewritten else (key,)
            found = next((name for name in names if source.get(name) is not None), None)
            if found:
                settings[key] = source[found]
        for first, second in _BETA_PAIRS if "betas" in self.oracle.required else ():
            if first in source and second in source:
                settings.setdefault("betas", (source[first], source[second]))
        if missing := [key for key in self.oracle.required if key not in settings]:
            raise Unmatched(f"its groups lack {self.oracle.name}'s setting {missing[0]}")
        return settings


def match_optimizer(optimizer: Any, is_own: Callable[[type], bool], patched: bool) -> Match:
    """`patched`: the class's `step` is or wraps a function of the user's."""
    kind = type(optimizer)
    if kind in REGISTERED:
        return Match(REGISTERED[kind], known=True, registered=True)
    if oracle := _INSTALLED.get(_qualified(kind)):
        _refuse_options(oracle, optimizer.defaults)
        return Match(oracle, doubt="has a patched step") if patched else Match(oracle, known=True)
    if any(isinstance(value, _root_class(kind)) for value in vars(optimizer).values()):
        raise Unmatched("it wraps another optimizer, and only that one's steps are checked")
    if not is_own(kind):
        if kind.__name__ in _NOT_ELEMENT_WISE:
            raise Unmatched("its rule is not element-wise")
        raise Unmatched(f"{_qualified(kind)} has no oracle")
    for name in filter(_SWITCHES.search, vars(optimizer)):
        if name not in ("decoupled_weight_decay", *_SETTING_ALIASES["decoupled_weight_decay"]):
            raise Unmatched(f"no oracle covers its option {name}")
    keys = {*optimizer.defaults}
    for group in optimizer.param_groups:  # a label is no option
        keys.update(key for key, value in group.items() if not isinstance(value, str))
    for base in kind.__mro__:
        if oracle := _INSTALLED.get(_qualified(base)):
            _refuse_options(oracle, keys)
            overrides = patched or any(
                is_own(own) and "_init_group" in vars(own) for own in kind.__mro__
            )
            return Match(oracle, doubt="is a subclass" if overrides else "")
        if not is_own(base) and base.__name__ not in ("Optimizer", "ABC", "Generic", "object"):
            raise Unmatched(f"its base class {_qualified(base)} has no oracle")
    return _match_by_name(optimizer, keys)


def _match_by_name(optimizer: Any, keys: set[str]) -> Match:
    oracle, other_words = _named_algorithm(type(optimizer).__name__)
    _refuse_options(oracle, keys, aliases=True)
    understood = {*_option_names(oracle, aliases=True), *COUNT_NAMES}
    understood |= {"defaults", "state", "param_groups", "zero_grad", "found_inf", "grad_scale"}
    extra = [
        name
        for name in vars(optimizer)
        if name not in understood and not name.startswith(("_opt", "_warned", "_zero_grad"))
    ]
    doubt = ""
    if not all(map(_PLAIN_WORDS.fullmatch, other_words)):
        doubt = "has a name of its own"
    elif extra:
        doubt = f"has an attribute of its own, {extra[0]}"
    elif not oracle.settled:
        doubt = f"may follow another published form of {oracle.name}"
    return Match(oracle, rewritten=True, doubt=doubt)


def _named_algorithm(class_name: str) -> tuple[Oracle, list[str]]:
    """The longest run of words that names an algorithm: "MasterAdam" holds Adam, not RAdam."""
    words = [w.lower() for w in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", class_name)]
    for length in range(len(words), 0, -1):
        for start in range(len(words) - length + 1):
            if oracle := _BY_NAME.get("".join(words[start : start + length])):
                return oracle, words[:start] + words[start + length :]
    raise Unmatched("its name is not that of a known rule; see engine.register_oracle")


def _option_names(oracle: Oracle, aliases: bool) -> set[str]:
    names = {*oracle.required, *oracle.optional}
    if aliases:
        names.update(*(_SETTING_ALIASES.get(name, ()) for name in tuple(names)))
        names.update(*(_BETA_PAIRS if "betas" in names else ()))
    return names


def _refuse_options(oracle: Oracle, keys: Iterable[str], aliases: bool = False) -> None:
    understood = _option_names(oracle, aliases).union(oracle.refused)
    for key in sorted(map(str, keys)):
        if key not in understood and not _IDLE_KEYS.fullmatch(key):
            raise Unmatched(f"no oracle covers its option {key}")


def _root_class(kind: type) -> type:
    """torch's Optimizer, without importing `torch.optim`."""
    return next((base for base in reversed(kind.__mro__) if base.__name__ == "Optimizer"), kind)


def _qualified(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
