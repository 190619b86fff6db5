"""A kept step, put back into the script: does it repeat, and is the outcome told truly?"""

import pytest

from engine.records.commands import Evaluate, Go
from engine.records.inspection import Evaluation
from engine.records.logs import PlannedSteps
from engine.records.run import Paused, Stopping
from tests.support.capsules import Script
from tests.support.models import mlp, sgd, train_step
from tests.support.watching import watching

# The log of a negative number, in one row of step 300's batch.
LATE_NAN = """
    EPS = 0.0
    data = torch.rand(2480, 4), torch.rand(2480, 1) + 0.1
    order = torch.randperm(2480).tolist()
    data[1][order[300 * 8 + 5]] = -1e-3
    BAD = order[300 * 8 + 5]
    dataset = torch.utils.data.TensorDataset(*data)
    for x, y in torch.utils.data.DataLoader(dataset, 8, sampler=order):
        optimizer.zero_grad()
        guess = model(x)
        loss = (guess * (y + EPS).log()).square().mean()
        loss.backward()
        optimizer.step()
"""
SHORT = LATE_NAN.replace("300", "20").replace("2480", "200")


SCALED = "    scaler = torch.amp.GradScaler('cpu')" + LATE_NAN
SCALED = SCALED.replace("loss.backward()", "scaler.scale(loss).backward()")
SCALED = SCALED.replace("optimizer.step()", "scaler.step(optimizer); scaler.update()")


@pytest.mark.parametrize("source", [LATE_NAN, SCALED], ids=["plain", "GradScaler"])
def test_a_nan_at_step_300_replays_to_its_line_and_sample(tmp_path, source):
    script = Script(tmp_path, source).run()
    (capsule,) = script.errors
    outcome = script.replay(capsule)
    assert (outcome.step, outcome.match, outcome.was_bad) == (300, "exact", True)
    assert outcome.is_bad and not (outcome.is_edited or outcome.is_cured or outcome.why_not)
    (finding,) = script.replayed.findings
    assert (finding.step, finding.op, finding.certainty) == (300, "log", "exact")
    assert finding.line == script.line_of(".log()")
    assert finding.samples == [script.original.namespace["BAD"]]
    assert [backward.step for backward in script.replayed.backwards] == [300]
    assert script.replayed.of(Stopping)[0].reason == "replayed step 300"


def test_an_infinite_ctc_loss_matches_exactly(tmp_path):
    source = """
    for step in range(12):
        optimizer.zero_grad()
        scores = (model(torch.rand(8, 4)) * torch.arange(5.0)).log_softmax(-1).view(4, 2, 5)
        lengths = [1, 9 if step == 10 else 2]
        labels = torch.ones(2, 9, dtype=torch.long)
        torch.nn.functional.ctc_loss(scores, labels, [4, 4], lengths).backward()
        optimizer.step()
    """
    assert Script(tmp_path, source).run().replay().match == "exact"


@pytest.mark.parametrize("is_replay", [False, True])
def test_a_replay_takes_no_progress_from_a_trainer_that_has_just_started(is_replay):
    with watching() as run:
        run.probe.state.plans.trainer_began("trainer", lambda: (0, 14))
        if is_replay:
            run.probe.state.jump_to(6)
        train_step(model := mlp(), sgd(model))
    assert len(run.of(PlannedSteps)) == (not is_replay)


@pytest.mark.parametrize(
    "old, new",
    [
        ("EPS = 0.0", "EPS = 0.01"),
        ("(y + EPS).log()", "y.clamp(min=1e-3).log()"),
        ("guess = model(x)", "y = y.abs()\n    guess = model(x * 1)\n    y = y.abs()"),
    ],
)
def test_an_edit_that_cures_the_step(tmp_path, old, new):
    script = Script(tmp_path, SHORT).run()
    script.edit(old, new)
    outcome = script.replay()
    assert outcome.is_cured and outcome.match == "different" and not script.replayed.findings


def test_an_edit_that_does_not(tmp_path):
    script = Script(tmp_path, SHORT).run()
    script.edit("EPS = 0.0", "print()\nEPS = 1e-8")
    outcome = script.replay()
    assert outcome.is_edited and outcome.is_bad and not outcome.is_cured
    assert "before its first call" in outcome.why_not


def test_an_edit_that_skips_the_batch_does_not_make_the_next_one_the_step(tmp_path):
    script = Script(tmp_path, SHORT).run()
    script.edit("    loss.backward()", "    if loss.isnan(): continue\n    loss.backward()")
    outcome = script.replay()
    assert outcome.match == "none" and "another batch" in outcome.why_not
    assert not (outcome.is_cured or script.replayed.backwards)


def test_gradients_that_the_script_never_clears_are_carried_in(tmp_path):
    script = Script(tmp_path, SHORT.replace("optimizer.zero_grad()", "")).run()
    script.edit("guess * (y + EPS).log()", "guess * 0")
    script.replay()
    before, now = script.original.backwards[19], script.replayed.backwards[0]
    assert now.grad_norms == before.grad_norms and now.grad_norm > 0


def test_a_fix_to_a_target_is_not_overwritten(tmp_path):
    source = """
        for step in range(8):
            x, y = torch.randn(8, 4), torch.randn(8, 1)
            y[0] = math.nan if step == 5 else 0
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    script = Script(tmp_path, source).run()
    script.edit("model(x), y)", "model(x), y.nan_to_num())")
    assert script.replay().is_cured


# Each gives `loss` from something that the capsule has to hold, and `bad` makes it a NaN.
STEPS = {
    "random numbers drawn in the step": (
        "import numpy; own, rng = torch.Generator(), numpy.random.default_rng()",
        "loss = model(x).mean() * random.random() * numpy.random.rand() * rng.random()"
        " * torch.rand(1, generator=own).sum()",
    ),
    "a counter in a module": (
        "class Aged(nn.Linear):\n"
        "    calls = 0\n"
        "    def forward(self, x):\n"
        "        self.calls += 1\n"
        "        return super().forward(x) * self.calls\n"
        "model[0] = Aged(4, 8); optimizer = torch.optim.SGD(model.parameters(), 0.01)",
        "loss = model(x).square().mean()",
    ),
    "spectral norm": (
        "nn.utils.parametrizations.spectral_norm(model[0])",
        "loss = model(x).square().mean()",
    ),
    "carried state": (
        "rnn, state = nn.LSTM(4, 4), None; optimizer.add_param_group({'params': rnn.parameters()})",
        "out, state = rnn(x, state); state = tuple(s.detach() for s in state)\n"
        "    loss = model(out).square().mean()",
    ),
    "an input that is written over": (
        "model.insert(0, nn.LeakyReLU(inplace=True))",
        "loss = model(x).square().mean()",
    ),
    "a frame that has returned": (
        "def loss_of(batch, weight): return (model(batch['x']) - batch['y']).abs().mean() * weight",
        "loss = loss_of({'x': x, 'y': torch.randn(8, 1)}, step / 10)",
    ),
    "a target that no variable holds": (
        "targets = iter(torch.randn(9, 8, 1))",
        "loss = F.mse_loss(model(x), next(targets))",
    ),
    "a teacher": (
        "teacher = network()",
        "with torch.no_grad(): y = teacher(x); teacher[0].weight.data.mul_(0.9)\n"
        "    guess = model(x)\n"
        "    with torch.no_grad(): z = teacher(x + 1)\n"
        "    loss = (guess - y - z).square().mean()",
    ),
    "an evaluation without no_grad": (
        "",
        "model.eval(); [model(torch.randn(8, 4)) for _ in range(40)]; model.train()\n"
        "    loss = model(x).square().mean()",
    ),
    "an optimizer built later, for weights that were frozen": (
        "model[0].requires_grad_(False); optimizer = torch.optim.SGD(model[4].parameters(), 0.1)",
        "if step == 3: optimizer = torch.optim.Adam(model.requires_grad_().parameters())\n"
        "    loss = model(x).square().mean()",
    ),
    "autocast and channels last": (
        "model = nn.Conv2d(2, 3, 1).to(memory_format=torch.channels_last)\n"
        "optimizer = torch.optim.Adam(model.parameters())",
        "x = x.view(2, 2, 2, 4).contiguous(memory_format=torch.channels_last)\n"
        "    with torch.autocast('cpu'): loss = model(x).float().square().mean()",
    ),
}
LOOP = """
{}
for step in range(9):
    x, bad = torch.randn(8, 4), torch.tensor(-1.0 if step == 7 else 1.0)
    {}
    optimizer.zero_grad()
    (loss * bad.sqrt()).backward()
    optimizer.step()
"""


@pytest.mark.parametrize("lagged", [False, pytest.param(True, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", STEPS)
def test_the_step_repeats_bit_for_bit(tmp_path, name, lagged):
    script = Script(tmp_path, LOOP.format(*STEPS[name])).run(lagged=lagged)
    outcome = script.replay(lagged=lagged)
    assert outcome.matched and outcome.is_bad
    assert outcome.step == script.original.findings[0].step > 5


@pytest.mark.parametrize("factor", ["bad.sqrt()", "(1 + (loss * 0 + bad + 1).sqrt())"])
def test_another_step_is_never_passed_off_as_the_bad_one(tmp_path, factor):
    """The first makes a NaN loss, and the second only a NaN gradient."""
    hidden = "noise = iter(range(1, 99))", "loss = (model(x) * next(noise)).square().mean()"
    script = Script(tmp_path, LOOP.format(*hidden).replace("bad.sqrt()", factor)).run()
    outcome = script.replay()
    assert not outcome.matched and "lacks" in outcome.why_not


ACCUMULATED = """
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2, enabled={})
    for i in range(40):
        x = torch.randn(8, 4)
        loss = (model(x) * torch.tensor(-1.0 if i == 29 else 1.0).sqrt()).square().mean() / 4
        scaler.scale(loss).backward()
        if i % 4 == 3:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
"""


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_every_microbatch_is_replayed_with_its_loss_scale(tmp_path, is_scaled, lagged):
    script = Script(tmp_path, ACCUMULATED.format(is_scaled)).run(lagged=lagged)
    assert script.replay().matched
    original = [b for b in script.original.backwards if b.step == 7][:4]
    told = [
        [repr((b.step, b.loss, b.grad_norm, b.loss_scale)) for b in backwards]
        for backwards in (original, script.replayed.backwards)
    ]
    assert told[0] == told[1] and len(told[0]) == 4


def test_a_gan_whose_generator_goes_bad_after_the_other_update(tmp_path):
    source = """
        maker = network(4)
        other = torch.optim.Adam(maker.parameters(), 1e-2)
        for step in range(8):
            fake = maker(torch.randn(8, 4))
            optimizer.zero_grad()
            (model(fake.detach()).mean() - model(torch.randn(8, 4)).mean()).backward()
            optimizer.step()
            other.zero_grad()
            (model(fake).square() * (1 if step != 5 else math.inf)).mean().backward()
            other.step()
    """
    script = Script(tmp_path, source).run()
    assert script.replay().matched
    assert [(f.step, f.line) for f in script.replayed.findings] == [(5, script.line_of("math.inf"))]


def test_the_update_repeats_with_the_optimizers_state_and_rate(tmp_path):
    source = """
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(45):
            optimizer.zero_grad()
            (model(torch.randn(8, 4)) - (100 if step == 40 else 1)).square().mean().backward()
            optimizer.step()
            schedule.step()
    """
    script = Script(tmp_path, source).run(capsules="full")
    (spike,) = script.capsules
    outcome = script.replay(spike)
    assert outcome.matched and not (outcome.was_bad or outcome.is_bad)
    then, (now,) = script.original.steps[40], script.replayed.steps
    assert (now.step, now.lrs, now.delta_norms) == (40, then.lrs, then.delta_norms)


def test_a_script_that_exits_before_its_backward(tmp_path):
    stop = "loss = model(x).mean() * bad.sqrt()\n    if not loss.isfinite(): sys.exit(1)"
    script = Script(tmp_path, LOOP.format("", stop)).run()
    assert script.replay().matched and script.replayed.findings[0].op == "sqrt"
    script.edit("bad.sqrt()", "bad.abs()")
    assert script.replay().is_cured


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize("microbatches", [1, 3])
def test_a_collapsing_loss_scale(tmp_path, microbatches, lagged):
    source = f"""
        scaler = torch.amp.GradScaler("cpu", 1.0)
        for step in range(20):
            optimizer.zero_grad()
            for left in reversed(range({microbatches})):
                x, y = torch.randn(8, 4), torch.randn(8, 1)
                out = (model(x) - y).abs() * (step < 5 or left > 0)
                scaler.scale((out.sqrt() + y).mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    script = Script(tmp_path, source).run(lagged=lagged)
    outcome = script.replay()
    assert (outcome.step, outcome.match, outcome.is_bad) == (5, "exact", True)
    assert len(script.replayed.backwards) == microbatches


@pytest.mark.parametrize("lagged", [False, True])
def test_a_scale_that_collapses_after_another_models_healthy_update(tmp_path, lagged):
    source = """
        other = nn.Linear(4, 1)
        optimizers = torch.optim.SGD(other.parameters(), 0.01), optimizer
        scalers = torch.amp.GradScaler("cpu", 256.0), torch.amp.GradScaler("cpu", 1.0)
        for step in range(20):
            x = torch.randn(8, 4)
            for net, each, scaler in zip((other, model), optimizers, scalers):
                each.zero_grad()
                scaler.scale((net(x).abs() * (step < 5 or net is other)).sqrt().mean()).backward()
                scaler.step(each)
                scaler.update()
    """
    script = Script(tmp_path, source).run(lagged=lagged)
    assert len(script.errors) == 1 and script.replay().is_bad


def test_two_losses_that_are_scaled_before_one_backward(tmp_path):
    source = """
        scaler = torch.amp.GradScaler("cpu", 256.0)
        for step in range(8):
            optimizer.zero_grad()
            out = model(torch.randn(8, 4)) * (math.nan if step == 5 else 1)
            (scaler.scale(out.square().mean()) + scaler.scale(out.mean())).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    outcome = Script(tmp_path, source).run().replay()
    assert (outcome.step, outcome.match, outcome.is_bad) == (5, "exact", True)


def test_a_script_with_another_model_is_not_trained_to_its_end(tmp_path):
    script = Script(tmp_path, SHORT).run()
    script.edit("model = network()", "model = nn.Linear(4, 1)")
    outcome = script.replay()
    assert outcome.match == "none" and "never called a Sequential" in outcome.why_not
    assert len(script.replayed.backwards) < 25


def test_the_dashboard_gets_a_pause_in_the_step_with_its_variables(tmp_path):
    script = Script(tmp_path, SHORT).run()
    commands = [Evaluate(request=1, source="y.min().item() < 0"), Go(script_pauses=True)]
    script.replay(await_verdicts=True, go=commands[1], on_pause=lambda _: commands)
    pauses = [(paused.step, paused.point) for paused in script.replayed.of(Paused)]
    assert pauses == [(20, "before-update"), (20, "step")]
    assert {answer.text for answer in script.replayed.of(Evaluation)} == {"True"}


TRAINER = """
    import tempfile, transformers
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = model
        def forward(self, x, labels):
            return {"loss": (self.net(x) * labels.log()).square().mean()}
    class Counting(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(torch.utils.data.DataLoader(rows, 4))
        def compute_loss(self, model, inputs, **_):
            return model(**inputs)["loss"] * (1 + self.state.global_step)
    rows = [{"x": torch.rand(4), "labels": torch.rand(1) - int(at == 2405)} for at in range(2440)]
    options = dict(use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True)
    options |= dict(per_device_train_batch_size=4, gradient_accumulation_steps=2, max_steps=303)
    with tempfile.TemporaryDirectory() as folder:
        Counting(Net(), transformers.TrainingArguments(folder, **options)).train()
"""
LIGHTNING = """
    import lightning
    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model
        def training_step(self, batch, index):
            x, y = batch
            return (self.net(x) * y.log()).square().mean() * (1 + self.global_step)
        def configure_optimizers(self):
            return optimizer
    rows = [(torch.rand(4), torch.rand(1) - int(at == 2405)) for at in range(2440)]
    options = dict(accelerator="cpu", logger=False, enable_checkpointing=False, max_epochs=1)
    trainer = lightning.Trainer(enable_progress_bar=False, accumulate_grad_batches=2, **options)
    trainer.fit(Net(), torch.utils.data.DataLoader(rows, 4))
"""


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "package, source",
    [("transformers", TRAINER), ("lightning", LIGHTNING)],
    ids=["Trainer", "Lightning"],
)
def test_step_300_under_a_trainer(tmp_path, package, source):
    pytest.importorskip(package)
    script = Script(tmp_path, source).run()
    outcome = script.replay()
    assert outcome.matched and outcome.step == 300
    (finding,) = script.replayed.findings
    assert (finding.step, finding.line) == (outcome.step, script.line_of(".log()"))
    assert finding.samples == [2405]
