"""Names the outputs of a look, and pools those of one layer into a row of the record."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

from torch import nn

from ....records.layers import MAX_PRINTS, LayerPrints, Layers
from ...compat import modules
from ...script import naming
from ...tensors.patterns import pattern
from ...training.context import LoopView
from .look import Call, Look, Output
from .readings import Reading, greatest

DIGITS = 4  # more would only make recordings larger


class _Models:
    """The models that a look has passed through, and the paths of their parts."""

    def __init__(self, loop: LoopView) -> None:
        self._loop = loop
        self.labels: dict[int, str] = {}  # by the id of a model
        self.substantial: set[int] = set()  # those that are more than a loose activation or loss
        self._paths: dict[int, tuple[int, str]] = {}

    def path(self, call: Call) -> tuple[int, str]:
        """The id of its model, and its path there."""
        module = call.module()
        outer = self.path(call.caller) if call.caller else None
        if module is not None and outer is None and id(module) not in self._paths:
            self._add(module)
        if module is not None and id(module) in self._paths:
            return self._paths[id(module)]
        model, path = outer or (0, "")  # it was made for this call, or is kept outside the model
        return model, naming.join(path, f"{call.kind}()")

    def _add(self, called: nn.Module) -> None:
        """Under Lightning the model itself is never called, but only its parts."""
        model = self._loop.model_of(called)
        root = model.root() if model else None
        root = called if root is None else root
        self.labels[id(root)] = model.label if model else naming.class_name(root)
        if not _is_bare(root):
            self.substantial.add(id(root))
        for path, part in naming.submodules(root):
            self._paths.setdefault(id(part), (id(root), path))


def _is_bare(module: nn.Module | None) -> bool:
    return module is not None and not (modules.children(module) or modules.parameters(module))


def _use(output: Output) -> Hashable:
    """Tells apart the uses of one `nn.ReLU` after several layers. Other repeats are pooled."""
    call = output.call
    if call is None:
        return output.node
    if not _is_bare(call.module()) or call.after is None:
        return None
    return id(call.after.module())


def rows_of(look: Look, loop: LoopView) -> dict[str, list[Output]]:
    """In forward order. Names lead with their model's where the step has called several."""
    models = _Models(loop)
    pooled: dict[tuple[int, str, str, Hashable], list[Output]] = {}
    for output in sorted(look.outputs, key=lambda output: output.order):
        if output.reading.elements:
            model, path = models.path(output.call) if output.call else (0, "")
            pooled.setdefault((model, path, output.function, _use(output)), []).append(output)
    are_several = len(models.substantial) > 1
    rows: dict[str, list[Output]] = {}
    uses: Counter[str] = Counter()
    for (model, path, function, _), outputs in pooled.items():
        name = naming.join(models.labels.get(model, "") if are_several or not path else "", path)
        name = naming.join(name, function and f"{function}()")
        uses[name] += 1
        rows[name if uses[name] == 1 else f"{name}#{uses[name]}"] = outputs
    return rows


def record_of(step: int, rows: dict[str, list[Output]], is_truncated: bool) -> Layers:
    """Call it once the readings have arrived."""
    pools = [[output.reading for output in outputs] for outputs in rows.values()]
    return Layers(
        step=step,
        names=list(rows),
        rms=[_rms([r.norm for r in pool], _elements(pool)) for pool in pools],
        abs_max=[_rounded(greatest([r.abs_max for r in pool])) for pool in pools],
        zero_share=[_share(sum(r.zeros for r in pool), _elements(pool)) for pool in pools],
        saturated_share=[_saturated_share(pool) for pool in pools],
        grad_rms=[_grad_rms(pool) for pool in pools],
        truncated=is_truncated,
    )


def prints_of(step: int, look: Look, rows: dict[str, list[Output]]) -> LayerPrints:
    """Call it once the readings have arrived."""
    named = [("", given) for given in look.inputs]
    named += [(name, output) for name, outputs in rows.items() for output in outputs]
    kept = sorted(named, key=lambda pair: pair[1].order)[:MAX_PRINTS]
    readings = [output.reading for _, output in kept]
    return LayerPrints(
        step=step,
        names=[name for name, _ in kept],
        norms=[reading.norm for reading in readings],
        patterns=[pattern(reading.products, reading.norm) for reading in readings],
        truncated=look.is_truncated or len(kept) < len(named),
    )


def _elements(pool: Sequence[Reading]) -> int:
    return sum(reading.elements for reading in pool)


def _rounded(value: float) -> float:
    return float(f"{value:.{DIGITS}g}")


def _rms(norms: Sequence[float], elements: int) -> float:
    return _rounded(math.hypot(*norms) / math.sqrt(elements))


def _share(count: int, elements: int) -> float:
    """It is 1 only if all are."""
    share = _rounded(count / elements)
    return share if count == elements else min(share, 1 - 10**-DIGITS)


def _saturated_share(pool: Sequence[Reading]) -> float | None:
    saturated = sum(reading.saturated for reading in pool)
    return _share(saturated, _elements(pool)) if pool[0].limits else None


def _grad_rms(pool: Sequence[Reading]) -> float | None:
    known = [(r.grad_norm, r.grad_elements) for r in pool if r.grad_norm is not None]
    return _rms([norm for norm, _ in known], sum(count for _, count in known)) if known else None
