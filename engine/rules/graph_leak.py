from ..records.evidence import LiveGraphs, UnusedGraphs
from .base import Rule


class GraphLeak(Rule):
    name = "graph-leak"
    summary = "graphs pile up"
    reads = (LiveGraphs, UnusedGraphs)
    explanation = """\
The autograd graphs of 10 or more past steps were still alive after a garbage collection. Something
keeps a tensor with history: a running total of losses, a list of outputs, or a recurrent state that
is never detached. Memory grows with each step until that variable is dropped.

Keep `loss.item()` or `tensor.detach()` instead.

The rule also fires for an evaluation that runs without `no_grad` and keeps its results: 10 or more
graphs from one line were alive at once, with all their activations, and no backward or
`autograd.grad` ever ran through one. It stays quiet if the graphs are dropped at once, and for
rollouts, attacks and saliency maps, which use theirs.
"""

    def observe(self, record: LiveGraphs | UnusedGraphs) -> None:
        if isinstance(record, UnusedGraphs):
            self._unused(record)
            return
        holder = record.holders[0] if record.holders else "Something"
        self.report(
            record.place,
            record.first_step,
            f"{holder} keeps the autograd graphs of past steps alive.",
            place=record.place,
            subjects=record.holders,
            evidence=[f"at step {record.step}, those of {record.steps} earlier steps are alive"],
            remedy="Keep loss.item() or tensor.detach(), not a tensor with history.",
        )

    def _unused(self, record: UnusedGraphs) -> None:
        key = ("unused", record.place)
        if record.is_used:
            self.withdraw(key)
            return
        holder = record.holders[0] if record.holders else "Something"
        when = f"step {record.step}"
        if record.last_step > record.step:
            when = f"steps {record.step} to {record.last_step}"
        self.report(
            key,
            record.step,
            f"{holder} keeps graphs of {record.model} alive that no backward uses.",
            place=record.place,
            subjects=[*record.holders, record.model],
            evidence=[
                f"{record.graphs} or more calls from this line, at {when}, "
                "held their activations at once"
            ],
            remedy="Run these calls under torch.no_grad(). eval() does not switch gradients off.",
        )
