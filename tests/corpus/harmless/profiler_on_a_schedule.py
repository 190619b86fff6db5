"""Profiles the memory of a few steps in the middle of a run, on the profiler's own schedule."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def report(profile):
    events = profile.key_averages()
    print("ops", sum(event.count for event in events))
    print("bytes", sum(max(event.self_cpu_memory_usage, 0) for event in events))


schedule = torch.profiler.schedule(wait=2, warmup=1, active=2, repeat=1)
with torch.profiler.profile(schedule=schedule, on_trace_ready=report, profile_memory=True, acc_events=True) as profile:
    for _ in range(8):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        profile.step()
