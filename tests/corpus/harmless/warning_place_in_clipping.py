"""Gets torch's own warnings from clipping an empty generator and from its deprecated name."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    nn.utils.clip_grad_norm_((p for p in model.parameters() if p.dim() > 2), 1.0)
    nn.utils.clip_grad_norm(model.parameters(), 1.0)
    optimizer.step()
