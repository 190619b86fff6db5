"""Frees each batch as soon as the first layer has read it, and exits with such tensors about."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
encoder = nn.Linear(4, 4).requires_grad_(False)
for _ in range(4):
    optimizer.zero_grad()
    x = torch.randn(8, 4)
    features = encoder(x)
    x.untyped_storage().resize_(0)
    loss = model(features).square().mean()
    loss.backward()
    features.untyped_storage().resize_(0)
    optimizer.step()
validation_loss = model(encoder(torch.randn(8, 4))).square().mean()
print("validation", round(validation_loss.item(), 6))
validation_loss.untyped_storage().resize_(0)
