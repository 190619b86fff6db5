"""Where transformers' `from_pretrained`, which never calls `load_state_dict`, shows its keys."""

from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

from .patches import Observer, Patches

MODULE = "transformers.modeling_utils"
_REPORT = "log_state_dict_report"  # from release 5 on
_LOAD = "_load_pretrained_model"  # before that, its result begins with what we need

Loaded = Callable[[Any, Collection[str], Collection[str]], None]


def observe_pretrained(patches: Patches, module: ModuleType, loaded: Loaded) -> None:
    """`loaded` gets the model, the missing keys and the unexpected ones."""

    def reported(keywords: dict[str, Any], _: Any) -> None:
        report: Any = keywords.get("loading_info")
        if hasattr(report, "missing_keys"):
            loaded(keywords.get("model"), report.missing_keys, report.unexpected_keys)

    def returned(_: Any, result: Any) -> None:
        if type(result) is tuple and len(result) >= 3:
            loaded(*result[:3])

    if hasattr(module, _REPORT):
        patches.observe(module, _REPORT, Observer(lambda _, keywords: keywords, reported))
    elif isinstance(load := vars(module.PreTrainedModel).get(_LOAD), classmethod):
        wrapper = patches.wrap(load.__func__, Observer(lambda *_: True, returned))
        patches.set(module.PreTrainedModel, _LOAD, classmethod(wrapper))
