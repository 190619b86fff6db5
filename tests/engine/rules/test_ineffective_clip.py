import pytest

from engine.probe.checks.ineffective_clip import IneffectiveClipCheck
from tests.support.loops import Script, each_lag

CHECKS = [IneffectiveClipCheck]
HELPERS = """
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
def backward(net=model):
    x, y = batch()
    F.mse_loss(net(x), 50 * y).backward()
"""

# Each with a part of its message.
FAULTS = {
    "a spent filter": """no parameters
trainable = filter(lambda p: p.requires_grad, model.parameters())
trainable = trainable if FAULTY else list(trainable)
for _ in range(14):
    optimizer.zero_grad()
    backward()
    clip_grad_norm_(trainable, 1.0)  # origin
    optimizer.step()
""",
    "before backward": """have no gradients
for _ in range(14):
    optimizer.zero_grad()
    FAULTY or backward()
    clip_grad_norm_(model.parameters(), 1.0)  # origin
    FAULTY and backward()
    optimizer.step()
""",
    "before backward, on zeros": """are cleared
for _ in range(14):
    optimizer.zero_grad(set_to_none=False)
    FAULTY or backward()
    clip_grad_norm_(model.parameters(), 1.0)  # origin
    FAULTY and backward()
    optimizer.step()
""",
    "by value after the step, with accumulation": """are cleared
for _ in range(14):
    optimizer.zero_grad()
    backward(), backward()
    FAULTY and optimizer.step()
    clip_grad_value_(model.parameters(), 0.1)  # origin
    FAULTY or optimizer.step()
""",
    "in a closure, in Lightning's order": """are cleared
def closure():
    FAULTY and clip_grad_norm_(model.parameters(), 1.0)  # origin
    optimizer.zero_grad()
    backward()
    FAULTY or clip_grad_norm_(model.parameters(), 1.0)
for _ in range(14):
    optimizer.step(closure)
""",
    "a copy of the model": """no optimizer holds
average = copy.deepcopy(model)
for _ in range(14):
    optimizer.zero_grad()
    backward()
    clip_grad_norm_((average if FAULTY else model).parameters(), 1.0)  # origin
    optimizer.step()
""",
    "the critic in the generator's turn": """are cleared
critic = nn.Linear(1, 1)
critics = torch.optim.SGD(critic.parameters(), lr=0.01)
for _ in range(14):
    critics.zero_grad()
    backward(lambda x: critic(model(x).detach()))
    clip_grad_norm_(critic.parameters(), 1.0)
    critics.step()
    optimizer.zero_grad()
    backward(lambda x: critic(model(x)))
    clip_grad_norm_((critic if FAULTY else model).parameters(), 1.0)  # origin
    optimizer.step()
""",
}

# What each does before its step, and after it.
HEALTHY = {
    "only the norm": ("", "clip_grad_norm_(model.parameters(), 1e9)"),
    "a second clip for the log": (
        "clip_grad_norm_(model.parameters(), 1.0)",
        "clip_grad_norm_(model.parameters(), 1.0)",
    ),
    "a frozen part": ("clip_grad_norm_(frozen.parameters(), 1.0)", ""),
    "an idle part": ("clip_grad_norm_(idle.parameters(), 1.0)", ""),
    "an update by hand": (
        "",
        "clip_grad_norm_(model.parameters(), 1.0); model[0].bias.data -= 0.1 * model[0].bias.grad",
    ),
    "gradients copied out": (
        "",
        "optimizer.zero_grad(); backward(); clip_grad_norm_(model.parameters(), 1.0)",
    ),
    "an earlier microbatch": ("clip_grad_norm_(model.parameters(), 1.0); backward()", ""),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_clip_that_no_step_gets(tmp_path, name):
    words, _, body = FAULTS[name].partition("\n")
    script = Script(tmp_path, HELPERS + body)
    finding = script.only_finding(checks=CHECKS, lagged=True)
    assert (finding.rule, finding.line) == ("ineffective-clip", script.origin)
    assert words in finding.message


@each_lag
@pytest.mark.parametrize("name", HEALTHY)
def test_clips_that_only_look_wasted(tmp_path, name, lagged):
    before, after = HEALTHY[name]
    body = f"""
frozen, idle = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)
optimizer.add_param_group({{"params": idle.parameters()}})
for _ in range(14):
    optimizer.zero_grad()
    backward()
    {before}
    optimizer.step()
    {after}
"""
    run = Script(tmp_path, HELPERS + body).run(checks=CHECKS, lagged=lagged)
    assert len(run.steps) == 14 and "ineffective-clip" not in run.rules


def test_it_is_withdrawn_once_the_line_works(tmp_path):
    body = """
for step in range(16):
    optimizer.zero_grad()
    backward()
    clip_grad_norm_([p for p in model.parameters() if step >= 10], 1.0)
    optimizer.step()
"""
    run = Script(tmp_path, HELPERS + body).run(checks=CHECKS)
    assert run.findings == []
    assert [record.withdrawn for record in run.records if hasattr(record, "rule")] == [False, True]
