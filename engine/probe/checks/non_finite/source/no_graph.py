"""Explains a bad tensor that entered the graph from outside: data, or the result of other ops."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .....records.autograd import NonFinite
from ....script.frames import Frames, is_user_file, users
from ....script.variables import tensors_in, variables
from ....tensors.non_finite import Level, bad_rows, level, looks_like_mask, same_places, summarize
from ....tensors.readable import floating
from .slicing import Suspect
from .suspects import suspects_of_variable

MAX_SEARCHED_TENSORS = 5_000
MAX_HOLDERS = 8
MAX_SAMPLES = 64  # of a dataset's that overflow float16, which are compared with a bad row
_BATCH_NAMES = ("batch", "inputs")  # what trainers call the data that they pass on


@dataclass(frozen=True)
class Variable:
    name: str
    tensor: Tensor
    frames: Frames  # its own and its callers; empty for a trainer's batch


class Variables:
    """The tensors that the script holds at this moment."""

    def __init__(self, frames: Frames) -> None:
        self.all = [v for _, v in zip(range(MAX_SEARCHED_TENSORS), _search(frames), strict=False)]

    def in_graph(self) -> list[Tensor]:
        return [variable.tensor for variable in self.all if variable.tensor.requires_grad]

    def _bad(self) -> Iterator[tuple[Variable, Tensor]]:
        for variable in self.all:
            values = None if variable.tensor.requires_grad else floating(variable.tensor)
            if values is not None and level(values):
                yield variable, values

    def holds_bad_data(self) -> bool:
        return any(not looks_like_mask(values) for _, values in self._bad())

    def holding(self, tensor: Tensor) -> list[Variable]:
        """Those that hold this tensor, or else are bad in the same places, as a cast of it is."""
        bad = list(self._bad())
        tests = (_same_memory, same_places, _spreads_to)
        matches = ([v for v, values in bad if test(values, tensor)] for test in tests)
        return next(filter(None, matches), [])

    def overflowing_as(self, tensor: Tensor) -> Variable | None:
        """A finite one of which this is autocast's float16 copy, or else the sample of a dataset
        of which its first bad row is."""
        held = ((v, floating(v.tensor)) for v in self.all if tensor.dtype == torch.float16)
        wider = [(v, values) for v, values in held if values is not None and values.itemsize > 2]
        for variable, values in wider:
            if same_places(values, tensor, torch.float16) and not level(values):
                return variable
        if not wider or tensor.dim() < 2 or level(tensor) != Level.INF:
            return None
        row = tensor[bad_rows(tensor).tolist().index(True)]
        for variable, values in wider:
            if (sample := _sample_cast_to(values, row)) is not None:
                return Variable(f"a sample of {variable.name}", sample, variable.frames)
        return None

    def being(self, tensor: Tensor, in_graph: bool = True) -> list[Variable]:
        held = ((v, floating(v.tensor)) for v in self.all if v.tensor.requires_grad == in_graph)
        return [v for v, values in held if values is not None and _same_memory(values, tensor)]

    def explaining(self, output: Tensor, shape: Sequence[int]) -> list[Variable]:
        """Those that could be a constant, in an op of that shape, which spoiled `output`."""
        if list(output.shape) == list(shape) and output.numel() > 1:
            return [v for v, values in self._bad() if _spreads_to(values, output)]
        return [v for v, values in self._bad() if _broadcasts(values.shape, shape)]


def _search(frames: Frames) -> Iterator[Variable]:
    own = users(frames)
    for index, (frame, _) in enumerate(own):
        for name, tensor in tensors_in(variables(frame)):
            yield Variable(name, tensor, own[index:])
    for frame, _ in frames:
        code = frame.f_code
        if not is_user_file(code.co_filename) and set(_BATCH_NAMES) & set(code.co_varnames):
            if frame.f_globals.get("__name__", "").startswith("torch."):
                continue
            held = {n: value for n, value in variables(frame).items() if n in _BATCH_NAMES}
            yield from (Variable(name, tensor, []) for name, tensor in tensors_in(held))


def _sample_cast_to(dataset: Tensor, row: Tensor) -> Tensor | None:
    if dataset.shape[-row.dim() :] != row.shape or not dataset.is_contiguous():
        return None
    samples, bad = dataset.view(-1, row.numel()), row.flatten().isinf().nonzero()[0, 0].item()
    overflowing = samples[:, int(bad)].to(row.dtype).isinf().nonzero().flatten()
    for sample in (samples[at].view(row.shape) for at in overflowing[:MAX_SAMPLES].tolist()):
        if not level(sample) and torch.equal(sample.to(row), row):
            return sample
    return None


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return a.numel() == b.numel() and a.device == b.device and a.data_ptr() == b.data_ptr()


def _same_rows(a: Tensor, b: Tensor) -> bool:
    rows = bad_rows(a)
    return not rows.all() and torch.equal(rows, bad_rows(b))


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)


def _spreads_to(values: Tensor, output: Tensor) -> bool:
    if _broadcasts(values.shape, output.shape):
        values = values.expand(output.shape)
    return same_places(values, output) or _same_rows(values, output)


def suspects_of(holders: list[Variable]) -> set[Suspect]:
    suspects: set[Suspect] = set()
    for holder in holders[:MAX_HOLDERS]:
        from_trainer = {Suspect("data")}
        suspects |= (
            suspects_of_variable(holder.frames, holder.name) if holder.frames else from_trainer
        )
    return suspects


def explain(holders: list[Variable], unknown: NonFinite, is_model_input: bool) -> NonFinite:
    """`unknown` says where it met the graph, and is the answer if nothing more can be told."""
    suspects = suspects_of(holders)
    if holders:
        unknown = replace(unknown, output=summarize(holders[0].tensor, holders[0].name))
    only_passed_on = all(suspect.kind == "argument" for suspect in suspects)
    if only_passed_on and is_model_input and (suspects or not holders):
        suspects = {Suspect("data")}
    return verdict(suspects, unknown) or unknown


def verdict(suspects: set[Suspect], unknown: NonFinite) -> NonFinite | None:
    suspects = {suspect for suspect in suspects if suspect.kind != "argument"}
    if suspects and all(s.kind == "data" or (s.kind == "op" and not s.each_step) for s in suspects):
        data = replace(unknown, phase="input", culprit="data", certainty="inferred", op=None)
        made = single_line([s for s in suspects if s.kind == "op"], data)
        if made is not None:
            return made if all(s.kind == "op" for s in suspects) else data
        places = {suspect.place for suspect in suspects}
        return replace(data, place=places.pop() or data.place) if len(places) == 1 else data
    return single_line(suspects, replace(unknown, culprit="op"))


def single_line(suspects: Collection[Suspect], cause: NonFinite) -> NonFinite | None:
    """The cause, if all that could have made it are ops on one line."""
    likely = [suspect for suspect in suspects if not suspect.guarded] or list(suspects)
    if len({suspect.place for suspect in likely}) != 1 or any(s.kind != "op" for s in suspects):
        return None
    note = "read from the source: no other op on the way to this tensor can make a NaN or Inf"
    ops = " or ".join(sorted({suspect.op or "" for suspect in likely}))
    return replace(
        cause,
        certainty="inferred",
        op=ops,
        place=likely[0].place,
        module=None,
        inputs=[],
        notes=[note],
    )
