import math
from dataclasses import dataclass
from typing import Any

from ..records.loop import Params, Step, Track
from ..records.names import Names
from ..records.run import Hello
from .base import MAX_SUBJECTS, Context, Rule
from .superseding import ALL

# Equal tensors give equal norms but for the order of summation, which may differ by machine.
TOLERANCES = {"weight": 2e-5, "update": 1e-3, "gradient": 1e-3}
LOCKSTEP_STEPS = 5  # equal updates from different losses, after which ranks count as replicas
MAX_WAITING = 1024  # steps by which one rank may be ahead of another


@dataclass(slots=True)
class _Reading:
    record: Step
    norms: dict[str, tuple[float, float, float]]  # by name: weight, update, gradient
    ids: dict[str, int]


class RankDivergence(Rule):
    name = "rank-divergence"
    summary = "replicas that must be equal are not"
    severity = "error"
    across_ranks = True
    reads = (Hello, Params, Track, Step)
    superseded_by = ("non-finite",)
    explanation = f"""\
After an optimizer step, a parameter differs between ranks that hold replicas of it. Each rank now
trains a model of its own. Usual causes are a forward that bypasses the DDP wrapper, `no_sync()`
around a step's last microbatch, and clipping, a schedule or a step on only some ranks.

Replicas are the parameters of a DDP module and replicated DTensors. Without those, they are the
parameters of ranks whose updates agreed for {LOCKSTEP_STEPS} steps while their losses differed. The
ranks' weight and update norms are compared, so no collective is added. Shards, buffers, gradients
under `no_sync()`, DDP's `join()` and its local SGD hook are left alone.

Call the wrapper, and do the same to the gradients and the optimizer on every rank.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._world_size = 1
        self._ranks: dict[int, Names] = {}
        self._waiting: dict[tuple[Any, ...], _Reading] = {}
        self._lockstep: dict[tuple[int, int], int | None] = {}  # None: they never were

    def observe(self, record: Hello | Params | Track | Step) -> None:
        if isinstance(record, Hello):
            self._world_size = max(self._world_size, record.world_size)
            return
        names = self._ranks.setdefault(record.rank, Names())
        names.observe(record)
        if isinstance(record, Step) and not record.track_step and self._world_size > 1:
            self._note_undeclared(record, names)
        if not isinstance(record, Step) or (
            len(self._ranks) == 1 and not _has_peers(record, names)
        ):
            return
        for ranks, reading in _readings(record, names).items():
            key = (ranks, record.track, record.track_step)
            first = self._waiting.setdefault(key, reading)
            if first is not reading and first.record.rank != record.rank:
                self._compare(ranks, *sorted((first, reading), key=lambda r: r.record.rank))
        while len(self._waiting) > MAX_WAITING or self._holds_too_much():
            del self._waiting[next(iter(self._waiting))]

    def _note_undeclared(self, step: Step, names: Names) -> None:
        infos = filter(None, map(names.params.get, names.params_of(step.track)))
        if not any(len(info.replica_ranks) > 1 or info.shard_ranks for info in infos):
            self.context.findings.unchecked(
                "undeclared replicas",
                f"whether {names.track(step.track)} is equal on all ranks: nothing declares it a "
                "replica, so the ranks are held together only if their first steps agree",
            )

    def _holds_too_much(self) -> bool:
        oldest = next(iter(self._waiting.values()), None)
        return oldest is not None and len(oldest.norms) * len(self._waiting) > 64 * MAX_WAITING

    def _compare(self, ranks: tuple[int, ...], a: _Reading, b: _Reading) -> None:
        shared = {
            name: (norms, b.norms[name]) for name, norms in a.norms.items() if name in b.norms
        }
        differing = {name: pair for name, pair in shared.items() if _differ(*pair)}
        if not ranks:  # not known to be replicas
            key = (max(a.record.rank, b.record.rank), a.record.track)
            agreed = self._lockstep.get(key, 0)
            if agreed is None or agreed < LOCKSTEP_STEPS:
                moved = bool(shared and a.record.delta_norm) and a.record.loss != b.record.loss
                self._lockstep[key] = None if differing or agreed is None else agreed + moved
                return
        if not differing:
            return
        name, (left, right) = next(iter(differing.items()))
        more = f" and {len(differing) - 1} more" if len(differing) > 1 else ""
        rank_a, rank_b = a.record.rank, b.record.rank
        track = self._ranks[rank_a].tracks.get(a.record.track)
        self.report(
            "replicas",
            min(a.record.step, b.record.step),
            f"Ranks {rank_a} and {rank_b} hold different values of {name}{more}.",
            place=track.place if track else None,
            params=[a.ids[name] for name in differing if name in a.ids],
            concerns=ALL,  # a NaN on any rank
            subjects=list(differing)[:MAX_SUBJECTS],
            rank=rank_a,
            ranks=[rank_a, rank_b],
            evidence=[
                f"{what} norm of {name}: {x:.7g} on rank {rank_a}, {y:.7g} on rank {rank_b}"
                for what, x, y in zip(TOLERANCES, left, right, strict=True)
            ],
            remedy=_remedy(left[2], right[2]),
        )


def _has_peers(record: Step, names: Names) -> bool:
    info = names.params.get(record.params[0]) if record.params else None
    return info is not None and len(info.replica_ranks) > 1


def _readings(record: Step, names: Names) -> dict[tuple[int, ...], _Reading]:
    """By the ranks that hold replicas; the empty key has those that nothing declares."""
    readings: dict[tuple[int, ...], _Reading] = {}
    columns = zip(record.params, record.weight_norms, record.delta_norms, record.grad_norms)  # noqa: B905
    for param, weight, delta, gradient in columns:
        info = names.params.get(param)
        if info and len(info.replica_ranks) != 1 and (info.replica_ranks or not info.shard_ranks):
            reading = readings.setdefault(tuple(info.replica_ranks), _Reading(record, {}, {}))
            name = names.param(param)
            reading.norms[name], reading.ids[name] = (weight, delta, gradient or 0.0), param
    track = names.tracks.get(record.track)
    if not record.params and track and record.weight_norm and record.delta_norm is not None:
        # A recording has thinned the columns away, and kept the totals.
        infos = (names.params.get(param) for group in track.groups for param in group.params)
        groups = {tuple(info.replica_ranks) for info in infos if info}
        if len(groups) == 1 and len(ranks := groups.pop()) > 1:
            totals = (record.weight_norm, record.delta_norm, record.grad_norm or 0.0)
            readings[ranks] = _Reading(record, {f"the weights of {track.name}": totals}, {})
    return readings


def _differ(left: tuple[float, ...], right: tuple[float, ...]) -> bool:
    """Adam's first update has the same norm for any gradient, and a small rate barely moves the
    weight's. So where the gradients differ, any difference at all counts."""
    if left[:2] == right[:2] or not all(map(math.isfinite, left + right)):
        return False
    pairs = zip(left, right, TOLERANCES.values(), strict=True)
    return any(not math.isclose(x, y, rel_tol=tolerance) for x, y, tolerance in pairs)


def _remedy(left_gradient: float, right_gradient: float) -> str:
    if math.isclose(left_gradient, right_gradient, rel_tol=TOLERANCES["gradient"]):
        return "The gradients agree: look for a rate, a step or a write that differs by rank."
    return (
        "The gradients differ: call the DDP wrapper, keep a step's last backward out of "
        "no_sync(), and clip on every rank."
    )
