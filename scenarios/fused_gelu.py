"""A Linear+GELU that recomputes in backward, to save memory, beside the plain version.

    tui run fused_gelu                          equal curves, and fewer saved bytes
    tui run fused_gelu -- --fault derivative    a backward that leaves out a term

The plain layer keeps its input, its weight and the 64 x 512 values before the GELU: 425,984 bytes.
The fused one keeps its input, weight and bias: 296,960 bytes.
"""

import argparse
import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import engine

BATCH, FEATURES, WIDTH = 64, 128, 512
STEPS = 50


class LinearGELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        return F.gelu(F.linear(x, weight, bias))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return linear_backward(ctx, grad_output, with_density=True)


class WrongLinearGELU(LinearGELU):
    """Treats the gate in z * gate(z) as a constant. It still trains, only differently."""

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return linear_backward(ctx, grad_output, with_density=False)


def linear_backward(ctx: Any, grad: Tensor, with_density: bool) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, bias = ctx.saved_tensors
    z = F.linear(x, weight, bias)
    slope = (1 + torch.erf(z / math.sqrt(2))) / 2
    if with_density:
        slope = slope + z * torch.exp(-z.square() / 2) / math.sqrt(math.tau)
    grad = grad * slope
    return grad @ weight, grad.T @ x, grad.sum(dim=0)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(FEATURES, WIDTH)
        self.fused: type[LinearGELU] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.fused is None:
            return F.gelu(self.linear(x))
        return self.fused.apply(x, self.linear.weight, self.linear.bias)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fault", choices=["derivative"], help="plant this fault")
    function = WrongLinearGELU if parser.parse_args().fault else LinearGELU

    torch.manual_seed(0)
    device = engine.device()
    small = [torch.randn(shape, requires_grad=True) for shape in [(4, 3), (5, 3), (5,)]]
    engine.gradcheck(function.apply, *small)

    plain = Layer().to(device)
    fused = copy.deepcopy(plain)
    fused.fused = function
    layers = {"plain": plain, "fused": fused}
    for name, layer in layers.items():
        engine.watch(layer, name=name)
    optimizers = {name: torch.optim.SGD(layers[name].parameters(), lr=50) for name in layers}
    batch = torch.randn(BATCH, FEATURES).to(device)

    for step in range(STEPS):
        seen: dict[str, dict[str, Any]] = {}
        for name, layer in layers.items():
            x = batch.clone().requires_grad_()  # as if from an earlier layer
            output = layer(x)
            # This drives each output to GELU's minimum of -0.17. Unlike a squared error it saves
            # nothing for backward, so the saved bytes are the layer's alone.
            loss = output.mean()
            optimizers[name].zero_grad()
            loss.backward()
            gradients = {f"{key}.grad": value.grad for key, value in layer.named_parameters()}
            seen[name] = {"output": output, "loss": loss, "x.grad": x.grad, **gradients}
        engine.compare("fused vs plain", seen["fused"], seen["plain"], rtol=1e-4)
        for optimizer in optimizers.values():
            optimizer.step()
        if step % 10 == 0 or step == STEPS - 1:
            print(f"step {step}:", *(f"{n} {seen[n]['loss'].item():.6f}" for n in layers))


if __name__ == "__main__":
    main()
