"""Gradients that the script adds up in buffers of its own."""

import pytest

from tests.support.loops import Script, each_lag

LOOP = """
{setup}
params = list(model.parameters())
stepped = {stepped}
optimizer = torch.optim.SGD(stepped, lr=0.01)
totals = [torch.zeros_like(p) for p in stepped]
for step in range(6):
    for micro in range(4):
        {data}
        F.mse_loss(model(x.to(params[0].dtype)).float(), x[:, :1].sin()).backward()
        for index, (p, total) in enumerate(zip(params, totals)):
            if FAULTY and {overwrites}:
                total.copy_(p.grad)  # origin
            elif not (FAULTY and {ignores}):
                total += p.grad
        if {clears}:
            model.zero_grad()
    for p, total in zip(stepped, totals):
        {give}
    {clip}
    optimizer.step()
    optimizer.zero_grad()
    model.zero_grad()
    for p, source, total in zip(params, stepped, totals):
        p.data.copy_(source)
        total.zero_()
"""
USUAL = {
    "setup": "",
    "stepped": "params",
    "data": "x = torch.randn(6, 4)",
    "overwrites": "True",
    "ignores": "False",
    "clears": "True",
    "give": "p.grad = total",
    "clip": "",
}
IN_PLACE = {"clears": "micro < 3", "give": "p.grad.copy_(total / 4)"}
ONE_TENSOR = {"setup": "model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.AvgPool1d(8))"}
VARIANTS = {
    "assigned": {},
    "averaged": {"give": "p.grad = total / 3"},
    "clipped": {"clip": "nn.utils.clip_grad_norm_(stepped, 0.01)"},
    "written in place": IN_PLACE,
    "only the first is kept": {"overwrites": "False", "ignores": "micro"},
    "one of the buffers": {"overwrites": "index == 0"},
    "one tensor": ONE_TENSOR,
    "one tensor, in place": ONE_TENSOR | IN_PLACE,
    "bfloat16": {"setup": "model.bfloat16()", "give": "p.grad = total / 3"},
    "master weights": {
        "setup": "model.bfloat16()",
        "stepped": "[p.detach().float().requires_grad_() for p in params]",
    },
}


def loop(folder, changes):
    return Script(folder, LOOP.format(**USUAL | changes))


@each_lag
@pytest.mark.parametrize("variant", VARIANTS)
def test_an_overwritten_buffer_is_found_and_a_correct_one_is_not(tmp_path, variant, lagged):
    finding = loop(tmp_path, VARIANTS[variant]).only_finding(lagged=lagged)
    assert (finding.rule, finding.severity) == ("lost-gradient", "warning")
    assert finding.step <= 1


def test_the_finding_names_the_copy_and_its_parameters(tmp_path):
    script = loop(tmp_path, VARIANTS["one of the buffers"])
    finding = script.only_finding()
    assert (finding.line, finding.subjects) == (script.origin, ["0.weight"])
    assert "Of a step's 4 backwards, SGD got only the last one's" in finding.message


@pytest.mark.parametrize("way", [{}, IN_PLACE, {"give": "p.grad = total / 4"}])
@pytest.mark.parametrize(
    "data",
    [
        "x = torch.ones(6, 4)",
        "x = torch.ones(6, 4) + 0.01 * torch.randn(6, 4)",
        "x = torch.randn(6, 4) * (1e3 if micro == 3 else 1)",
    ],
    ids=["equal", "alike", "the last outweighs the rest"],
)
def test_microbatches_whose_sum_looks_like_one_of_them_are_healthy(tmp_path, data, way):
    assert loop(tmp_path, {"data": data, **way}).run("--fixed").findings == []
