from ..bounded import BoundedDict
from ..records.base import Place
from ..records.losses import LossShapes
from .base import Context, Rule

MAX_SITES = 256


class LossBroadcast(Rule):
    name = "loss-broadcast"
    summary = "prediction and target broadcast to a shape that neither has"
    reads = (LossShapes,)
    explanation = """\
A prediction of shape (N, 1) against a target of shape (N,) gives (N, N): each prediction is
compared with every target of the batch, so the model learns their mean. The rule sees this in
torch's regression losses, also under `no_grad`, and in a difference that is squared or made
absolute by hand and then added up.

It stays quiet for pairs along another axis than the batch, for pairs of two predictions, where a
weight, a kernel or a `min` comes before the mean, and where only one side is expanded. By hand, the
target's shape is not kept, so a target that truly is (N, N) looks the same. The finding is
withdrawn if that line then gives a result that is not square.

Give both sides one shape, as with `prediction.squeeze(1)`.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._meant: BoundedDict[Place | None, None] = BoundedDict(MAX_SITES)
        # The first record of each finding. Lines with the same shapes share a cause: the model's.
        self._firsts: BoundedDict[tuple[int, ...], LossShapes] = BoundedDict(MAX_SITES)

    def observe(self, record: LossShapes) -> None:
        key = (len(record.prediction), *_squeezed(record.prediction)[1:])
        first = self._firsts.get(key)
        if not _has_batch_twice(record):
            if record.target is None:
                self._meant[record.place] = None
                for known in [k for k, r in self._firsts.items() if r.place == record.place]:
                    del self._firsts[known]
                    self.withdraw(known)
            return
        if record.target is None and record.place in self._meant:
            return
        if first is None or record.has_graph > first.has_graph:  # training's line matters more
            self._firsts[key] = record
            self.withdraw(key)
        prediction, result = tuple(record.prediction), tuple(record.result)
        rows = _squeezed(record.result)[0]
        target = "its target" if record.target is None else f"target {tuple(record.target)}"
        self.report(
            key,
            record.step,
            f"{record.function or 'The loss'} compares each prediction with every target of the "
            f"batch: prediction {prediction} against {target} gives {result}.",
            place=record.place,
            evidence=[f"{rows**2:,} pairs are added up, of which {rows:,} belong together"],
            remedy="Give both sides one shape, with squeeze or unsqueeze. If the pairs are meant, "
            "pass --ignore loss-broadcast.",
        )


def _squeezed(shape: list[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _has_batch_twice(record: LossShapes) -> bool:
    prediction, target, result = record.prediction, record.target, record.result
    sizes = _squeezed(prediction)
    if not sizes or _squeezed(result) != [sizes[0], *sizes]:
        return False
    if target is None:
        return prediction in ([result[0], 1, *result[2:]], result[1:]) and result[0] == result[1]
    if _squeezed(target) != sizes:
        return False
    if len(prediction) != len(target):
        return True
    # Sides of one rank were given their axes on purpose, unless one of them has lost the batch's.
    return record.has_graph and (prediction[0] == 1) != (target[0] == 1)
