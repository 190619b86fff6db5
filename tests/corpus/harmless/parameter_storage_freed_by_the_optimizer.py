"""An optimizer offloads the weights as its step ends, and the run ends with them offloaded."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Offloading(torch.optim.SGD):
    def step(self):
        super().step()
        self.host = {p: p.detach().clone() for p in self.param_groups[0]["params"]}
        for p in self.host:
            p.untyped_storage().resize_(0)

    def fetch(self):
        for p, values in getattr(self, "host", {}).items():
            p.untyped_storage().resize_(values.untyped_storage().nbytes())
            p.data.copy_(values)


model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 1))
optimizer = Offloading(model.parameters(), lr=0.05)
for _ in range(4):
    optimizer.fetch()
    optimizer.zero_grad()
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
print("weights", [round(values.sum().item(), 6) for values in optimizer.host.values()])
