"""Ranks that are kept together by hand. Two real ranks train once, in each of several ways."""

import json

import pytest

from engine.records.evidence import RewrittenWeights
from engine.records.run import Finding
from tests.engine.rules.test_ranks_and_repeats import REPLICA, judged, start, step
from tests.support.processes import thorough

SCRIPT = """
import contextlib, sys
import torch, torch.distributed as dist
from torch import nn

torch.set_num_threads(1)
dist.init_process_group("gloo")
rank, way = dist.get_rank(), sys.argv[1]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 1))
declared = way.startswith("ddp")
wrapper = nn.parallel.DistributedDataParallel(model) if declared else model
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scale = 256.0 * (1 + rank * ("two scales" in way))
scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled="scale" in way)
torch.manual_seed(1 + rank)

def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= 2

for step in range(40):
    optimizer.zero_grad()
    for micro in range(3):
        if "early" in way and micro == 2:
            average(p.grad for p in model.parameters())
        if "clipped" in way and micro == 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        with wrapper.no_sync() if "local" in way else contextlib.nullcontext():
            scaler.scale(wrapper(torch.randn(8, 6)).square().mean()).backward()
    if "by hand" in way:
        average(p.grad for p in model.parameters())
    scaler.step(optimizer)
    scaler.update()
    if "every step" in way or ("every fourth" in way and step % 4 == 3):
        average(p.data for p in model.parameters())
    if "broadcast" in way and step % 8 == 7:
        for p in model.parameters():
            dist.broadcast(p.data, 0)
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("way", "severity", "words"),
    [
        ("ddp, local, averaged every fourth", None, ""),
        thorough("ddp, local, averaged every step", None, ""),
        thorough("ddp, local, broadcast", None, ""),
        thorough("ddp, local", "error", "no_sync()"),
        thorough("ddp, two scales", "error", "loss scales differ: 256 and 512"),
        ("early, one scale", "warning", "averaged before microbatch 3"),
        thorough("early, and by hand, one scale", None, ""),
        thorough("by hand, two scales", "warning", "loss scales differ: 256 and 512"),
        thorough("an ensemble, clipped", None, ""),
    ],
)
def test_two_ranks(work, way, severity, words):
    flags = ["--nproc", "2", "--format", "jsonl"]
    done = work.tui("run", work.write(SCRIPT), *flags, "--", way)
    rows = [row for row in map(json.loads, done.stdout.splitlines()) if row["type"] == "finding"]
    seen = {(row["rule"], row["severity"], row["step"]) for row in rows}  # even for a while
    assert seen == ({("rank-divergence", severity, 0)} if severity else set())
    assert all(words in row["message"] + row["remedy"] for row in rows)
    assert done.returncode == (severity == "error")


def local_steps(count, averaged_before):
    """Each rank steps on gradients of its own."""
    records = [*start(0, **REPLICA), *start(1, **REPLICA)]
    for number in range(count):
        for rank in (0, 1):
            if number in averaged_before:
                norms = {"left": [1.0 + rank], "found": [1.5]}
                records.append(
                    RewrittenWeights(rank=rank, step=number, track=0, params=[1], **norms)
                )
            records.append(step(rank, number, head=1.0 + rank, gradient=3.0 + rank))
    return judged(records)


def test_a_long_first_spell_is_withdrawn_and_the_next_ones_are_expected():
    findings, news = local_steps(190, {50, 100, 150})
    said = [new for new in news if isinstance(new, Finding)]
    assert findings == [] and {finding.id for finding in said} == {0} and said[-1].withdrawn


@pytest.mark.parametrize("count", [25, 100])
def test_replicas_that_stop_coming_together(count):
    (finding,), _ = local_steps(count, {4, 8, 12})
    assert (finding.step, finding.count, finding.ranks) == (12, count - 12, [0, 1])
