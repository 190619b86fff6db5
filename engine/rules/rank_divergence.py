from dataclasses import dataclass

from ..bounded import BoundedDict
from ..records.evidence import RewrittenGradients, RewrittenWeights
from ..records.loop import Params, Step, Track
from ..records.names import MAX_TRACKS, Names
from ..records.run import Hello, RunEnded, Severity
from .base import MAX_SUBJECTS, Context, Rule
from .replicas import TOLERANCES, Pair, RankReader, Ranks, Reading, is_same_gradient
from .superseding import ALL

LOCKSTEP_STEPS = 5  # equal updates from different losses, after which ranks count as replicas
LOCAL_STEPS = 32  # that ranks may take on gradients of their own, before they first come together
MAX_WAITING = 1024  # steps by which one rank may be ahead of another


@dataclass(slots=True)
class _Parting:
    """How one track's replicas have been apart. Counts are in the track's own steps."""

    first: Pair | None = None  # since they were last together
    severity: Severity = "error"
    steps: int = 0  # since then
    reported: int = 0  # of those steps
    ranks: frozenset[int] = frozenset()  # that the finding names
    together_at: int = 0
    longest: int = 0  # of the earlier times apart, each of which ended


class RankDivergence(Rule):
    name = "rank-divergence"
    summary = "replicas that must be equal are not"
    severity = "error"
    across_ranks = True
    reads = compares = (Hello, Params, Track, Step, RewrittenWeights, RewrittenGradients)
    superseded_by = ("non-finite",)
    explanation = f"""\
After an optimizer step, a parameter differs between ranks that hold replicas of it. Each rank now
trains a model of its own. Usual causes are a forward that bypasses the DDP wrapper, `no_sync()`
around a step's last microbatch, loss scales that differ, and clipping, a schedule or a step on only
some ranks.

Replicas are the parameters of a DDP module and replicated DTensors. Without those, they are the
parameters of ranks whose updates agreed for {LOCKSTEP_STEPS} steps while their losses differed.
Ranks that never agreed get a warning if they average their gradients by hand, but before a step's
last microbatch or under different loss scales. Norms are compared, so no collective is added.

Local SGD, whose replicas keep coming back together, is healthy. So ranks that step on gradients of
their own are reported after {LOCAL_STEPS} steps or at the end, and the finding is withdrawn if
their weights are made equal again. Shards, buffers, gradients under `no_sync()` and DDP's `join()`
are left alone.

Call the wrapper, and do the same to the gradients and the optimizer on every rank.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._world_size = 1
        self._ranks: dict[int, RankReader] = {}
        self._waiting: dict[tuple[Ranks, int, int], Reading] = {}
        self._lockstep: dict[tuple[int, int], int | None] = {}  # None: they never were
        self._partings: BoundedDict[tuple[Ranks, int], _Parting] = BoundedDict(MAX_TRACKS)

    def observe(
        self, record: Hello | Params | Track | Step | RewrittenWeights | RewrittenGradients
    ) -> None:
        if isinstance(record, Hello):
            self._world_size = max(self._world_size, record.world_size)
            return
        reader = self._ranks.get(record.rank) or self._ranks.setdefault(record.rank, RankReader())
        reader.names.observe(record)
        if isinstance(record, RewrittenWeights | RewrittenGradients):
            reader.note(record)
        elif isinstance(record, Step):
            self._stepped(record, reader)

    def _stepped(self, step: Step, reader: RankReader) -> None:
        if not step.track_step and self._world_size > 1:
            self._note_undeclared(step, reader.names)
        if len(self._ranks) == self._world_size == 1 and not _has_peers(step, reader.names):
            return
        for ranks, reading in reader.read(step).items():
            first = self._waiting.setdefault((ranks, step.track, step.track_step), reading)
            if first.record.rank != step.rank:
                self._compare(ranks, Pair(first, reading))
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

    def _compare(self, ranks: Ranks, pair: Pair) -> None:
        now = pair.a.record.track_step
        parting = self._partings.setdefault((ranks, pair.a.record.track), _Parting())
        if now < parting.together_at:  # a third rank's record, which has come late
            return
        if parting.first and pair.came_together():
            for rank in parting.ranks:
                self.context.findings.withdraw(self.name, _key(parting), rank)
            longest = max(parting.longest, now - parting.first.a.record.track_step)
            parting = _Parting(together_at=now, longest=longest)
            self._partings[ranks, pair.a.record.track] = parting
        are_replicas = bool(ranks) or self._were_in_lockstep(pair)
        if not pair.differing:
            return
        if parting.first is None:
            if not (are_replicas or pair.averaged_early() or _averaged_while_scaled(pair)):
                return
            parting.first, parting.severity = pair, "error" if are_replicas else "warning"
        parting.steps = max(parting.steps, now - parting.first.a.record.track_step + 1)
        parting.ranks |= {pair.a.record.rank, pair.b.record.rank}
        # Ranks that share their gradients are not doing local SGD.
        is_clear = not parting.longest and (
            parting.first.gradient_ratio() or parting.first.averaged_early()
        )
        if is_clear or parting.steps > max(LOCAL_STEPS, 2 * parting.longest):
            self._report(parting, parting.first)

    def _were_in_lockstep(self, pair: Pair) -> bool:
        a, b = pair.a.record, pair.b.record
        agreed = self._lockstep.get((b.rank, b.track), 0)
        if agreed is not None and agreed >= LOCKSTEP_STEPS:
            return True
        moved = bool(pair.shared and a.delta_norm) and a.loss != b.loss
        self._lockstep[b.rank, b.track] = (
            None if pair.differing or agreed is None else agreed + moved
        )
        return False

    def finish(self, end: RunEnded) -> None:
        for parting in self._partings.values():
            if parting.first and parting.steps > max(parting.reported, 2 * parting.longest):
                self._report(parting, parting.first)

    def _report(self, parting: _Parting, pair: Pair) -> None:
        name, (left, right) = next(iter(pair.differing.items()))
        more = f" and {len(pair.differing) - 1} more" if len(pair.differing) > 1 else ""
        rank_a, rank_b = pair.a.record.rank, pair.b.record.rank
        message = f"Ranks {rank_a} and {rank_b} hold different values of {name}{more}."
        track = self._ranks[rank_a].names.tracks.get(pair.a.record.track)
        place = track.place if track else None
        if early := pair.averaged_early():
            place = early.place or place
            message += f" Their gradients were averaged before microbatch {early.microbatch + 1}."
        if scales := pair.scales:
            message += f" Their loss scales differ: {scales[0]:g} and {scales[1]:g}."
        self.report(
            _key(parting),
            pair.step,
            message,
            place=place,
            params=[pair.a.ids[name] for name in pair.differing if name in pair.a.ids],
            concerns=ALL,  # a NaN on any rank
            subjects=list(pair.differing)[:MAX_SUBJECTS],
            severity=parting.severity,
            rank=rank_a,
            ranks=sorted(parting.ranks),
            count=parting.steps - parting.reported,
            evidence=[
                f"{what} norm of {name}: {x:.7g} on rank {rank_a}, {y:.7g} on rank {rank_b}"
                for what, x, y in zip(TOLERANCES, left, right, strict=True)
            ],
            remedy=_remedy(pair),
        )
        parting.reported = parting.steps


def _key(parting: _Parting) -> tuple[Severity, int]:
    return parting.severity, parting.together_at


def _has_peers(record: Step, names: Names) -> bool:
    info = names.params.get(record.params[0]) if record.params else None
    return info is not None and len(info.replica_ranks) > 1


def _averaged_while_scaled(pair: Pair) -> bool:
    """The gradients were equal until each rank divided them by a scale of its own."""
    scales, ratio = pair.scales, pair.gradient_ratio()
    return bool(scales and ratio and is_same_gradient(ratio, scales[1] / scales[0]))


def _remedy(pair: Pair) -> str:
    ratio = pair.gradient_ratio()
    if pair.averaged_early():
        return "Average the gradients after the step's last backward, just before step()."
    if pair.scales and (ratio or pair.a.record.step != pair.b.record.step):
        return (
            "Keep one loss scale on all ranks: start or resume every scaler alike, and share the "
            "gradients before unscaling, so that all ranks skip the same steps."
        )
    if ratio and is_same_gradient(ratio, 1.0):
        return "The gradients agree: look for a rate, a step or a write that differs by rank."
    if ratio:
        return (
            f"The gradients differ by a factor of {ratio:.4g}: clip or scale alike on every rank."
        )
    return (
        "The gradients differ: call the DDP wrapper, keep a step's last backward out of "
        "no_sync(), and clip on every rank."
    )
