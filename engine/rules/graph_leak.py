from ..records.evidence import LiveGraphs
from .base import Rule


class GraphLeak(Rule):
    name = "graph-leak"
    summary = "graphs pile up"
    reads = (LiveGraphs,)
    explanation = """\
The autograd graphs of 10 or more past steps were still alive after a garbage collection. Something
keeps a tensor with history: a running total of losses, a list of outputs, or a recurrent state that
is never detached. Memory grows with each step until that variable is dropped.

Keep `loss.item()` or `tensor.detach()` instead.
"""

    def observe(self, record: LiveGraphs) -> None:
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
