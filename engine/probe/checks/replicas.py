"""Says when nothing tells which of a rank's parameters are replicas."""

from ..training.check import Check, Update


class UndeclaredReplicas(Check):
    name = "rank-divergence"

    def update_measured(self, update: Update) -> None:
        if update.track_step or self.probe.world_size == 1:
            return
        infos = [param.info for param in update.params if param.info]
        if not any(len(info.replica_ranks) > 1 or info.shard_ranks for info in infos):
            self.probe.unchecked(
                "undeclared replicas",
                f"whether {update.track.name} is equal on all ranks: nothing declares it a "
                "replica, so the ranks are held together only if their first steps agree",
            )
