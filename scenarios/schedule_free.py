"""Every form of a schedule-free optimizer takes the same steps. Needs `pip install schedulefree`.

These optimizers keep three points: z takes the steps, x is the average of z that is evaluated, and
gradients are taken at y = beta x + (1 - beta) z. The weights hold y in train mode and x in eval
mode; a closure form holds x between steps. Each case trains equal models with different forms, and
compares their weights and z in both modes after every step.

Fault: momentum gives the closure form of SGD another beta than its twins.
"""

import argparse
import contextlib
import copy
import io
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import engine

try:
    import schedulefree
except ImportError:
    sys.exit("This scenario needs the schedulefree package: pip install schedulefree")

BETA = 0.9
DECAY = 0.1
# The forms round differently, and each one's gradient is taken at its own weights.
TOLERANCE = {"rtol": 1e-3}  # the default atol grows by itself where TF32 is on
COMPILED_STEPS = 4  # the step count is a Python number, so each step is compiled anew

Builder = Callable[[Any], Any]


class Trainee:
    """A model with one form of the optimizer."""

    def __init__(self, name: str, model: nn.Sequential, build: Builder) -> None:
        self.name = name
        self.model = model
        engine.watch(model, name=name)
        self.trained = [p for p in model.parameters() if p.requires_grad]
        frozen = [p for p in model.parameters() if not p.requires_grad]
        self.optimizer = build([{"params": self.trained}, {"params": frozen}, {"params": []}])
        self.takes_closure = not hasattr(self.optimizer, "train")
        self.update = self.optimizer.step
        if name.endswith("compiled"):
            # Dynamo fails on this step's changing floats under a torch function mode (--device).
            self.update = torch.compile(self.optimizer.step, backend="aot_eager", dynamic=False)

    def set_mode(self, mode: str) -> None:
        if not self.takes_closure:
            with contextlib.redirect_stdout(
                io.StringIO()
            ):  # a reference form announces each switch
                getattr(self.optimizer, mode)()

    def step(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        def closure() -> torch.Tensor:
            self.optimizer.zero_grad()
            loss = nn.functional.mse_loss(self.model(inputs), targets)
            loss.backward()
            return loss.detach()

        if self.takes_closure:
            return self.update(closure)
        loss = closure()
        self.update()
        return loss

    @torch.no_grad()
    def points(self, mode: str) -> dict[str, list[torch.Tensor]]:
        z = [self.optimizer.state[p]["z"] for p in self.trained]
        weights: list[torch.Tensor] = list(self.trained)
        if self.takes_closure and mode == "train":
            weights = [x.lerp(point, 1 - BETA) for x, point in zip(weights, z, strict=True)]
        return {"weights": weights, "z": z}


def make_cases(fault: str | None) -> dict[str, dict[str, Builder]]:
    """The first form of each case is the one that the others are held against."""
    sgd = {"lr": 0.3, "weight_decay": DECAY, "warmup_steps": 5, "momentum": BETA}
    adamw = {"lr": 0.05, "weight_decay": DECAY, "warmup_steps": 5}
    radam = {"lr": 0.3, "weight_decay": DECAY}
    closure_sgd = {**sgd, "momentum": 0.8} if fault == "momentum" else sgd

    def wrapped(wrapper: Any) -> Builder:
        return lambda groups: wrapper(
            torch.optim.SGD(groups, lr=sgd["lr"]), momentum=BETA, weight_decay_at_y=DECAY
        )

    return {
        "sgd": {
            "plain": partial(schedulefree.SGDScheduleFree, **sgd),
            "closure": partial(schedulefree.SGDScheduleFreeClosure, **closure_sgd),
            "reference": partial(schedulefree.SGDScheduleFreeReference, **sgd),
        },
        "adamw": {
            "plain": partial(schedulefree.AdamWScheduleFree, **adamw),
            "closure": partial(schedulefree.AdamWScheduleFreeClosure, **adamw),
            "reference": partial(schedulefree.AdamWScheduleFreeReference, **adamw),
        },
        "radam": {
            "plain": partial(schedulefree.RAdamScheduleFree, **radam),
            "closure": partial(schedulefree.RAdamScheduleFreeClosure, **radam),
        },
        "wrappers": {
            "plain": partial(schedulefree.SGDScheduleFree, **{**sgd, "warmup_steps": 0}),
            "wrapper": wrapped(schedulefree.ScheduleFreeWrapper),
            "reference": wrapped(schedulefree.ScheduleFreeWrapperReference),
        },
        "foreach": {
            "loop": partial(schedulefree.AdamWScheduleFree, **adamw, foreach=False),
            "foreach": partial(schedulefree.AdamWScheduleFree, **adamw, foreach=True),
        },
        "compile": {
            "eager": partial(schedulefree.AdamWScheduleFree, **adamw),
            "compiled": partial(schedulefree.AdamWScheduleFree, **adamw),
        },
    }


def run_case(case: str, forms: dict[str, Builder], steps: int) -> None:
    device = engine.device()
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
    if case == "foreach":
        model[2].bias.requires_grad_(False)  # in the optimizer, but never given a gradient
    first, *others = trainees = [
        Trainee(f"{case} {form}", copy.deepcopy(model), build) for form, build in forms.items()
    ]
    for step in range(steps):
        inputs = torch.randn(32, 6, device=device)
        targets = inputs[:, :2].sin()
        for trainee in trainees:
            trainee.set_mode("train")
            loss = trainee.step(inputs, targets)
        for mode in ("train", "eval"):
            for trainee in trainees:
                trainee.set_mode(mode)
            for other in others:
                actual, expected = {mode: other.points(mode)}, {mode: first.points(mode)}
                engine.compare(f"{other.name} vs {first.name}", actual, expected, **TOLERANCE)
        if step == steps - 1:
            print(f"{case}: loss {loss.item():.4f} after {steps} steps")


def check_identities() -> None:
    """What lets the plain form do without x."""
    y, z = torch.randn(2, 100, device=engine.device())
    share = 0.05  # of z in the new average
    x = y.lerp(z, 1 - 1 / BETA)
    shortcuts = {
        "y from x": x.lerp(z, 1 - BETA),
        "averaging y": y.lerp(z, share),
        "averaging and y at once": x.lerp(z, 1 - BETA * (1 - share)),
    }
    long_way = x.lerp(z, share).lerp(z, 1 - BETA)
    expected = {"y from x": y, "averaging y": long_way, "averaging and y at once": long_way}
    engine.compare("x, y and z identities", shortcuts, expected, **TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--fault", choices=["momentum"])
    parser.add_argument("--steps", type=int, default=30, help="for each case")
    parser.add_argument("--cases", nargs="+", choices=list(make_cases(None)))
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)  # tensors this small only wait for more
    check_identities()
    for case, forms in make_cases(options.fault).items():
        if case in (options.cases or [case]):
            steps = min(options.steps, COMPILED_STEPS) if case == "compile" else options.steps
            run_case(case, forms, steps)


if __name__ == "__main__":
    main()
