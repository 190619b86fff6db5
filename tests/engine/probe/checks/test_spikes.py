"""Spikes: what counts as one, and which rows and layer it is put down to."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from engine.probe.checks.spikes.check import SpikesCheck
from engine.probe.checks.spikes.gauge import Gauge
from engine.records.spikes import Spike
from tests.support.watching import watching

BATCH, STEPS, BAD_STEP = 16, 50, 40
BAD_SAMPLE = BAD_STEP * BATCH + 5


def spikes_in(values):
    gauge = Gauge(0.1)
    return [at for at, value in enumerate(values) if (jump := gauge.take(value)) and jump.is_spike]


NOISES = {
    "normal": lambda r, step: r.gauss(2, 0.3),
    "about zero, as a policy's": lambda r, step: r.gauss(0, 1) * r.expovariate(1),
    "negative": lambda r, step: r.gauss(-50 - step / 100, 1),
    "a batch of one": lambda r, step: r.gauss(0, 1) ** 2,
    "heavy tails": lambda r, step: r.lognormvariate(0, 1),
    "solved": lambda r, step: 2 * 0.9**step + 1e-6 * r.paretovariate(1),
    "each epoch starts high": lambda r, step: r.gauss(1, 0.02) + (step % 100 == 99),
}


@pytest.mark.parametrize("noise", NOISES)
def test_noise_does_not_fill_the_list(noise):
    chooser = random.Random(0)
    assert len(spikes_in(NOISES[noise](chooser, step) for step in range(10_000))) <= 4


@pytest.mark.parametrize("level", [-3.0, 1e-4, 2.0, 1e6])
def test_a_spike_shows_at_any_scale_and_hides_no_later_one(level):
    chooser = random.Random(0)
    values = [level + abs(level) * (0.97**step + chooser.gauss(0, 0.03)) for step in range(400)]
    values[100] += 1000 * abs(level)
    values[200] = float("nan")
    values[300] += abs(level)
    assert spikes_in(values) == [100, 300]


def train(spoil_data=None, during=None, microbatches=1, by_hand=False, lagged=False):
    torch.manual_seed(0)
    x = torch.randn(STEPS * BATCH, 4)
    y = x.sum(1, keepdim=True) + torch.randn(len(x), 1)
    if spoil_data:
        spoil_data(x, y)
    layers = nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)
    model = nn.Sequential(*layers)
    with watching(checks=[SpikesCheck], lagged=lagged) as run:
        optimizer = None if by_hand else torch.optim.SGD(model.parameters(), 0.01)
        for at, (inputs, targets) in enumerate(
            DataLoader(TensorDataset(x, y), BATCH // microbatches)
        ):
            if during:
                during(model, at)
            (F.mse_loss(model(inputs), targets) / microbatches).backward()
            if at % microbatches == microbatches - 1:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                if optimizer:
                    optimizer.step()
                model.zero_grad()
    return run


def bad_input(x, y):
    x[BAD_SAMPLE] = 3000


def bad_target(x, y):
    y[BAD_SAMPLE] = 500


def test_a_healthy_run_has_none():
    assert train().of(Spike) == []


@pytest.mark.parametrize("options", [{}, {"lagged": True}, {"by_hand": True}])
def test_a_bad_input_gives_one_spike_with_its_sample_and_the_first_layer(options):
    run = train(bad_input, **options)
    (spike,) = run.of(Spike)
    assert (spike.step, spike.of, spike.value) == (BAD_STEP, "loss", run.backwards[BAD_STEP].loss)
    assert (spike.rows, spike.samples, spike.batch_size) == ([5], [BAD_SAMPLE], BATCH)
    assert spike.layer == "0" and spike.layer_times > 10 and spike.share > 0.9
    before = [backward.loss for backward in run.backwards[BAD_STEP - 15 : BAD_STEP]]
    assert min(before) < spike.usual < max(before)


def test_a_bad_target_blames_no_layer():
    (spike,) = train(bad_target).of(Spike)
    assert (spike.samples, spike.layer) == ([BAD_SAMPLE], None)


def test_under_accumulation_the_value_is_the_steps_and_the_rows_a_microbatchs():
    run = train(bad_target, microbatches=4)
    (spike,) = run.of(Spike)
    assert (spike.step, spike.value) == (BAD_STEP, run.steps[BAD_STEP].loss)
    assert (spike.microbatch, spike.rows, spike.samples) == (1, [1], [BAD_SAMPLE])


def test_spoilt_weights_blame_their_layer_and_no_rows_and_the_aftermath_is_not_listed():
    def blow_up(model, step):
        if step == BAD_STEP:
            model[2].weight.data *= 100

    (spike,) = train(during=blow_up).of(Spike)
    assert (spike.step, spike.layer, spike.rows, spike.samples) == (BAD_STEP, "2", [], None)


@pytest.mark.parametrize("lagged", [False, True])
def test_a_gradient_spike_is_seen_through_the_clip_in_the_layer_where_it_arose(lagged):
    def amplify(model, step):
        if step == BAD_STEP:

            def once(module, args, output):
                output.register_hook(lambda gradient: 1000 * gradient)
                handle.remove()

            handle = model[2].register_forward_hook(once)

    run = train(during=amplify, lagged=lagged)
    (spike,) = run.of(Spike)
    assert (spike.step, spike.of, spike.layer) == (BAD_STEP, "grad_norm", "2")
    assert spike.value == run.steps[BAD_STEP].grad_norm_before_clip > 100


def test_a_short_last_group_and_a_changing_loss_scale_are_no_spikes():
    torch.manual_seed(0)
    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu", 2.0, 64.0, growth_interval=15)
    with watching(checks=[SpikesCheck]) as run:
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for step in range(40):
            count = 1 if step == 25 else 4
            for _ in range(count):
                scaler.scale((model(torch.randn(64, 4)) - 3).square().mean() / count).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scaler.get_scale() > 1000 and run.of(Spike) == []


@pytest.mark.parametrize("count", [2, 6])
def test_optimizers_that_share_a_loss_share_its_spike(count):
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(count)))
    with watching(checks=[SpikesCheck]) as run:
        optimizers = [torch.optim.SGD([weight], 0.0) for weight in model.parameters()]
        for step in range(20):
            (model(torch.ones(1, 2)) - (100 if step == 15 else 2)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert [(spike.step, spike.of) for spike in run.of(Spike)] == [(15, "loss")]
