"""Faults of each kind in other forms than the corpus has: late, rare, or with two optimizers."""

import io
import linecache

import pytest
import schedulefree
import torch
from torch import nn

from tests.support.models import loss_of, mlp, sgd, train_step, validate
from tests.support.watching import watching

FAULTS = []


def fault(rule, step, at=None, names=""):
    """`at` is text on the line that the finding should point at."""

    def register(loop):
        FAULTS.append(pytest.param(loop, rule, step, at, names, id=loop.__name__))

    return register


@fault("stale-gradient", 25, at="loss_of(model).backward()")
def clearing_stops_late():
    model = mlp()
    optimizer = sgd(model, momentum=0.9, nesterov=True, foreach=True)
    for step in range(40):
        if step < 25:
            optimizer.zero_grad(set_to_none=False)
        loss_of(model).backward()
        optimizer.step()


@fault("stale-gradient", 1, names="2.weight")
def one_of_two_optimizers_never_cleared():
    model = mlp()
    first, second = sgd(model[0]), sgd(model[2])
    for _ in range(10):
        first.zero_grad()
        loss_of(model).backward()
        first.step()
        second.step()


@fault("stale-gradient", 6, at="again")
def extra_step_after_each_epoch():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(3):
        for _ in range(6):
            train_step(model, optimizer)
        optimizer.step()  # again


@fault("stale-gradient", 1, at="discriminator(generator(")
def generator_gradients_left_in_discriminator():
    generator, discriminator = mlp(4, 4), mlp()
    optimizers = sgd(generator), sgd(discriminator)
    for _ in range(10):
        loss_of(discriminator).backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
        discriminator(generator(torch.randn(8, 4))).mean().backward()
        optimizers[0].step()
        optimizers[0].zero_grad()


@fault("stale-gradient", 1)
def only_the_master_weights_are_cleared():
    model = mlp().bfloat16()
    masters = [p.detach().float() for p in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.01)
    for _ in range(10):
        optimizer.zero_grad()
        model(torch.randn(8, 4).bfloat16()).float().square().mean().backward()
        for master, p in zip(masters, model.parameters(), strict=True):
            master.grad = p.grad.float()
        optimizer.step()
        for master, p in zip(masters, model.parameters(), strict=True):
            p.data.copy_(master)


@fault("lost-gradient", 0, at="optimizer.zero_grad()")
def cleared_just_before_the_step():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(30):
        loss_of(model).backward()
        optimizer.zero_grad()
        optimizer.step()


@fault("lost-gradient", 2, at="each epoch")
def leftover_microbatches_dropped():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(3):
        optimizer.zero_grad()  # each epoch
        for index in range(10):
            loss_of(model).backward()
            if index % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()


@fault("lost-gradient", 12, at="model.zero_grad(")
def second_loss_clears_the_first_late():
    model = mlp()
    optimizer = sgd(model)
    for step in range(30):
        optimizer.zero_grad()
        loss_of(model).backward()
        if step >= 12:
            model.zero_grad(set_to_none=False)
            (2 * loss_of(model)).backward()
        optimizer.step()


@fault("lost-gradient", 0)
def step_forgotten():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(30):
        optimizer.zero_grad()
        loss_of(model).backward()


@fault("not-optimized", 0, at="sgd(", names="decoder")
def second_model_left_out():
    encoder, decoder = mlp(4, 6), nn.Sequential(nn.Linear(6, 1))
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.1)  # sgd(
    for _ in range(30):
        train_step(lambda x: decoder(encoder(x)), optimizer)


@fault("not-optimized", 15, names="2.weight")
def head_replaced_late():
    model = mlp()
    optimizer = sgd(model)
    for step in range(50):
        if step == 15:
            model[2] = nn.Linear(8, 1)
        train_step(model, optimizer)


@fault("not-optimized", 0)
def model_rebuilt_after_the_optimizer():
    model = mlp()
    optimizer = sgd(model)
    model = mlp()
    for _ in range(30):
        train_step(model, optimizer)


@fault("not-optimized", 0, names="never stepped")
def second_optimizer_never_steps():
    model = mlp()
    first, second = sgd(model[0]), sgd(model[2])
    for _ in range(30):
        second.zero_grad()
        train_step(model, first)


@fault("no-gradient", 10, names="0.weight")
def detached_late():
    model = mlp()
    optimizer = sgd(model)
    for step in range(40):
        train_step(
            lambda x, s=step: model[2](model[0](x).detach() if s >= 10 else model[0](x)), optimizer
        )


@fault("no-gradient", 0, names="0.weight")
def detached_inside_compiled_code():
    model = mlp()
    optimizer = sgd(model)
    compiled = torch.compile(lambda x: model[2](model[0](x).detach()), backend="aot_eager")
    for _ in range(25):
        train_step(compiled, optimizer)


@fault("no-gradient", 1, names="generator")
def generator_detached_from_its_own_loss():
    generator, discriminator = mlp(4, 4), mlp()
    optimizers = sgd(generator), sgd(discriminator)
    for _ in range(30):
        train_step(discriminator, optimizers[1])
        optimizers[0].zero_grad()
        discriminator(generator(torch.randn(8, 4)).detach()).mean().backward()
        optimizers[0].step()


@fault("zero-lr", 10, names="Adam")
def one_of_two_schedules_runs_out():
    model = mlp()
    first, second = sgd(model[0]), torch.optim.Adam(model[2].parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(second, lambda step: 1 - step / 10)
    for _ in range(30):
        second.zero_grad()
        train_step(model, first)
        second.step()
        schedule.step()


@fault("zero-lr", 0)
def warm_up_never_advances():
    model = mlp()
    optimizer = sgd(model)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    for _ in range(30):
        train_step(model, optimizer)


@fault("scaled-clip", 0, at="clip_grad_value_", names="Adam")
def only_one_optimizer_unscaled():
    model = mlp()
    first, second = sgd(model[0]), torch.optim.Adam(model[2].parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(5):
        model.zero_grad()
        scaler.scale(loss_of(model)).backward()
        scaler.unscale_(first)
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        scaler.step(first)
        scaler.step(second)
        scaler.update()


@fault("eval-mode", 5, at="model.eval()", names="Dropout")
def train_called_only_once():
    model = mlp(4, 1, nn.Dropout(0.5))
    optimizer = sgd(model)
    for _ in range(3):
        for _ in range(5):
            train_step(model, optimizer)
        model.eval()
        loss_of(model).item()  # with no no_grad


@fault("eval-mode", 0, at="model.eval()")
def two_backwards_through_a_model_left_in_eval_mode():
    model = mlp(4, 1, nn.Dropout(0.5))
    optimizer = sgd(model)
    validate(model)
    for _ in range(5):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.sqrt().backward(retain_graph=True)
        loss.backward()
        optimizer.step()


@fault("eval-mode", 0, at="model.eval()")
def baseline_validation_before_training():
    model = mlp(4, 1, nn.Dropout(0.5))
    optimizer = sgd(model)
    validate(model)
    for _ in range(5):
        train_step(model, optimizer)


@fault("eval-mode", 4, at="torch.save", names="ScheduleFreeWrapper")
def schedule_free_saved_without_validation():
    model = mlp()
    optimizer = schedulefree.ScheduleFreeWrapper(sgd(model))
    optimizer.train()
    for _ in range(5):
        train_step(model, optimizer)
    torch.save(model.state_dict(), io.BytesIO())


@fault("graph-leak", 20, at="history.append", names="history")
def outputs_collected_late():
    model = mlp()
    optimizer, history = sgd(model), []
    for step in range(40):
        optimizer.zero_grad()
        output = model(torch.randn(8, 4))
        output.square().mean().backward()
        optimizer.step()
        if step >= 20:
            history.append({"output": output})


@pytest.mark.parametrize("lagged", [False, True], ids=["cpu", "lagged"])
@pytest.mark.parametrize(("loop", "rule", "step", "at", "names"), FAULTS)
def test_one_cause_gives_one_finding(loop, rule, step, at, names, lagged):
    torch.manual_seed(0)
    with watching(lagged=lagged) as run:
        loop()
    assert [(finding.rule, finding.step) for finding in run.findings] == [(rule, step)]
    (finding,) = run.findings
    assert names in " ".join([finding.message, *finding.subjects])
    assert (at or "") in linecache.getline(finding.file, finding.line)
    assert finding.remedy and finding.evidence


def test_nothing_cascades_after_a_nan():
    model = mlp()
    with watching() as run:
        optimizer = sgd(model)
        for step in range(40):
            if step < 5:
                optimizer.zero_grad()
            (loss_of(model) * (float("nan") if step == 3 else 1)).backward()
            optimizer.step()
    assert run.rules == ["non-finite"]
