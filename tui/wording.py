"""The words for setups, spikes and samples, which the log, the reports and the dashboard share."""

import re
from collections.abc import Sequence

from engine.records.run import Finding
from engine.records.setup import BatchTensor, ModuleWeights, Setup
from engine.records.spikes import Spike

from .text import counted, number, shared_length

MAX_INDICES = 5  # of rows or samples, in a sentence
MAX_MODULES_CHARACTERS = 120
MAX_KINDS = 4  # of weights, by dtype and by whether they are trainable
_SPIKING = {"loss": "loss", "grad_norm": "gradient norm"}


def indices(noun: str, numbers: Sequence[int]) -> str:
    """Such as "sample 7", "rows 3 and 1" or "samples 4, 8, 15, 16, 23 and 2 more"."""
    words = [str(index) for index in numbers[:MAX_INDICES]]
    words += [f"{len(numbers) - MAX_INDICES:,} more"] * (len(numbers) > MAX_INDICES)
    *first, last = words
    return f"{noun}s {', '.join(first)} and {last}" if first else f"{noun} {last}"


def samples_line(finding: Finding) -> str:
    """Empty if it has none, or if its own text names them."""
    told = " ".join([finding.message, *finding.evidence])
    if not finding.samples or re.search(rf"\b[Ss]amples? {finding.samples[0]}\b", told):
        return ""
    return f"from {indices('sample', finding.samples)} of the dataset"


def spike_size(spike: Spike) -> str:
    of = _SPIKING[spike.of] + " of this rank's shards" * spike.is_one_shard
    return f"{of} {number(spike.value)}, usually {number(spike.usual)}"


def spike_rows(spike: Spike) -> str:
    """Such as "2 of 32 rows give 71% of the loss: samples 4811 and 90212"; or empty."""
    if not spike.rows:
        return ""
    count = len(spike.rows)
    rows = f"{count} of {spike.batch_size:,} rows" if spike.batch_size else counted(count, "row")
    share = "it" if spike.share is None else f"{spike.share:.0%} of the loss"
    which = indices("sample", spike.samples) if spike.samples else indices("row", spike.rows)
    return f"{rows} give{'s' * (count == 1)} {share}: {which}"


def spike_layer(spike: Spike) -> str:
    return f"layer {spike.layer} jumped first" if spike.layer else ""


def weight_count(count: int) -> str:
    """Such as 8,192, 124M or 6.74B."""
    if count < 10**6:
        return f"{count:,}"
    return f"{number(count / 10**6)}M" if count < 10**9 else f"{number(count / 10**9)}B"


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    if 0 < share < 0.01:
        return f"{share:.2%}" if share >= 0.0001 else "under 0.01%"
    return "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def trainable_share(setup: Setup) -> str:
    total = setup.trainable + setup.frozen
    weights = f"{weight_count(total)} weight{'s' * (total != 1)}{' on this rank' * setup.is_shard}"
    if not (setup.trainable and setup.frozen):
        return f"{weights}, all {'frozen' if setup.frozen else 'trainable'}"
    return f"{weights}, {percent(setup.trainable / total)} trainable"


def ignored_labels(setup: Setup) -> str:
    share = setup.ignored_label_share
    return "" if share is None else f"{percent(share) if share else 'none'} of the labels ignored"


def value_range(tensor: BatchTensor) -> str:
    if tensor.low is None or tensor.high is None:
        return ""
    low, high = (
        f"{v:.0f}" if "int" in tensor.dtype else number(v) for v in (tensor.low, tensor.high)
    )
    return f"all {low}" if low == high else f"{low} to {high}"


def setup_heading(setup: Setup) -> str:
    dtypes = {row.dtype for row in setup.modules}
    dtype = f", {dtypes.pop()}" if len(dtypes) == 1 else ""
    return f"{setup.model or 'tensors'}: {trainable_share(setup)}{dtype}"


def module_name(setup: Setup, name: str) -> str:
    """A bare index, as in a Sequential, would read as a count."""
    return f"{setup.model}.{name}" if _is_indexed(name) else name


def _is_indexed(name: str) -> bool:
    return name.lstrip("{")[:1].isdecimal()


def weight_lines(setup: Setup) -> list[tuple[str, str]]:
    """A label and a text for each kind of weight. None if the heading has said it all."""
    kinds: dict[tuple[bool, str], list[ModuleWeights]] = {}
    for row in sorted(setup.modules, key=lambda row: not row.trainable):
        kinds.setdefault((row.trainable, row.dtype), []).append(row)
    if len(kinds) < 2:
        return []
    # What all names begin with goes, such as peft's "base_model.model.", unless an index follows.
    names = [row.name for row in setup.modules]
    shared = names[0].rfind(".", 0, shared_length(names)) + 1
    start = 0 if any(_is_indexed(row.name[shared:]) for row in setup.modules) else shared
    has_one_dtype = len({dtype for _, dtype in kinds}) == 1
    lines = []
    for (trainable, dtype), rows in list(kinds.items())[:MAX_KINDS]:
        count = weight_count(sum(row.weights for row in rows)) + f" {dtype}" * (not has_one_dtype)
        outermost_first = sorted(rows, key=lambda row: row.name.count("."))
        first = _first_of([module_name(setup, row.name[start:]) for row in outermost_first])
        lines.append(("trainable" if trainable else "frozen", f"{count} in {first}"))
    return lines


def batch_lines(setup: Setup) -> list[tuple[str, str]]:
    tensors = "; ".join(
        f"{tensor.name} {tensor.dtype}{tensor.shape} {value_range(tensor)}".rstrip()
        for tensor in setup.batch
    )
    share = setup.ignored_label_share
    labels = "" if share is None else f"{percent(share) if share else 'none'} ignored"
    return [(label, text) for label, text in (("batch", tensors), ("labels", labels)) if text]


def _first_of(names: list[str]) -> str:
    count = len(names)
    while count > 1 and len(", ".join(names[:count])) > MAX_MODULES_CHARACTERS:
        count -= 1
    return ", ".join(names[:count]) + f" and {len(names) - count} more" * (count < len(names))
