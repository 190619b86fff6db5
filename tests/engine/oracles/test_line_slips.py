"""A slip in any line of Adam or SGD is caught even in a subclass, and variants are not accused."""

import pytest
import torch
from torch import optim

from tests.support.optimizers import assert_checked, assert_unchecked, train, two_groups

ADAM = """
state["step"] += 1
t = float(state["step"])
m.mul_(b1).add_(g, alpha=1 - b1)
v.mul_(b2).addcmul_(g, g, value=1 - b2)
c1, c2 = 1 - b1**t, 1 - b2**t
denom = v.sqrt() / c2**0.5 + eps
p.mul_(1 - lr * wd)
p.sub_(lr / c1 * m / denom)
"""
SGD = """
g = g + wd * p
buf.mul_(mu).add_(g)
p.sub_(lr * (g + mu * buf if group["nesterov"] else buf))
"""


def written(base, source, old="", new="", subclass=True):
    """A subclass of `base`, or a class under a name of its own, whose step is `source`, edited."""
    assert old in source
    code = compile(source.replace(old, new), "<step>", "exec")

    @torch.no_grad()
    def step(self):
        self.calls = getattr(self, "calls", 0) + 1
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                keys = ["momentum_buffer"] if base is optim.SGD else ["exp_avg", "exp_avg_sq"]
                kept = [state.setdefault(key, torch.zeros_like(p)) for key in keys]
                names = {"g": p.grad, "lr": group["lr"], "wd": group["weight_decay"]}
                if base is optim.SGD:
                    names |= {"buf": kept[0], "mu": group["momentum"]}
                else:
                    state.setdefault("step", torch.zeros(()))
                    names |= dict(
                        zip(("m", "v", "b1", "b2"), (*kept, *group["betas"]), strict=True)
                    )
                    names["eps"] = group["eps"]
                exec(code, {"torch": torch, **locals(), **names})

    def init(self, params, **settings):
        optim.Optimizer.__init__(self, params, base([torch.zeros(1)], **settings).defaults)

    members = {"step": step, "__module__": "__main__"} | ({} if subclass else {"__init__": init})
    return type(f"House{base.__name__}", (base if subclass else optim.Optimizer,), members)


def adamw(*edit, subclass=True, **options):
    kind = written(optim.AdamW, ADAM, *edit, subclass=subclass)
    return train(
        lambda model: kind(two_groups(model), lr=0.07, weight_decay=0.1), steps=12, **options
    )


def sgd(*edit, subclass=True, nesterov=False):
    kind = written(optim.SGD, SGD, *edit, subclass=subclass)
    settings = {"lr": 0.07, "momentum": 0.9, "weight_decay": 0.1, "nesterov": nesterov}
    return train(lambda model: kind(two_groups(model), **settings), steps=12)


ADAM_SLIPS = [
    (
        'state["step"] += 1\nt = float(state["step"])',
        't = float(state["step"] + 1)',
        0,
        "never adv",
    ),
    ('state["step"] += 1', 'state["step"].fill_(1)', 1, "never advances"),
    ('state["step"] += 1', 'state["step"] += 2', 0, "t = t_old + 1 + 1|one ahead"),
    ("alpha=1 - b1", "alpha=1", 0, "m = beta1 * m_old + g"),
    ("alpha=1 - b1", "alpha=b1", 0, "`m = "),
    ("m.mul_(b1).add_(g, alpha=1 - b1)", "m.lerp_(g, b1)", 0, "`m = "),
    ("m.mul_(b1).add_(g, alpha=1 - b1)", "m.lerp_(g, 1 - b2)", 0, "`m = "),
    ("m.mul_(b1)", "m", 1, "m = m_old + (1 - beta1) * g"),
    ("m.mul_(b1)", "m = m.mul(b1)", 0, "exp_avg is used and never stored"),
    ("v.mul_(b2)", "v.mul_(b1)", 1, "v = beta1 * v_old"),
    ("value=1 - b2", "value=1 - b1", 0, "`v = "),
    ("addcmul_(g, g, value=1 - b2)", "add_(g.abs(), alpha=1 - b2)", 0, "`v = "),
    ("addcmul_(g, g, value=1 - b2)", "add_(((1 - b2) * g) ** 2)", 0, "`v = "),
    ("1 - b1**t,", "(1 - b1) ** t,", 1, "correction1 = (1 - beta1) ** t"),
    ("1 - b2**t", "1 - b2", 1, "correction2 = 1 - beta2`"),
    ("1 - b2**t", "1 - b1**t", 0, "correction2"),
    ("c1, c2 =", "c2, c1 =", 0, "correction"),
    ("c2**0.5", "c2", 0, "denom = sqrt(v) / correction2 + eps"),
    ("/ c2**0.5", "* c2**0.5", 0, "correction2"),
    ("v.sqrt() / c2**0.5", "v / c2", 0, "denom = v / correction2 + eps"),
    ("v.sqrt()", "v.sqrt_()", 0, "exp_avg_sq is overwritten in place"),
    ("lr / c1 * m", "lr * m.div_(c1)", 0, "exp_avg is overwritten in place"),
    ("lr / c1", "lr * c1", 0, "correction1"),
    ("lr / c1", "1 / c1", 0, "its numbers fit"),
    ("* m /", "* g /", 0, "its numbers fit"),
    ("/ denom", "* denom", 0, "its numbers fit"),
    ("1 - lr * wd", "1 + lr * wd", 0, "1 + lr * weight_decay"),
]


@pytest.mark.parametrize("subclass", [True, False])
@pytest.mark.parametrize(("old", "new", "step", "text"), ADAM_SLIPS)
def test_a_slip_in_each_line_of_adam(old, new, step, text, subclass):
    (finding,) = adamw(old, new, subclass=subclass).findings
    assert (finding.rule, finding.severity, finding.step) == ("update-mismatch", "warning", step)
    assert any(words in finding.message for words in text.split("|"))


def test_one_count_that_every_parameter_advances():
    class SharedAdam(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8})
            self.t = 0

        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                self.t += 1
                state = self.state[p]
                m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * p.grad
                v = state["v"] = 0.99 * state.get("v", 0) + 0.01 * p.grad**2
                p -= 0.01 * m / (1 - 0.9**self.t) / ((v / (1 - 0.99**self.t)).sqrt() + 1e-8)

    (finding,) = train(lambda model: SharedAdam(model.parameters())).findings
    assert "advances by 4 in one step" in finding.message


@pytest.mark.parametrize("subclass", [True, False])
@pytest.mark.parametrize(
    ("old", "new", "nesterov"),
    [
        ("g + wd * p", "g - wd * p", False),
        ("buf.mul_(mu)", "buf", False),
        ("buf.mul_(mu)", "buf.mul_(1 - mu)", False),
        ("buf.mul_(mu)", "buf = buf.mul(mu)", False),
        ("buf.mul_(mu).add_(g)", "buf.add_(g).mul_(mu)", False),
        ("add_(g)", "add_(g, alpha=lr)", False),
        ("else buf", "else g", False),
        ("p.sub_(lr * ", "p.sub_(", False),
        ("g + mu * buf", "buf + mu * g", True),
        ("g + mu * buf", "g + buf", True),
        ("g + mu * buf", "mu * buf", True),
    ],
)
def test_a_slip_in_each_line_of_sgd(old, new, nesterov, subclass):
    (finding,) = sgd(old, new, subclass=subclass, nesterov=nesterov).findings
    assert finding.rule == "update-mismatch" and finding.step <= 1


@pytest.mark.parametrize("subclass", [True, False])
def test_the_lines_as_published_pass(subclass):
    assert_checked(adamw(subclass=subclass))
    assert_checked(sgd(subclass=subclass))
    assert_checked(sgd(subclass=subclass, nesterov=True))


UPDATE = "lr / c1 * m / denom"
ADAM_VARIANTS = {
    "AdaBelief": ("addcmul_(g, g,", "addcmul_(g - m, g - m,"),
    "AdaMomentum": ("addcmul_(g, g,", "addcmul_(m, m,"),
    "Yogi": ("v.mul_(b2).addcmul_(g, g,", "v.addcmul_((g * g - v).sign(), g * g,"),
    "Padam": ("v.sqrt() / c2**0.5", "(v / c2) ** 0.25"),
    "Nesterov": ("* m /", "* (b1 * m + (1 - b1) * g) /"),
    "cautious": ("* m /", "* m * (m * g > 0) /"),
    "Grams": ("* m /", "* m.abs() * g.sign() /"),
    "atan2": (UPDATE, "lr * torch.atan2(m / c1, denom)"),
    "clipped": (UPDATE, "lr * (m / c1 / denom).clamp(-0.5, 0.5)"),
    "LAMB": ("lr / c1", "lr / c1 * p.norm() / (m / c1 / denom).norm()"),
    "rectified": (UPDATE, f"lr / c1 * m if t < 5 else 0.1 * {UPDATE}"),
    "warm-up of 10": ("lr / c1", "lr * min(t / 10, 1) / c1"),
    "warm-up of 1000": ("lr / c1", "lr * t / 1000 / c1"),
    "a tenth for vectors": ("lr / c1", "lr * (1 if p.dim() > 1 else 0.1) / c1"),
    "reset": ("m.mul_(b1)", "m.mul_(b1 * (t % 5 > 0))"),
    "ascent": ("m.mul_(b1).add_(g,", "m.mul_(b1).add_(-g,"),
    "fully decoupled": ("1 - lr * wd", "1 - wd"),
    "counts elsewhere": ('state["step"] += 1\nt = float(state["step"])', "t = self.calls"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", ADAM_VARIANTS)
def test_variants_of_adam_are_not_accused(variant, dtype):
    run = adamw(*ADAM_VARIANTS[variant], dtype=dtype)
    assert run.findings == []
    if dtype is torch.float32:  # in 16 bits a variant may be within rounding of the rule
        assert_unchecked(run, "it departs from AdamW's rule")


SGD_VARIANTS = {
    "average": ("add_(g)", "add_(g, alpha=1 - mu)"),
    "always Nesterov": ('group["nesterov"]', "True"),
    "quasi-hyperbolic": ("else buf", "else 0.3 * g + 0.7 * buf"),
    "Signum": ("else buf", "else buf.sign()"),
    "LARS": ("add_(g)", "add_(g * 0.01 * p.norm() / g.norm())"),
    "restarts": ("mul_(mu)", "mul_(mu * (self.calls % 4 > 0))"),
    "rising momentum": ("mul_(mu)", "mul_(min(mu, (self.calls - 1) / 10))"),
    "normalised": ("else buf", "else (1 - mu) * buf"),
}


@pytest.mark.parametrize("variant", SGD_VARIANTS)
def test_variants_of_sgd_are_not_accused(variant):
    assert_unchecked(sgd(*SGD_VARIANTS[variant]), "it departs from SGD's rule")
