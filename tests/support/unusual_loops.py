"""Correct training loops that use torch's less common machinery. Model-written."""

import copy
import threading

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.support.models import loss_of, mlp, sgd, train_step

STEPS = 25


def trained(model, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for _ in range(STEPS):
        train_step(model, optimizer)
    return model


def lazy_layers():
    return trained(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(1)))


def lazy_layers_built_while_another_model_trains():
    later = nn.Sequential(nn.LazyLinear(8), nn.LazyLinear(1))
    optimizer = sgd(later)
    trained(mlp())
    return trained(later, optimizer)


def parametrized_weights():
    first, last = nn.Linear(4, 8), nn.utils.spectral_norm(nn.Linear(8, 1))
    return trained(nn.Sequential(parametrizations.weight_norm(first), last))


def pruned_midway():
    model = mlp()
    optimizer = sgd(model, momentum=0.9)
    trained(model, optimizer)
    prune.l1_unstructured(model[0], "weight", 0.5)
    trained(model, optimizer)
    prune.remove(model[0], "weight")
    return trained(model, optimizer)


def cast_by_swapping_tensors():
    model = mlp()
    optimizer = sgd(model)
    trained(model, optimizer)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    return trained(model, optimizer)


def backward_for_chosen_inputs():
    model = mlp()
    parts = [(part, sgd(part)) for part in (model[0], model[2])]
    for _ in range(STEPS):
        loss = loss_of(model)
        for part, optimizer in parts:
            optimizer.zero_grad()
            loss.backward(inputs=list(part.parameters()), retain_graph=True)
        for _, optimizer in parts:
            optimizer.step()
    return model


def backward_in_two_stages():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        hidden = model[:2](torch.randn(8, 4))
        cut = hidden.detach().requires_grad_()
        torch.autograd.backward([model[2](cut).mean(), cut.square().mean()])
        hidden.backward(cut.grad)
        optimizer.step()
    return model


def complex_weights():
    model = nn.Linear(4, 1, dtype=torch.complex64)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(STEPS):
        train_step(lambda x: model(x.to(torch.complex64)).abs(), optimizer)
    return model


def accumulation_under_a_scaler_with_two_optimizers():
    model = mlp()
    optimizers = sgd(model[0]), torch.optim.AdamW(model[2].parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    for step in range(3 * STEPS):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = loss_of(model) / 3
        scaler.scale(loss).backward()
        if step % 3 == 2:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
    return model


def two_models_on_two_threads():
    def fit(model, x):
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2 * STEPS):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

    models = nn.ModuleList([mlp(), mlp()])
    threads = [threading.Thread(target=fit, args=(m, torch.randn(8, 4))) for m in models]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return models


def layers_grown_as_it_trains():
    model = nn.Sequential(nn.Linear(4, 1))
    optimizer = sgd(model)
    for _ in range(2):
        trained(model, optimizer)
        model.append(nn.Linear(1, 1))
        optimizer.add_param_group({"params": model[-1].parameters()})
    return model


def rows_added_by_replacing_the_data():
    model = nn.Embedding(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for step in range(STEPS):
        optimizer.zero_grad()
        if step % 10 == 9:
            model.weight.data = torch.cat([model.weight.data, torch.zeros(1, 2)])
        model.weight.square().mean().backward()
        optimizer.step()
    return model


def gradients_dropped_to_freeze_a_layer_at_first():
    model = mlp()
    optimizer = sgd(model)
    for step in range(2 * STEPS):
        optimizer.zero_grad()
        loss_of(model).backward()
        if step < STEPS:
            model[2].zero_grad()
        optimizer.step()
    return model


def rate_search_then_rollback():
    model = mlp()
    optimizer = sgd(model, momentum=0.9)
    start = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    trained(model, optimizer)
    model.load_state_dict(start[0])
    optimizer.load_state_dict(start[1])
    return trained(model, optimizer)


def exported_after_training():
    model = trained(mlp())
    torch.export.export(model, (torch.randn(2, 4),))
    return trained(torch.fx.symbolic_trace(model))


def compiled_in_place():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = Doubled(4, 1)
    model.compile(backend="eager", fullgraph=True)
    return trained(model)


def accumulation_by_accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=3), mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for _ in range(3 * STEPS):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model))
            optimizer.step()
            optimizer.zero_grad()
    return model


LOOPS = [v for v in list(globals().values()) if getattr(v, "__module__", None) == __name__]
LOOPS.remove(trained)
