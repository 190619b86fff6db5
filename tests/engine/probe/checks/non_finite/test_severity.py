"""A NaN is an error if the script trains on it, dies of it or keeps it, and otherwise a warning."""

import pytest

from engine.records.commands import Go
from engine.records.run import Finding, Paused
from tests.support.loops import Script, each_lag

LOOP = """
for step in range(8):
    x, y = batch(step == {bad})
    optimizer.zero_grad()
    loss = {loss}  # origin
    {rest}
"""
TORCHS, BY_HAND = "F.mse_loss(model(x), y.log())", "(model(x).exp() * y).sqrt().mean()"
IN_GRAPH = "F.mse_loss((model(x).exp() * y).log(), y)"
STEP = "loss.backward(); optimizer.step()"
SKIPS = {
    "before backward": f"if not loss.isfinite(): continue\n    {STEP}",
    "by its number": f"if math.isnan(loss.item()): continue\n    {STEP}",
    "after backward": "loss.backward()\n    if loss.isfinite(): optimizer.step()",
    "gradients mended": (
        "loss.backward()\n    for p in model.parameters(): p.grad.nan_to_num_(0)\n"
        "    optimizer.step()"
    ),
}
DEATHS = {
    "raises before backward": f"assert loss.isfinite()\n    {STEP}",
    "raises after backward": "loss.backward(); assert loss.isfinite(); optimizer.step()",
    "exits": f"if math.isnan(loss.item()): sys.exit(0)\n    {STEP}",
    "breaks": f"if loss.isnan(): break\n    {STEP}",
    "breaks after backward": "loss.backward()\n    if loss.isnan(): break\n    optimizer.step()",
    "trains": STEP,
}


def loop(folder, rest, loss=IN_GRAPH, bad=3, end=""):
    return Script(folder, LOOP.format(bad=bad, loss=loss, rest=rest) + end)


@each_lag
def test_optimizers_inside_the_pass_train_on_a_bad_loss_with_finite_gradients(tmp_path, lagged):
    body = """
        for weight in model.parameters():
            own = torch.optim.SGD([weight], lr=0.01)
            weight.register_post_accumulate_grad_hook(lambda _, o=own: o.step() or o.zero_grad())
        for step in range(8):
            x, y = batch(step == 3)
            (model(x).exp() * y).log().mean().backward()  # origin
    """
    script = Script(tmp_path, body)
    finding = script.only_finding(lagged=lagged)
    assert (finding.severity, finding.step, finding.line) == ("error", 3, script.origin)


@each_lag
@pytest.mark.parametrize("loss", [IN_GRAPH, BY_HAND], ids=["torch's loss", "a loss by hand"])
@pytest.mark.parametrize("skip", SKIPS)
def test_a_skipped_batch_is_a_warning_with_its_origin(tmp_path, skip, loss, lagged):
    script = loop(tmp_path, SKIPS[skip], loss)
    finding = script.only_finding(lagged=lagged)
    assert (finding.rule, finding.severity, finding.step) == ("non-finite", "warning", 3)
    assert (finding.line, finding.certainty) == (script.origin, "exact")


@each_lag
@pytest.mark.parametrize("end", ["", "sys.exit(0)"])
@pytest.mark.parametrize("bad", [0, 7])
@pytest.mark.parametrize("skip", ["before backward", "after backward"])
def test_so_is_the_first_or_the_last_batch(tmp_path, skip, bad, end, lagged):
    (finding,) = loop(tmp_path, SKIPS[skip], TORCHS, bad, end).run(lagged=lagged).findings
    assert (finding.severity, finding.step) == ("warning", bad)


@each_lag
@pytest.mark.parametrize("death", DEATHS)
def test_a_script_that_dies_of_it_or_trains_on_it_gets_an_error_and_no_warning_first(
    tmp_path, death, lagged
):
    run = loop(tmp_path, DEATHS[death]).run(lagged=lagged)
    assert [(f.severity, f.step, f.op) for f in run.findings] == [("error", 3, "log")]
    assert {finding.severity for finding in run.of(Finding)} == {"error"}


IN_A_FUNCTION = """
def train_step(x, y):
    loss = {loss}  # origin
    held.append(weakref.ref(loss))
    {rest}

import weakref
held = []
for step in range(9):
    train_step(*batch(step % 3 == 2))
    if step % 3 == 1:
        assert not any(loss() for loss in held)
"""
RETURNS = f"if not torch.isfinite(loss): return\n    optimizer.zero_grad(); {STEP}"
PASSES = f"if math.isfinite(loss.item()): optimizer.zero_grad(); {STEP}\n    return 1"


@each_lag
@pytest.mark.parametrize(
    ("loss", "rest"), [(IN_GRAPH, RETURNS), (BY_HAND, RETURNS), (BY_HAND, PASSES)]
)
def test_a_skip_in_a_function_that_has_returned(tmp_path, loss, rest, lagged):
    script = Script(tmp_path, IN_A_FUNCTION.format(loss=loss, rest=rest))
    finding = script.only_finding(lagged=lagged)
    assert (finding.severity, finding.count, finding.line) == ("warning", 3, script.origin)
    assert finding.certainty == "exact"


@pytest.mark.parametrize("status", [0, 1])
def test_an_exit_from_a_helper_that_tests_the_loss(tmp_path, status):
    body = f"""
    def check(loss):
        if loss.isfinite():
            return
        raise SystemExit({status})

    def main():
        x, y = batch(True)
        loss = {BY_HAND}
        check(loss)
        loss.backward()

    main()
    """
    assert Script(tmp_path, body).only_finding().severity == "error"


@each_lag
def test_a_warning_becomes_an_error_when_the_same_fault_gets_through(tmp_path, lagged):
    body = """
    for step in range(8):
        x, y = batch(step in (2, 5))
        loss = F.mse_loss((model(x).exp() * y).log(), y)
        if step > 3 or loss.isfinite():
            update(loss)
    """
    run = Script(tmp_path, body).run(lagged=lagged)
    assert [finding.severity for finding in run.findings] == ["error"]
    assert run.of(Finding)[0].severity == "warning"
    assert "no update has used it" not in run.findings[0].evidence


@each_lag
@pytest.mark.parametrize("loss", [IN_GRAPH, "model(x).mean() + y.log().mean()"])
@pytest.mark.parametrize(("skip", "pauses"), [(STEP, 1), (SKIPS["after backward"], 0)])
def test_only_a_bad_update_is_paused_for(tmp_path, skip, pauses, loss, lagged):
    script = loop(tmp_path, skip, loss)
    run = script.run(lagged=lagged, await_verdicts=True, on_pause=lambda _: [Go()])
    assert [(p.step, p.point) for p in run.of(Paused)] == [(3, "before-update")] * pauses


RESTORED = """
start = copy.deepcopy(model.state_dict())
for step in range(4):
    x, y = batch(step == 2)
    update({loss})
{restore}
train({steps})
"""
SPOILS, MISLEADS = IN_GRAPH, "model(x).mean() * (1000 if step else 1) + y.log().mean()"
LOAD = "model.load_state_dict(start)"
BY_DATA = "for p, old in zip(model.parameters(), start.values()): p.data.copy_(old)"


@each_lag
@pytest.mark.parametrize(
    ("loss", "restore", "steps", "severity"),
    [
        (SPOILS, LOAD, 3, "warning"),
        (SPOILS, f"{LOAD}; optimizer = torch.optim.Adam(model.parameters())", 1, "warning"),
        (SPOILS, BY_DATA, 1, "warning"),
        (SPOILS, LOAD, 0, "error"),
        (SPOILS, "model[0].reset_parameters()", 3, "error"),
        (MISLEADS, LOAD, 3, "warning"),
        ("model(x).mean() + y.log().mean()", "", 3, "error"),
    ],
)
def test_a_script_that_restores_its_weights_and_trains_on(
    tmp_path, loss, restore, steps, severity, lagged
):
    script = Script(tmp_path, RESTORED.format(loss=loss, restore=restore, steps=steps))
    assert [finding.severity for finding in script.run(lagged=lagged).findings] == [severity]


@each_lag
def test_a_healthy_model_does_not_make_up_for_a_ruined_one(tmp_path, lagged):
    anew = "model = nn.Linear(4, 1); optimizer = torch.optim.SGD(model.parameters(), lr=0.01)"
    script = Script(tmp_path, RESTORED.format(loss=SPOILS, restore=anew, steps=3))
    assert [finding.severity for finding in script.run(lagged=lagged).findings] == ["error"]


@each_lag
@pytest.mark.parametrize("bad", [3, 7])
@pytest.mark.parametrize(("test", "severity"), [("loss.isfinite()", "warning"), ("True", "error")])
def test_a_loop_that_updates_by_hand(tmp_path, test, severity, bad, lagged):
    body = f"""
    del optimizer
    for step in range(8):
        x, y = batch(step == {bad})
        model.zero_grad()
        loss = {IN_GRAPH}
        loss.backward()
        for p in model.parameters() if {test} else ():
            p.data -= 0.01 * p.grad
    """
    assert Script(tmp_path, body).only_finding(lagged=lagged).severity == severity


@each_lag
@pytest.mark.parametrize(("bad", "severity"), [("step == 3", "warning"), ("step >= 3", "error")])
def test_a_bad_loss_that_a_scaler_skips(tmp_path, bad, severity, lagged):
    body = f"""
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for step in range(20):
        x, y = batch({bad})
        optimizer.zero_grad()
        scaler.scale({IN_GRAPH}).backward()
        scaler.step(optimizer)
        scaler.update()
    """
    assert Script(tmp_path, body).only_finding(lagged=lagged).severity == severity
