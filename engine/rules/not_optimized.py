from dataclasses import dataclass

from ..records.loop import Backward, ManualUpdate, ParamInfo, SkippedStep, Step
from ..records.names import MAX_PARAMS, MAX_TRACKS
from ..records.run import RunEnded
from .base import Context, Rule
from .superseding import Explained

UNCHANGED_STEPS = 8
UNSTEPPED_BACKWARDS = 20  # that reach an optimizer which never steps in a whole run


@dataclass(slots=True)
class _Streak:
    first_step: int
    weight_norm: float
    steps: int = 0
    moved: bool = False  # by hand, at some time


class NotOptimized(Rule):
    name = "not-optimized"
    summary = "a parameter gets gradients that nothing applies"
    reads = (Backward, Step, SkippedStep, ManualUpdate)
    superseded_by = ("non-finite", "lost-gradient")
    explanation = f"""\
A parameter that is in no optimizer stayed unchanged for {UNCHANGED_STEPS} steps, while backwards
gave it gradients and an optimizer stepped. Usual causes are layers in a plain Python list, a layer
replaced after the optimizer was built, and a `parameters()` generator that was already used up. The
rule also fires at the end of a run for an optimizer that got gradients and never stepped.

It stays quiet for parameters updated by hand or through master weights, for modules in eval mode,
and for a teacher or target network with the same layout as a model that is optimized. The finding
is withdrawn if the parameters move later.

Build the optimizer after the model is complete. To freeze a parameter, set `requires_grad` to
False, which also saves computing its gradient.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._streaks: dict[int, _Streak] = {}
        self._reported: dict[str, set[int]] = {}  # by model
        self._backward: Backward | None = None
        self._left_at: dict[int, int] = {}  # the step from which no backward reaches a parameter
        self._step: Step | None = None
        self._unstepped: dict[int, list[int]] = {}  # by track: first step, backwards
        self._stepped: set[int] = set()

    def observe(self, record: Backward | Step | SkippedStep | ManualUpdate) -> None:
        if isinstance(record, Backward):
            self._note_reach(record)
            for track in set(record.tracks) - self._stepped:
                self._unstepped.setdefault(track, [record.step, 0])[1] += 1
        elif isinstance(record, ManualUpdate):
            self._measured(record)
        else:
            self._stepped.add(record.track)
            self._unstepped.pop(record.track, None)
            if isinstance(record, Step):
                self._step = record
                self._clear(record.params)
        if (
            len(self._streaks) + len(self._left_at) > MAX_PARAMS
            or len(self._stepped) + len(self._unstepped) > MAX_TRACKS
        ):
            self._streaks, self._unstepped, self._stepped = {}, {}, set()
            self._left_at.clear()

    def _note_reach(self, backward: Backward) -> None:
        last, self._backward = self._backward, backward
        if last and last.params != backward.params:
            self._left_at.update(dict.fromkeys(last.params, backward.step))
            for param in backward.params:
                self._left_at.pop(param, None)

    def _measured(self, record: ManualUpdate) -> None:
        fed = self._step is not None and self._step.step >= record.step
        backward, evaluating, due = self._backward, set(record.evaluating), []
        norms = dict(zip(backward.params, backward.grad_norms, strict=True)) if backward else {}
        columns = zip(record.params, record.delta_norms, record.weight_norms, strict=True)
        for param, delta, weight in columns:
            streak = self._streaks.setdefault(param, _Streak(record.step, weight))
            if delta != 0 or weight != streak.weight_norm:
                streak.moved = True
                self._clear([param])
            elif fed and norms.get(param, 1) and param not in evaluating and not streak.moved:
                streak.steps += 1
                due += [param] if streak.steps == UNCHANGED_STEPS else []
        known = (self.names.params[param] for param in sorted(due) if param in self.names.params)
        by_model: dict[str, list[int]] = {}
        for info in known:
            if info.kind == "parameter":
                by_model.setdefault(info.model, []).append(info.id)
        for model, params in by_model.items():
            if not self._is_companion(model):
                self._report(model, params, record)

    def _is_companion(self, model: str) -> bool:
        """A teacher or target network: all of it is loose, and it mirrors an optimized model."""

        def layout(infos: list[ParamInfo]) -> set[tuple[str, tuple[int, ...]]]:
            return {(info.name, tuple(info.shape)) for info in infos}

        held = {p for t in self.names.tracks.values() for group in t.groups for p in group.params}
        infos = self.names.params.values()
        own = [info for info in infos if info.model == model]
        if any(info.id in held for info in own) or not (self._step and self._step.params):
            return False
        return layout(own) <= layout([info for info in infos if info.id in held])

    def _report(self, model: str, params: list[int], record: ManualUpdate) -> None:
        self._reported.setdefault(model, set()).update(params)
        track = self.names.tracks.get(self._step.track) if self._step else None
        evidence = [f"unchanged over {UNCHANGED_STEPS} steps, and in no optimizer"]
        if track and (empty := [group.name for group in track.groups if not group.params]):
            evidence.append(f"{track.optimizer}'s parameter group {empty[0]} is empty")
        remedy = "Give them to the optimizer, or set requires_grad=False to freeze them."
        if any("[" in self.names.params[param].name for param in params):
            remedy = "Keep them in an nn.ModuleList, ModuleDict or ParameterList, not a plain one."
        self.report(
            model,
            self._streaks[params[0]].first_step,
            f"Nothing applies the gradients of {self.listed(params)}.",
            place=(track and track.place) or record.place,
            params=params,
            explains=Explained(self._replaced(self._streaks[params[0]].first_step)),
            evidence=evidence,
            remedy=remedy,
        )

    def _replaced(self, since: int) -> frozenset[int]:
        """The optimized parameters that the loose ones may have taken the place of: those that left
        the graph as these joined it, and those in no model that runs. All of an optimizer's, if it
        is given no gradient."""
        step, infos = self._step, self.names.params
        held = self.names.params_of(step.track) if step else frozenset()
        if step and not step.params:
            return held
        reached = self._backward.params if self._backward else ()
        running = {infos[param].model for param in reached if param in infos} - {""}
        stranded = {p for p in held if p in infos and infos[p].model not in running}
        left = {param for param, at in self._left_at.items() if abs(at - since) <= 1}
        return frozenset(stranded.difference(reached) | left)

    def _clear(self, moved: list[int]) -> None:
        for model, params in list(self._reported.items()):
            params.difference_update(moved)
            if not params:
                del self._reported[model]
                self.withdraw(model)

    def finish(self, end: RunEnded) -> None:
        if end.status != "completed":
            return
        tracks = self.names.tracks
        held = {t: [p for group in tracks[t].groups for p in group.params] for t in tracks}
        covered = {param for track in self._stepped for param in held.get(track, ())}
        covered.update(param for param, streak in self._streaks.items() if streak.moved)
        for track, (first_step, backwards) in self._unstepped.items():
            params = [param for param in held.get(track, ()) if param not in covered]
            if params and backwards >= UNSTEPPED_BACKWARDS:
                self.report(
                    tracks[track].name,
                    first_step,
                    f"{tracks[track].optimizer} never stepped, so nothing applied the gradients "
                    f"of {self.listed(params)}.",
                    place=tracks[track].place,
                    params=params,
                    evidence=[f"{backwards} backwards reached them"],
                    remedy="Call its step() after backward().",
                )
