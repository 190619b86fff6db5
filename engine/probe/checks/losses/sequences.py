"""Notes the token ids that a forward pass embeds, and what the model declares about them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ....bounded import BoundedDict
from ...compat import nodes
from ...graph.sources import DROPOUTS, RESHAPES, source
from ...script.arguments import positional_names
from ...tensors.readable import readable
from ...training.events import LayerCall
from .fused import GivenLabels, given_labels
from .weights import can_read

MAX_SEQUENCES = 8  # the latest are kept; positions and token types are among them
_ID_TYPES = (torch.int64, torch.int32)


@dataclass(slots=True)
class Sequences:
    """One batch of ids. The tensors are our own copies."""

    ids: Tensor
    attention_mask: Tensor | None = None
    padding_id: int | None = None
    is_embedded: bool = False  # or else the model got them, and may have changed them since
    nodes: set[int] = field(default_factory=set)  # the numbers of those that embed the ids
    is_recurrent: bool = False  # the embedded ids go straight into a one-way RNN


class Forward:
    """What the module calls since the last loss or backward have shown."""

    def __init__(self) -> None:
        self.sequences: BoundedDict[Any, Sequences] = BoundedDict(MAX_SEQUENCES)
        self.is_causal = False  # a module says that it is
        self.end_ids: tuple[int, ...] = ()
        self.padding_id: int | None = None
        self.given: GivenLabels | None = None  # to the latest causal model
        self.calls = 0  # outermost ones; an address stands for a tensor only within one

    @property
    def latest_first(self) -> list[Sequences]:
        return list(reversed(self.sequences.values()))

    def layer_began(self, call: LayerCall) -> None:
        own = vars(call.module)
        self.calls += call.depth == 0
        self.is_causal |= own.get("is_causal") is True
        if "config" in own and not self.end_ids:
            self._read_config(own["config"])
        has_mask = "attention_mask" in call.kwargs
        if isinstance(call.module, nn.Embedding) or not (call.depth == 0 or has_mask):
            return
        # The ids may never reach an `nn.Embedding` that can be seen, as in compiled code.
        names = positional_names(call.module, len(call.args))
        named = dict(zip(names, call.args, strict=True), **call.kwargs)
        first = named.get("input_ids", next(iter(named.values()), None))
        if sequences := self._note(first):
            mask = readable(named.get("attention_mask"))
            if mask is not None and mask.shape == sequences.ids.shape:
                sequences.attention_mask = mask.detach().clone()

    def layer_ended(self, call: LayerCall, output: Any) -> None:
        module, given = call.module, next(iter(call.args), None)
        if self.is_causal and "labels" in call.kwargs:
            self.given = given_labels(call, output) or self.given
        if isinstance(module, nn.Embedding) and (sequences := self._note(given)):
            if not sequences.is_embedded:  # the tokens' table comes before that of their positions
                sequences.is_embedded, sequences.padding_id = True, vars(module).get("padding_idx")
            sequences.nodes |= _number_of(output)
        elif isinstance(module, nn.RNNBase) and not vars(module).get("bidirectional"):
            edge = nodes.edge_of(given) if isinstance(given, Tensor) else None
            origin = source(edge, RESHAPES | DROPOUTS)
            for sequences in self.sequences.values() if type(output) is tuple else ():
                if origin and nodes.number(origin[0]) in sequences.nodes:
                    sequences.is_recurrent = True
                    sequences.nodes |= _number_of(output[0])

    def _note(self, given: Any) -> Sequences | None:
        ids = readable(given)
        if ids is None or ids.dtype not in _ID_TYPES or ids.dim() != 2 or not can_read(ids):
            return None
        key = (self.calls, ids.data_ptr(), ids.shape, ids.stride())
        if key not in self.sequences:
            self.sequences[key] = Sequences(ids.clone())
        return self.sequences[key]

    def _read_config(self, config: Any) -> None:
        """As the models of transformers keep it."""
        held = getattr(config, "__dict__", {})
        ends, padding = held.get("eos_token_id"), held.get("pad_token_id")
        self.end_ids = tuple(i for i in (ends if type(ends) is list else [ends]) if type(i) is int)
        self.padding_id = padding if type(padding) is int else None


def _number_of(output: Any) -> set[int]:
    edge = nodes.edge_of(output) if isinstance(output, Tensor) else None
    return {nodes.number(edge[0])} if edge else set()
