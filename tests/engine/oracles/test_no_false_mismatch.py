"""Seeded property tests: a correct optimizer stays within its oracle's tolerance, and the
tolerance is tight enough to mean something."""

import random

import numpy as np
import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import optim

from engine.oracles.base import WEIGHT
from engine.oracles.examiner import Examiner
from engine.oracles.matching import match_optimizer
from engine.probe.checks.updates.step_sample import StepSample

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
EITHER = [False, True]
BETAS = [(0.9, 0.999), (0.9, 0.95), (0.5, 0.9), (0.99, 0.9999)]
EPS = [1e-8, 1e-4, 1e-2]
COMMON = {"weight_decay": [0, 0.01, 0.5], "maximize": EITHER, "foreach": EITHER}
ADAM = {**COMMON, "betas": BETAS, "eps": EPS}
DECOUPLED = {"decoupled_weight_decay": EITHER}
FREE = {"weight_decay": [0, 0.1], "r": [0, 0.5], "weight_lr_power": [2, 0], "foreach": EITHER}
FREE_SGD = {**FREE, "momentum": [0.5, 0.9], "warmup_steps": [0, 4]}
FREE_ADAMW = {**FREE, "betas": BETAS, "eps": EPS, "warmup_steps": [0, 4]}
FREE_RADAM = {**FREE, "betas": BETAS, "eps": EPS, "silent_sgd_phase": EITHER}
OPTIONS = {
    optim.SGD: {
        **COMMON,
        "momentum": [0, 0.5, 0.9],
        "dampening": [0, 0.3],
        "nesterov": EITHER,
        "fused": EITHER,
    },
    optim.ASGD: {**COMMON, "lambd": [1e-4, 0.1], "alpha": [0.75, 0.2], "t0": [2, 1e6]},
    optim.Adam: {**ADAM, **DECOUPLED, "amsgrad": EITHER, "fused": EITHER},
    optim.AdamW: {**ADAM, "amsgrad": EITHER, "fused": EITHER},
    optim.Adamax: ADAM,
    optim.NAdam: {**ADAM, **DECOUPLED, "momentum_decay": [4e-3, 0.5]},
    optim.RAdam: {**ADAM, **DECOUPLED},
    optim.SparseAdam: {"betas": BETAS, "eps": EPS, "maximize": EITHER},
    optim.Adagrad: {
        **COMMON,
        "eps": EPS,
        "lr_decay": [0, 0.1],
        "initial_accumulator_value": [0, 0.1],
        "fused": EITHER,
    },
    optim.Adadelta: {**COMMON, "eps": EPS, "rho": [0.9, 0.5]},
    optim.RMSprop: {
        **COMMON,
        "eps": EPS,
        "alpha": [0.99, 0.8],
        "momentum": [0, 0.9],
        "centered": EITHER,
    },
    optim.Rprop: {
        "etas": [(0.5, 1.2), (0.3, 1.5)],
        "step_sizes": [(1e-6, 50), (1e-3, 0.02)],
        "maximize": EITHER,
        "foreach": EITHER,
    },
    pytorch_optimizer.Lion: {**COMMON, "betas": BETAS, "weight_decouple": EITHER},
    schedulefree.SGDScheduleFree: FREE_SGD,
    schedulefree.SGDScheduleFreeClosure: FREE_SGD,
    schedulefree.SGDScheduleFreeReference: FREE_SGD,
    schedulefree.AdamWScheduleFree: FREE_ADAMW,
    schedulefree.AdamWScheduleFreeClosure: FREE_ADAMW,
    schedulefree.AdamWScheduleFreeReference: {**FREE_ADAMW, "decay_at_z": EITHER},
    schedulefree.RAdamScheduleFree: FREE_RADAM,
    schedulefree.RAdamScheduleFreeClosure: FREE_RADAM,
}
SHAPES = [(24, 10), (7,), ()]
CONFIGURATIONS = 6  # for each class and dtype
STEPS = 9  # RAdam rectifies from its sixth


def examined_step(optimizer, set_grads, chance):
    """The comparisons of one real step. Reading begins when the closure returns."""
    match = match_optimizer(optimizer, lambda kind: False, patched=False)
    params = optimizer.param_groups[0]["params"]
    sample = StepSample(optimizer, match, len(params))

    def closure():
        set_grads()
        with torch.no_grad():
            for index, param in enumerate(params):
                if param.grad is not None:
                    sample.before(optimizer, index, 0, param, chance)
            sample.close_before()

    optimizer.step(closure)
    with torch.no_grad():
        for row in sample.rows:
            sample.after(optimizer, row, params[row.param])
        arrays = [tensor.double() for tensor in sample.close_after()]
    examiner = Examiner(match, has_matrix=True)
    return [(b.observed, examiner.compare(b.observed, False)) for b in sample.batches(arrays)]


def draw_options(kind, dtype, chance):
    options = {name: chance.choice(values) for name, values in OPTIONS[kind].items()}
    options["lr"] = chance.choice([1e-5, 1e-3, 0.03, 0.3])
    if options.get("nesterov"):
        options.update(momentum=0.9, dampening=0)
    if dtype == torch.float16 and "eps" in options:
        options["eps"] = max(options["eps"], 1e-4)
    fused_is_broken = kind is optim.SGD and dtype in (torch.bfloat16, torch.float16)
    if options.get("foreach") or fused_is_broken or dtype.is_complex:
        options.pop("fused", None)
    if kind.__module__.startswith("torch") and not options.get("foreach") and chance.random() < 0.3:
        if not (kind is optim.Rprop and dtype.is_complex):
            options["lr"] = torch.tensor(options["lr"])
        if kind in (optim.Adam, optim.AdamW) and not options.get("fused"):
            options["betas"] = tuple(map(torch.tensor, options["betas"]))
    return options


def spread(shape, dtype, generator, decades):
    """Values of many magnitudes, a tenth of them zero."""
    wide = torch.complex64 if dtype.is_complex else torch.float32
    values = torch.randn(shape, dtype=wide, generator=generator)
    values = values * 10 ** (1 - decades * torch.rand(shape, generator=generator))
    return (values * (torch.rand(shape, generator=generator) > 0.1)).to(dtype)


def run_configuration(kind, dtype, seed, sparse=False, steps=STEPS, **fixed):
    """The worst error over tolerance, and the share of weights that had a finite tolerance."""
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    options = {**draw_options(kind, dtype, chance), **fixed}
    sparse = sparse or kind is optim.SparseAdam
    shapes = [(40, 12), (9, 3)] if sparse else SHAPES
    params = [spread(shape, dtype, generator, 4).requires_grad_() for shape in shapes]
    if not options.get("fused") and not sparse:
        params[0] = params[0].detach().t().requires_grad_()
    optimizer = kind(params, **options)
    getattr(optimizer, "train", lambda: None)()

    def set_grads():
        for param in params:
            if sparse:  # with repeated rows, as an embedding gives them
                rows = torch.randint(len(param), (1, 20), generator=generator)
                values = spread((20, param.shape[1]), dtype, generator, 3)
                param.grad = torch.sparse_coo_tensor(
                    rows, values, param.shape, check_invariants=True
                )
            else:
                param.grad = spread(param.shape, dtype, generator, 6)
        if not options.get("fused") and chance.random() < 0.2:  # step counts then differ
            params[-1].grad = None

    worst, conclusive = 0.0, []
    for step in range(steps):
        for _, comparison in examined_step(optimizer, set_grads, chance):
            off = {key: r[r > 1].max() for key, r in comparison.ratios.items() if (r > 1).any()}
            assert not off and not comparison.absent, f"step {step}, seed {seed}, {options}: {off}"
            worst = max(worst, comparison.peak)
            conclusive.extend(comparison.ratios[WEIGHT].isfinite().tolist())
    return worst, np.mean(conclusive)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", OPTIONS, ids=lambda kind: kind.__name__)
def test_correct_optimizers_stay_within_tolerance(kind, dtype):
    results = [run_configuration(kind, dtype, seed) for seed in range(CONFIGURATIONS)]
    worst, conclusive = np.array(results).T
    assert worst.max() > 0.01, "the tolerance is far looser than rounding"
    assert conclusive.mean() > (0.4 if dtype == torch.float16 else 0.8)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64], ids=str)
@pytest.mark.parametrize(
    "kind",
    [k for k in OPTIONS if k.__module__.startswith("torch") and k is not optim.SparseAdam],
    ids=lambda kind: kind.__name__,
)
def test_complex_and_double_weights(kind, dtype):
    for seed in range(2):
        assert run_configuration(kind, dtype, seed)[1] > 0.8


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad], ids=lambda kind: kind.__name__)
def test_sparse_gradients(kind, dtype):
    for seed in range(4):
        options = {"sparse": True, "weight_decay": 0, "fused": False}
        if kind is optim.SGD and dtype == torch.float16:  # PyTorch cannot add two such tensors
            options.update(momentum=0, nesterov=False)
        assert run_configuration(kind, dtype, seed, **options)[1] > 0.4


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("kind", "options"),
    [(optim.SGD, {"lr": 0.02, "momentum": 0.9}), (optim.AdamW, {"lr": 3e-3, "eps": 1e-4})],
    ids=["SGD", "AdamW"],
)
def test_two_thousand_steps_of_training(kind, options, dtype):
    chance, generator = random.Random(0), torch.Generator().manual_seed(0)
    weight = (0.3 * torch.randn(8, 8, generator=generator)).to(dtype).requires_grad_()
    optimizer = kind([weight], weight_decay=0.01, **options)
    batches = torch.randn(64, 16, 8, generator=generator)
    losses = []

    def set_grads():
        inputs = chance.choice(batches)
        loss = ((inputs @ weight.float()).tanh() - inputs.flip(1).sin()).square().mean()
        (weight.grad,) = torch.autograd.grad(loss, weight)
        losses.append(loss.item())

    for step in range(2000):
        ((_, comparison),) = examined_step(optimizer, set_grads, chance)
        assert comparison.fits, step
        assert comparison.ratios[WEIGHT].isfinite().any()
    assert np.mean(losses[-50:]) < losses[0] / 2
