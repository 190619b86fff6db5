"""An optimizer subclass fetches its moments as its step begins, and offloads them before it returns."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class OffloadingAdam(torch.optim.Adam):
    offloaded = ()

    def step(self):
        for moment, values in self.offloaded:
            moment.untyped_storage().resize_(values.untyped_storage().nbytes())
            moment.copy_(values)
        super().step()
        moments = [state[key] for state in self.state.values() for key in ("exp_avg", "exp_avg_sq")]
        self.offloaded = [(moment, moment.clone()) for moment in moments]
        for moment in moments:
            moment.untyped_storage().resize_(0)


model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = OffloadingAdam(model.parameters(), lr=0.01)
for _ in range(4):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
