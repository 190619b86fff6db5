"""A NaN that only an evaluation has."""

import pytest

from tests.support.loops import Script, each_lag

VALIDATED = """
class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = model

    def forward(self, x):
        return self.inner(x) + x[:, :1].{rows}log()  # origin

model = Head()
for epoch in range(3):
    train(4)
    with torch.{mode}():
        x, y = batch(epoch > 0)
        {use}
train(1)
"""
USES = {
    "torch's loss": "print(F.mse_loss(model(x), y))",
    "a loss module": "print(nn.L1Loss()(model(x), y))",
    "a number": "error = (model(x) - y).abs().mean().item()",
    "a tensor": "error = (model(x) - y).abs().mean()",
    "a dict": "errors = {'mean': (model(x) - y).abs().mean().item()}",
    "a list": "errors = [(model(x) - y).abs().mean().item()]",
}


def validated(folder, use, mode="no_grad", rows=""):
    return Script(folder, VALIDATED.format(use=use, mode=mode, rows=rows))


@each_lag
@pytest.mark.parametrize("use", USES)
def test_it_is_a_warning_with_its_line(tmp_path, use, lagged):
    script = validated(tmp_path, USES[use])
    finding = script.only_finding(lagged=lagged)
    assert (finding.rule, finding.severity, finding.step) == ("non-finite", "warning", 8)
    assert (finding.line, finding.op) == (script.origin, "log")
    assert "evaluation" in finding.message


@each_lag
@pytest.mark.parametrize("mode", ["inference_mode", "enable_grad"])
def test_whatever_the_grad_mode(tmp_path, mode, lagged):
    finding = validated(tmp_path, USES["torch's loss"], mode).only_finding(lagged=lagged)
    assert (finding.severity, finding.count) == ("warning", 2)


@each_lag
def test_outputs_of_nothing_but_nan_need_no_loss(tmp_path, lagged):
    script = validated(tmp_path, "print(model(x).argmax(1))", rows="min().")
    assert script.only_finding(lagged=lagged).line == script.origin


@each_lag
def test_a_running_sum_that_is_only_printed(tmp_path, lagged):
    body = """
    @torch.no_grad()
    def evaluate():
        total = 0.0
        for index in range(6):
            total += model(batch(index == 1)[0].log()).abs().mean().item()
        print(total)

    train(2)
    evaluate()
    """
    assert Script(tmp_path, body).only_finding(lagged=lagged).severity == "warning"


@each_lag
def test_a_loss_by_hand_of_finite_outputs(tmp_path, lagged):
    script = validated(tmp_path, "val_loss = (model(x.abs()) - y.log()).mean().item()")
    finding = script.only_finding(lagged=lagged)
    assert finding.severity == "warning"
    assert "the script's val_loss is NaN" in finding.evidence


@each_lag
def test_a_script_that_dies_of_it(tmp_path, lagged):
    script = validated(tmp_path, "assert not math.isnan(F.mse_loss(model(x), y).item())")
    assert script.only_finding(lagged=lagged).severity == "error"


@each_lag
@pytest.mark.parametrize(
    "use",
    [
        "error = (model(x) - y)[y > 0].abs().mean().item()",
        "error = F.mse_loss(model(x), y, reduction='none').nanmean()",
        "best_loss = INF; model(x)",
        "precision = torch.tensor(0.0) / 0; model(x.abs())",
        "scores = model(x.abs()).masked_fill(y > 0, -INF).max()",
    ],
)
def test_padded_rows_masks_and_other_numbers_are_healthy(tmp_path, use, lagged):
    run = validated(tmp_path, use).run(lagged=lagged)
    assert (run.error, run.findings) == (None, [])


@each_lag
def test_a_loss_that_is_not_known_yet_is_healthy(tmp_path, lagged):
    body = """
    val_loss, teacher = NAN, copy.deepcopy(model)
    for step in range(4):
        x, _ = batch()
        with torch.no_grad():
            y = teacher(x) + 1
        empty = F.mse_loss(model(x)[:0], y[:0])
        update(F.mse_loss(model(x), y) + empty.nan_to_num())
    """
    assert Script(tmp_path, body).run(lagged=lagged).findings == []


@each_lag
def test_a_teachers_nan_that_is_trained_on_is_one_error(tmp_path, lagged):
    body = """
    teacher = copy.deepcopy(model)
    for step in range(4):
        x, y = batch(step == 2)
        with torch.no_grad():
            y = teacher(x * y.min().sqrt())
            print(F.mse_loss(model(x), y))
        update(F.mse_loss(model(x), y))
    """
    assert Script(tmp_path, body).only_finding(lagged=lagged).severity == "error"
