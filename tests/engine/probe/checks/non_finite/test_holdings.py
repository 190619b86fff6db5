"""A NaN or Inf at rest, in buffers and in weights, and in large tensors that are only part bad."""

import pytest

from tests.support.loops import Script, each_lag

NORMED = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 1)
        self.register_buffer("level", torch.zeros({size}))

    def forward(self, x):
        {first}
        return self.head(self.norm(x)){mark}

model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
start = copy.deepcopy(model.state_dict())
train(3)
x, y = batch(True)
{middle}
train(3)
"""
UPDATE = "update(F.mse_loss(model(x), y))"
HUGE = "x[2, 0] = 1e20 if FAULTY else 1\n"


def normed(folder, middle=UPDATE, first="pass", size=4):
    mark = "" if "origin" in first else "  # origin"
    return Script(folder, NORMED.format(middle=middle, first=first, mark=mark, size=size))


@each_lag
def test_statistics_that_overflow_under_a_finite_loss(tmp_path, lagged):
    script = normed(tmp_path, HUGE + UPDATE)
    finding = script.only_finding(lagged=lagged)
    assert (finding.severity, finding.step, finding.line) == ("error", 3, script.origin)
    assert "it was left in norm.running_var of Net" in finding.evidence


@each_lag
@pytest.mark.parametrize(
    "skip",
    [
        "loss = F.mse_loss(model(x), y)\nif loss.isfinite(): update(loss)",
        "optimizer.zero_grad(); F.mse_loss(model(x), y).backward()",
        "with torch.no_grad(): F.mse_loss(model(x), y)",
    ],
)
def test_a_skipped_batch_that_stays_in_the_statistics_is_one_error(tmp_path, skip, lagged):
    script = normed(tmp_path, skip, "x = x.log()  # origin")
    run = script.run(lagged=lagged)
    (finding,) = (finding for finding in run.findings if finding.rule == "non-finite")
    assert (finding.severity, finding.step) == ("error", 3)
    assert finding.line == script.origin or finding.certainty == "unknown"
    assert any("norm.running_mean" in line for line in finding.evidence)


@each_lag
def test_a_last_evaluation_with_bad_statistics_is_no_second_finding(tmp_path, lagged):
    script = normed(tmp_path, HUGE.replace("1e20", "NAN") + "F.mse_loss(model(x), y).backward()")
    last = "model.eval()\nwith torch.no_grad(): F.mse_loss(model(batch()[0]), y)\ndel model\n"
    script.path.write_text(script.path.read_text() + last)
    run = script.run(lagged=lagged)
    assert [f.severity for f in run.findings if f.rule == "non-finite"] == ["error"]


@each_lag
def test_statistics_that_are_restored_are_a_warning(tmp_path, lagged):
    script = normed(tmp_path, f"{HUGE}{UPDATE}\ntrain(2)\nmodel.load_state_dict(start)")
    assert script.only_finding(lagged=lagged).severity == "warning"


@each_lag
@pytest.mark.parametrize("write", ["self.level = self.level + {}", "self.level.add_({})"])
def test_a_buffer_of_the_scripts_own(tmp_path, write, lagged):
    script = normed(tmp_path, first=write.format("x.min().sqrt()") + "  # origin")
    finding = script.only_finding(lagged=lagged)
    assert (finding.severity, finding.step, finding.line) == ("error", 3, script.origin)


@each_lag
def test_a_large_buffer_is_read_by_the_end(tmp_path, lagged):
    script = normed(tmp_path, first="self.level[77_777] += x.min().sqrt()", size=1_000_000)
    finding = script.only_finding(lagged=lagged)
    assert (finding.severity, finding.subjects) == ("error", ["level of Net"])


@each_lag
def test_statistics_that_were_loaded_bad(tmp_path, lagged):
    body = """
    model.insert(1, nn.BatchNorm1d(8, affine=False))
    model[1].running_mean[0] = NAN if FAULTY else 0
    train(2)
    """
    finding = Script(tmp_path, body).only_finding(lagged=lagged)
    assert (finding.severity, finding.step, finding.phase) == ("error", 0, "input")


@each_lag
def test_masks_observers_and_sentinels_are_healthy(tmp_path, lagged):
    body = """
    from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver

    model.insert(1, MinMaxObserver())
    model.insert(1, PerChannelMinMaxObserver(ch_axis=1))
    model.register_buffer("mask", torch.full((3, 3), -INF).triu(1))
    model.register_buffer("grown_mask", torch.zeros(1, 1))
    model.register_buffer("lazy_mask", None)
    model.register_buffer("history", torch.full((9,), NAN))
    model.limit = nn.Parameter(torch.tensor(INF), requires_grad=False)
    train(3)
    model.history[0], model.grown_mask, model.lazy_mask = 1.0, model.mask + 0, model.mask + 0
    train(3)
    model[2].reset_min_max_vals()
    model[0](batch()[0])
    del model, optimizer
    """
    run = Script(tmp_path, body).run(lagged=lagged)
    assert (run.error, run.findings) == (None, [])


AT_REST = {
    "after the last step": ("", "model[0].weight.data[1, 1] = VALUE"),
    "frozen and unused": (
        "model[0].spare = nn.Parameter(torch.ones(3), requires_grad=False)",
        "model[0].spare[1] = VALUE; train(2)",
    ),
    "an average that was called": (
        "average = copy.deepcopy(model).requires_grad_(False); average(batch()[0])",
        "average[2].bias[0] = VALUE; train(2)",
    ),
    "an average that is evaluated": (
        "average = copy.deepcopy(model).requires_grad_(False)",
        "average[2].bias[0] = VALUE; F.mse_loss(average(batch()[0]), batch()[1]); train(2)",
    ),
}


@each_lag
@pytest.mark.parametrize(
    "end", ["", "model = optimizer = average = None", "model.me = [model]; del model; gc.collect()"]
)
@pytest.mark.parametrize("case", AT_REST)
def test_no_run_ends_quietly_with_a_nan_in_its_weights(tmp_path, case, end, lagged):
    before, after = AT_REST[case]
    body = f"import gc\nVALUE = NAN if FAULTY else 1.0\n{before}\ntrain(3)\n{after}\n{end}"
    finding = Script(tmp_path, body).only_finding(lagged=lagged)
    assert (finding.rule, finding.severity) == ("non-finite", "error")
    assert "of Sequential" in " ".join([finding.message, *finding.evidence])


LARGE = """
table = nn.Embedding(80_000, 8, sparse={sparse})
optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
optimizer.register_step_post_hook(lambda *_: {in_step})
for step in range(6):
    value = NAN if FAULTY and step == 5 else 0.0
    optimizer.zero_grad()
    table(torch.tensor([7, 9])).square().mean().backward()
    {before_step}
    optimizer.step()
del table, optimizer
"""


@each_lag
@pytest.mark.parametrize(
    ("sparse", "in_step", "before_step"),
    [
        (False, "table.weight.data[41_234].fill_(value)", "pass"),
        (True, "table.weight.data[41_234].fill_(value)", "pass"),
        (False, "None", "table.weight.grad.data[41_234, 3] = value"),
    ],
)
def test_one_row_of_a_large_table_on_the_last_step(tmp_path, sparse, in_step, before_step, lagged):
    body = LARGE.format(sparse=sparse, in_step=in_step, before_step=before_step)
    finding = Script(tmp_path, body).only_finding(lagged=lagged)
    assert (finding.rule, finding.severity, finding.step) == ("non-finite", "error", 5)


@each_lag
def test_the_norm_of_a_large_gradient_shows_a_write_to_part_of_it(tmp_path, lagged):
    write = "table.weight.grad.data[41_234, 3] = 1000.0 * step"
    script = Script(tmp_path, LARGE.format(sparse=False, in_step="None", before_step=write))
    norms = [step.grad_norm for step in script.run(lagged=lagged).steps]
    assert norms[1:] == pytest.approx([1000, 2000, 3000, 4000, 5000], rel=1e-4)


def test_the_buffers_of_a_scripted_model(tmp_path):
    body = f"""
model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(4), *model))
train(2)
x, y = batch()
{HUGE}{UPDATE}
"""
    finding = Script(tmp_path, body).only_finding()
    assert (finding.severity, finding.step) == ("error", 2)
