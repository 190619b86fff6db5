"""Named parameter groups and float32 master weights, held against an update done by hand.

Each group's learning rate and weight decay must override the optimizer's dummy defaults. A
half-precision model adds its microbatch gradients into a float32 accumulator, steps float32 master
weights, and copies them back. Every combination runs in turn, unless the options narrow them down.

Faults: default-lr drops the groups' learning rates; half-accumulate sums the gradients in half
precision; stale-master never copies the master weights back.
"""

import argparse
import itertools
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import engine

DUMMY_DEFAULTS: dict[str, Any] = {
    "lr": 1.0,
    "weight_decay": 0.9,
}  # no group should be left with them
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
ROWS_A_MICROBATCH = 16


@dataclass(frozen=True)
class Group:
    name: str
    layers: tuple[str, ...]
    lr: float
    weight_decay: float

    def holds(self, parameter_name: str) -> bool:
        return parameter_name.startswith(self.layers)


def make_groups(layout: str, decay: bool) -> list[Group]:
    if layout == "one":
        return [Group("all", ("body", "head"), lr=0.1, weight_decay=0.1 * decay)]
    return [
        Group("body", ("body",), lr=0.1, weight_decay=0.1 * decay),
        Group("head", ("head",), lr=0.02, weight_decay=0.001 * decay),
    ]


def make_optimizer(
    weights: dict[str, torch.Tensor], groups: list[Group], fault: str | None
) -> torch.optim.SGD:
    param_groups = []
    for group in groups:
        settings = {"name": group.name, "lr": group.lr, "weight_decay": group.weight_decay}
        if fault == "default-lr":
            del settings["lr"]
        params = [weight for name, weight in weights.items() if group.holds(name)]
        param_groups.append({"params": params, **settings})
    return torch.optim.SGD(param_groups, **DUMMY_DEFAULTS)


@torch.no_grad()
def update_by_hand(
    weights: dict[str, torch.Tensor], grads: dict[str, list[torch.Tensor]], groups: list[Group]
) -> dict[str, torch.Tensor]:
    expected = {}
    for name, weight in weights.items():
        group = next(group for group in groups if group.holds(name))
        grad = torch.stack(grads[name]).sum(dim=0)
        expected[name] = (1 - group.lr * group.weight_decay) * weight - group.lr * grad
    return expected


def train(
    case: str,
    dtype: torch.dtype,
    microbatches: int,
    groups: list[Group],
    options: argparse.Namespace,
) -> float:
    device = engine.device()
    layers = OrderedDict(body=nn.Linear(10, 20), relu=nn.ReLU(), head=nn.Linear(20, 2))
    model = nn.Sequential(layers).to(device, dtype)
    engine.watch(model, name=case)
    parameters = dict(model.named_parameters())
    half = dtype != torch.float32
    masters = {
        name: p.detach().float().requires_grad_() if half else p for name, p in parameters.items()
    }
    optimizer = make_optimizer(masters, groups, options.fault)
    sum_dtype = dtype if options.fault == "half-accumulate" else torch.float32

    total_loss = 0.0
    for _ in range(options.steps):
        accumulator = {name: torch.zeros_like(p, dtype=sum_dtype) for name, p in parameters.items()}
        microbatch_grads: dict[str, list[torch.Tensor]] = {name: [] for name in parameters}
        total_loss = 0.0
        for _ in range(microbatches):
            inputs = torch.randn(ROWS_A_MICROBATCH, 10, device=device)
            labels = (inputs[:, 0] > inputs[:, 1]).long()
            logits = model(inputs.to(dtype)).float()
            loss = nn.functional.cross_entropy(logits, labels) / microbatches
            loss.backward()
            total_loss += loss.item()
            for name, p in parameters.items():
                assert p.grad is not None
                microbatch_grads[name].append(p.grad.to(torch.float32, copy=True))
                accumulator[name] += p.grad
                p.grad = None  # the accumulator has taken it over
        for name, master in masters.items():
            master.grad = accumulator[name].float()

        expected = update_by_hand(masters, microbatch_grads, groups)
        optimizer.step()
        optimizer.zero_grad()
        if half and options.fault != "stale-master":
            with torch.no_grad():
                for name, p in parameters.items():
                    p.copy_(masters[name])

        # Both sides have the same gradients, so TF32 would be no excuse for a difference.
        by_optimizer, by_hand = {case: masters}, {case: expected}
        engine.compare("optimizer vs by hand", by_optimizer, by_hand, rtol=1e-5, atol=1e-6)
        if half:
            engine.compare("model vs master weights", {case: model}, {case: masters})
    return total_loss


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--fault", choices=["default-lr", "half-accumulate", "stale-master"])
    parser.add_argument("--steps", type=positive, default=12, help="for each combination")
    parser.add_argument("--dtype", nargs="+", choices=list(DTYPES), default=list(DTYPES))
    parser.add_argument("--microbatches", nargs="+", type=positive, default=[1, 10])
    parser.add_argument(
        "--groups", nargs="+", choices=["one", "several"], default=["one", "several"]
    )
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)  # tensors this small only wait for more
    cases = itertools.product(options.dtype, options.microbatches, options.groups, (False, True))
    for dtype, microbatches, layout, decay in cases:
        case = f"{dtype}-x{microbatches}-{layout}{'-decay' if decay else ''}"
        loss = train(case, DTYPES[dtype], microbatches, make_groups(layout, decay), options)
        print(f"{case}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
