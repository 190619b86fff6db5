"""The `layers` record, against values that the tests work out themselves."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from engine.probe.checks.layers import look, readings
from engine.probe.checks.layers.check import LayersCheck
from engine.records.commands import Go
from engine.records.layers import Layers
from tests.support.memory import collector_off
from tests.support.watching import watching


def looked_at(step, steps=1, **options):
    with watching(checks=[LayersCheck], **options) as run:
        for _ in range(steps):
            step()
    return run.of(Layers)


def row(record, name):
    at = record.names.index(name)
    fields = ("rms", "abs_max", "zero_share", "saturated_share", "grad_rms")
    return [getattr(record, field)[at] for field in fields]


def expected(output, saturated=None):
    def rms(tensor):
        return tensor.double().square().mean().sqrt().item()

    share = None if saturated is None else saturated.double().mean().item()
    zeros = (output == 0).double().mean().item()
    values = [rms(output), output.abs().max().item(), zeros, share, rms(output.grad)]
    return [value and pytest.approx(value, rel=1e-3) for value in values]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.squash = nn.Sigmoid()

    def forward(self, x):
        self.seen = seen = {}
        seen["a"] = self.a(x)
        seen["a.tanh()"] = torch.tanh(seen["a"])
        seen["b"] = self.b(seen["a.tanh()"])
        seen["b.gelu()"] = F.gelu(seen["b"], approximate="tanh")
        seen["b.relu()"] = F.relu(seen["b.gelu()"])
        seen["c"] = self.c(seen["b.relu()"])
        seen["squash"] = self.squash(seen["c"])
        for output in seen.values():
            output.retain_grad()
        return seen["squash"]


@pytest.mark.parametrize("lagged", [False, True])
def test_modules_and_functions_in_forward_order(lagged, monkeypatch):
    monkeypatch.setattr(readings, "HOST_PIECE_ELEMENTS", 50)
    torch.manual_seed(0)
    model, x = Mixed(), 5 * torch.randn(5, 8, 4)
    (record,) = looked_at(lambda: model(x).square().sum().backward(), lagged=lagged)
    assert (record.step, record.names) == (0, list(model.seen))
    for name, output in model.seen.items():
        saturated = {"a.tanh()": output.abs() >= 0.99, "squash": (output - 0.5).abs() >= 0.49}
        assert row(record, name) == expected(output, saturated.get(name)), name
    assert row(record, "a.tanh()")[3] > 0.1


@pytest.mark.parametrize("shape", [(8, 4), (2, 4, 4)])
def test_an_in_place_relu_hides_neither_its_input_nor_that_gradient(shape):
    model, x = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 1)), torch.randn(shape)
    (plain,) = looked_at(lambda: model(x).sum().backward())
    model[1].inplace = True
    assert looked_at(lambda: model(x).sum().backward()) == [plain]
    assert None not in plain.grad_rms and plain.zero_share[0] == 0 < plain.zero_share[1]


def test_half_precision_does_not_overflow_and_the_loss_scale_is_taken_out():
    model, x = nn.Sequential(nn.Linear(64, 64)), 3000 * torch.randn(64, 64)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.0), torch.amp.GradScaler("cpu", 8.0)
    outputs = []

    def step():
        with torch.autocast("cpu", torch.float16):
            outputs.append(model(x))
        scaler.scale(outputs[0].float().mean()).backward()
        scaler.step(optimizer)

    (record,) = looked_at(step)
    assert record.rms == pytest.approx([outputs[0].float().square().mean().sqrt().item()], rel=1e-3)
    assert record.grad_rms == pytest.approx([1 / 64**2], rel=1e-3)


def saving_norms():
    kept = [torch.ops.aten.linalg_vector_norm.default]
    return torch.utils.checkpoint.create_selective_checkpoint_contexts(kept)


class Checkpointed(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.stem, self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.options = options

    def block(self, x):
        return self.b(F.normalize(F.relu(self.a(x))))

    def forward(self, x):
        x = self.stem(x)
        return checkpoint(self.block, x, **self.options) if self.options else self.block(x)


def trained(watch, **options):
    torch.manual_seed(0)
    model, x = Checkpointed(**options), torch.randn(8, 4)
    records = watch(lambda: model(x).square().mean().backward())
    return records, torch.cat([p.grad.flatten() for p in model.parameters()])


@pytest.mark.parametrize("options", [{}, {"context_fn": saving_norms}])
def test_a_checkpoint_changes_no_number_and_no_gradient(options):
    records, gradients = trained(looked_at, use_reentrant=False, **options)
    assert records == trained(looked_at)[0] and "a.relu()" in records[0].names
    assert gradients.equal(trained(lambda step: step(), use_reentrant=False, **options)[1])


def test_a_reentrant_checkpoint_shows_outputs_once_and_no_gradients():
    (record,), (plain,) = trained(looked_at, use_reentrant=True)[0], trained(looked_at)[0]
    assert row(record, "a") == [*row(plain, "a")[:4], None]
    assert row(record, "stem") == row(plain, "stem")


def test_repeated_calls_are_pooled_but_a_shared_relu_has_a_row_for_each_use():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head, self.relu = nn.Linear(3, 3), nn.Linear(3, 2), nn.ReLU()

        def forward(self, x):
            for _ in range(5):
                states.append(self.cell(x))
                x = self.relu(states[-1])
            return self.relu(self.head(x))

    model, states = Recurrent(), []
    (record,) = looked_at(lambda: model(torch.randn(4, 3)).sum().backward())
    assert record.names == ["cell", "relu", "head", "relu#2"]
    assert record.rms[0] == pytest.approx(torch.cat(states).square().mean().sqrt().item(), rel=1e-3)


def test_a_function_inside_torchs_own_layer():
    model = nn.TransformerEncoderLayer(4, 1, 8, dropout=0.0)
    (record,) = looked_at(lambda: model(torch.randn(3, 2, 4)).square().sum().backward())
    assert record.names[3:7] == ["linear1", "linear1.relu()", "dropout", "linear2"]


@pytest.mark.parametrize("op", sorted(readings.ACTIVATIONS))
def test_each_function_gives_what_it_returned(op):
    x = torch.linspace(-8, 8, 50, requires_grad=True)
    outputs = []

    def step():
        outputs.append(getattr(F, op)(x))
        outputs[0].retain_grad()
        outputs[0].square().sum().backward()

    (record,) = looked_at(step)
    *values, _, grad_rms = row(record, f"{op}()")
    *wanted, _, wanted_grad_rms = expected(outputs[0])
    assert (values, grad_rms) == (wanted, wanted_grad_rms)


def test_a_model_that_is_never_called_itself_names_its_parts():
    class Task(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(nn.Linear(3, 3)), nn.Linear(3, 2)
            self.criterion = nn.MSELoss()

        def training_step(self, x):
            return self.criterion(self.head(self.body(x).relu()), x[:, :2])

    task = Task()
    (record,) = looked_at(lambda: task.training_step(torch.randn(4, 3)).backward())
    assert record.names == ["body.0", "body.relu()", "head"]


def test_a_script_with_no_modules_has_its_functions():
    weight = torch.randn(3, 3, requires_grad=True)
    (record,) = looked_at(
        lambda: ((torch.ones(2, 3) @ weight).tanh() @ weight).tanh().sum().backward()
    )
    assert record.names == ["tanh()", "tanh()#2"]


def test_two_models_are_told_apart_and_a_later_pass_completes_the_step():
    maker, critic = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 1))
    with watching(checks=[LayersCheck]) as run:
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (critic, maker)]
        fake = maker(torch.randn(4, 2))
        for optimizer, given in zip(optimizers, (fake.detach(), fake), strict=True):
            critic(given).mean().backward()
            optimizer.step()
    first, whole = run.of(Layers)
    assert (whole.step, whole.names) == (0, ["maker.0", "critic.0"])
    assert first.grad_rms[0] is None and None not in whole.grad_rms


def test_looks_are_rare_and_take_one_microbatch():
    model, sizes = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), (1.0, 1000.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def step():
        for size in sizes:
            model(torch.full((1, 2), size)).sum().backward()
        optimizer.step()

    records = looked_at(step, steps=150)
    steps = [record.step for record in records]
    assert steps[:3] == [0, 4, 16] and 4 <= len(steps) <= 6 and steps[3] >= 48
    assert all(record.abs_max[0] < 3 for record in records)


def test_each_step_that_is_stepped_to_has_its_own_layers():
    model, moves = nn.Sequential(nn.Linear(2, 2)), [Go(), Go(step=13), Go(step=8)]
    with watching(checks=[LayersCheck], go=Go(step=7), on_pause=lambda _: [moves.pop()]) as run:
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for _ in range(16):
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
    assert [record.step for record in run.of(Layers)] == [0, 4, 8, 9, 13, 14]


def test_calls_past_the_limit_are_left_out(monkeypatch):
    monkeypatch.setattr(look, "MAX_LAYER_CALLS", 10)
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(30)), nn.Tanh())
    (record,) = looked_at(lambda: model(torch.ones(1, 2)).sum().backward())
    assert record.truncated and record.names == list(map(str, range(10)))


def test_odd_outputs_are_passed_over():
    class Odd(nn.Linear):
        def forward(self, x):
            mapped = torch.vmap(inner)(x)
            oddities = (x[:0], x.to_sparse(), x.to("meta"), x.long(), x.sum(), None, x.cfloat())
            for oddity in oddities:
                nn.Identity()(oddity)
            with torch.inference_mode():
                inner(x)
            return {"loss": x.sum(), "more": (None, super().forward(mapped))}

    model, inner = Odd(2, 2), nn.Linear(2, 2)
    (record,) = looked_at(lambda: model(torch.ones(3, 2))["more"][1].sum().backward())
    assert record.names == ["Linear()", "model"] and record.grad_rms == [None, 1.0]


def test_a_forward_with_no_backward_is_freed():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    with collector_off(), watching(checks=[LayersCheck]):
        x = torch.ones(1, 2)
        saved = weakref.ref(x)
        model(x)
        del x
        assert saved() is None
