"""Tells which layers behave differently in train mode and in eval mode."""

from typing import Any, Literal

from torch import nn

from ..compat import modules

# The stochastic depth of timm and of torchvision, each with the attribute that holds its rate.
_RATES = {"DropPath": "drop_prob", "StochasticDepth": "p"}


def modal_kind(layer: Any) -> Literal["norm", "dropout"] | None:
    if modules.is_a(layer, "norm"):
        return "norm" if layer.track_running_stats else None
    if modules.is_a(layer, "dropout"):
        rate = layer.p
    elif isinstance(layer, nn.MultiheadAttention):
        rate = layer.dropout
    elif isinstance(layer, nn.RNNBase):
        rate = layer.dropout * (layer.num_layers > 1)  # it acts between the layers
    else:
        rate = vars(layer).get(_RATES.get(type(layer).__name__, ""))
    return "dropout" if isinstance(rate, int | float) and rate > 0 else None


def layer_label(path: str, layer: nn.Module) -> str:
    kind = type(layer).__name__
    return f"{path} ({kind})" if path else kind
