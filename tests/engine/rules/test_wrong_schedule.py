import pytest

from engine.probe.checks.schedule import ScheduleCheck
from engine.records.logs import PlannedSteps
from tests.support.loops import Script, each_lag

CHECKS = [ScheduleCheck]
HELPERS = """
import functools
from torch.optim.lr_scheduler import *
def epochs(count, batches, each_batch):
    for _ in range(count):
        for _ in range(batches):
            train(1)
            each_batch and scheduler.step()
        each_batch or scheduler.step()
def linear(step, *, num_training_steps):
    return 1 - step / num_training_steps
def warm_up(step):
    return min((step + 1) / 4, 1 - step / 100)
def sgd(lr=0.01):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)
def saved_after_ten_steps():
    global optimizer, scheduler
    optimizer = sgd()
    scheduler = LambdaLR(optimizer, warm_up)
    epochs(1, 10, each_batch=True)
    return copy.deepcopy((optimizer.state_dict(), scheduler.state_dict()))
"""
IN_BATCHES = [
    "OneCycleLR(optimizer, 0.01, 24)",
    "CosineAnnealingLR(optimizer, 24)",
    "LambdaLR(optimizer, functools.partial(linear, num_training_steps=24))",
    "SequentialLR(optimizer, [LinearLR(optimizer), CosineAnnealingLR(optimizer, 19)], [5])",
]


def run(tmp_path, body, *args):
    return Script(tmp_path, HELPERS + body).run(*args, checks=CHECKS)


def message_of(tmp_path, body, **options):
    script = Script(tmp_path, HELPERS + body)
    finding = script.only_finding(checks=CHECKS, **options)
    assert (finding.rule, finding.line) == ("wrong-schedule", script.origin)
    return finding.message


@pytest.mark.parametrize("built", IN_BATCHES)
def test_a_schedule_in_batches_that_is_stepped_once_an_epoch(tmp_path, built):
    message = message_of(tmp_path, f"scheduler = {built}  # origin\nepochs(4, 6, not FAULTY)")
    assert "built for 24 steps, and the run had 24" in message and "once in 6" in message


def test_a_schedule_that_is_never_stepped_and_then_deleted(tmp_path):
    body = """
scheduler = OneCycleLR(optimizer, 0.01, 24)  # origin
train(24) if FAULTY else epochs(1, 24, True)
del scheduler
"""
    assert "on none" in message_of(tmp_path, body)


@each_lag
def test_a_schedule_in_epochs_that_is_stepped_on_each_batch(tmp_path, lagged):
    """The rate underflows to 0 in the end, which is no second finding."""
    body = "scheduler = ExponentialLR(optimizer, 1e-8)  # origin\nepochs(2, 30, FAULTY)"
    script = Script(tmp_path, HELPERS + body)
    (finding,) = script.run(checks=CHECKS, lagged=lagged).findings
    assert (finding.rule, finding.line, finding.step) == ("wrong-schedule", script.origin, 1)
    assert script.run("--fixed", checks=CHECKS, lagged=lagged).findings == []


@pytest.mark.parametrize("built", ["StepLR(optimizer, 9)", "ReduceLROnPlateau(optimizer)"])
def test_a_scheduler_on_a_replaced_optimizer(tmp_path, built):
    body = f"""
scheduler = {built}  # origin
train(2)
optimizer = sgd()
scheduler = scheduler if FAULTY else {built}
for _ in range(6):
    train(2)
    scheduler.step({"1.0" * ("Plateau" in built)})
"""
    assert "drives an optimizer that does not step" in message_of(tmp_path, body)


def test_an_optimizer_that_takes_over_while_the_check_rests(tmp_path):
    body = """
scheduler, second = ExponentialLR(optimizer, 0.99), sgd()  # origin
epochs(1, 14, True)
optimizer = second if FAULTY else optimizer
epochs(1, 14, True)
"""
    assert "drives an optimizer that does not step" in message_of(tmp_path, body)


@each_lag
@pytest.mark.parametrize("is_built_first", [True, False])
def test_a_restart_on_a_resume(tmp_path, is_built_first, lagged):
    body = f"""
state, position = saved_after_ten_steps()
optimizer = sgd()
{is_built_first} or optimizer.load_state_dict(state)
scheduler = LambdaLR(optimizer, warm_up)  # origin
{is_built_first} and optimizer.load_state_dict(state)
FAULTY or scheduler.load_state_dict(position)
epochs(1, 3, True)
"""
    assert "starts again" in message_of(tmp_path, body, lagged=lagged)


RESUMED = "state, _ = saved_after_ten_steps()\noptimizer = sgd({})\nscheduler = {}\n"
RESUMED += "optimizer.load_state_dict(state)\n"
HEALTHY = {
    "early stopping": "scheduler = OneCycleLR(optimizer, 0.01, 240)\nepochs(4, 6, True)",
    "early stopping in epochs": "scheduler = CosineAnnealingLR(optimizer, 30)\nepochs(4, 6, False)",
    "another takes over": "scheduler = CosineAnnealingLR(optimizer, 24)\nepochs(8, 1, True)\n"
    "train(16)",
    "a cosine that cycles": "scheduler = CosineAnnealingLR(optimizer, 4)\nepochs(1, 48, True)",
    "a rate copied by hand": """
scheduler, optimizer = ExponentialLR(optimizer, 0.9), sgd()
for _ in range(8):
    train(1)
    scheduler.step()
    optimizer.param_groups[0]["lr"] = scheduler.get_last_lr()[0]
""",
    "optimizers that take turns": """
scheduler = ExponentialLR(optimizer, 0.9)
for optimizer in (optimizer, sgd(), optimizer):
    epochs(1, 6, True)
""",
    "a new peak": RESUMED.format(0.02, "LambdaLR(optimizer, warm_up)") + "epochs(1, 3, True)",
    "no memory": RESUMED.format(0.01, "ExponentialLR(optimizer, 0.9)") + "epochs(1, 3, True)",
    "last_epoch set": RESUMED.format(0.01, "LambdaLR(optimizer, warm_up)")
    + "scheduler.last_epoch = 10\nepochs(1, 3, True)",
    "the epoch given": RESUMED.format(0.01, "CosineAnnealingWarmRestarts(optimizer, 50)")
    + "train(1)\nscheduler.step(11)\ntrain(1)",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", HEALTHY)
def test_schedules_that_only_look_wrong(tmp_path, name):
    result = run(tmp_path, HEALTHY[name])
    assert result.steps and result.error is None and "wrong-schedule" not in result.rules


def plans(result):
    return [record.total_steps for record in result.of(PlannedSteps)]


@pytest.mark.parametrize("built", IN_BATCHES)
def test_a_declared_length_is_the_plan_only_at_its_own_pace(tmp_path, built):
    body = f"train(2)\nscheduler = {built}\nepochs(3, 4, not FAULTY)"
    assert plans(run(tmp_path, body, "--fixed")) == [26]
    assert plans(run(tmp_path, body)) == []


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("scheduler = CosineAnnealingLR(optimizer, 10)\nepochs(3, 3, False)", [30]),
        ("scheduler = CosineAnnealingLR(optimizer, 90)\nepochs(1, 30, True)", [90]),
        ("scheduler = LinearLR(optimizer, total_iters=9)\nepochs(1, 5, True)", []),
        (  # as accelerate does on two ranks
            "scheduler = OneCycleLR(optimizer, 0.01, 20)\n"
            "for _ in range(4): train(1), scheduler.step(), scheduler.step()",
            [10],
        ),
    ],
    ids=["in epochs", "across rests", "a warm-up", "twice a step"],
)
def test_plans(tmp_path, body, expected):
    assert plans(run(tmp_path, body)) == expected
