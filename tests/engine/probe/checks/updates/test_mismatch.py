"""Faulty optimizers are caught and explained; those that differ on purpose are not accused."""

import threading

import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import nn, optim

from engine.records.updates import UpdateChecked, UpdateMismatch
from tests.support.corpus import CASES, CORPUS
from tests.support.optimizers import (
    UPDATE_CHECKS,
    assert_checked,
    assert_unchecked,
    backward,
    each,
    make_model,
    own_adamw,
    train,
    two_groups,
)
from tests.support.watching import run_script, watching

SLIPS = {
    "coupled": "weight decay is coupled",
    "no decay": "weight decay is missing",
    "doubled": "weight decay is applied twice",
    "after": "weight decay is applied after the update",
    "no bias": "bias correction is missing",
    "ahead": "bias correction is off by a step: it runs one ahead",
    "behind": "bias correction is off by a step: it runs one behind",
    "eps inside": "eps is inside the square root",
    "first lr": "it uses group body's lr, 0.01, not 0.03",
    "frozen": "it is not updated at all",
    "swapped": "the two betas are swapped",
}


@pytest.mark.parametrize("name", ["AdamW", "ProjectAdamW"])
@pytest.mark.parametrize("slip", SLIPS)
def test_each_slip_is_caught_and_named(slip, name):
    (finding,) = train(lambda model: own_adamw(slip, name)(two_groups(model))).findings
    assert (finding.rule, finding.severity) == ("update-mismatch", "warning")
    assert finding.step == (slip == "behind")
    assert SLIPS[slip] in finding.message


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("slip", ["coupled", "no bias", "first lr", "frozen"])
def test_slips_show_in_16_bits(slip, dtype):
    run = train(lambda model: own_adamw(slip)(two_groups(model)), dtype=dtype)
    assert [SLIPS[slip] in finding.message for finding in run.findings] == [True]


@pytest.mark.parametrize("lagged", [False, True])
def test_the_finding_holds_the_numbers(lagged):
    with watching(checks=UPDATE_CHECKS, lagged=lagged) as run:
        model = make_model()
        optimizer = own_adamw("first lr")(two_groups(model))
        backward(model)
        before = model[2].weight.detach().clone()
        optimizer.step()
    (record,), (finding,) = run.of(UpdateMismatch), run.findings
    at = tuple(record.element)
    grad = model[2].weight.grad[at].item()
    wanted = before[at].item() * (1 - 0.03 * 0.1) - 0.03 * grad / (abs(grad) + 1e-6)
    assert (record.before, record.actual) == (before[at].item(), model[2].weight[at].item())
    assert record.expected == pytest.approx(wanted, rel=1e-9)
    assert finding.subjects == ["2.weight", "2.bias"]
    assert "AdamW" in finding.message and "group head" in finding.message
    assert "times the tolerance" in " ".join(finding.evidence)
    assert finding.file == __file__
    assert [group.state for group in run.of(UpdateChecked)[0].groups] == ["checked", "mismatch"]


def test_a_stored_moment_is_checked_too():
    (finding,) = train(lambda model: own_adamw("leaky moment")(model.parameters())).findings
    assert "exp_avg_sq became" in finding.message and finding.count == 6


@pytest.mark.parametrize(("slip", "text"), [("unexplained", "weight became"), ("ascent", "sign")])
def test_other_differences_count_only_under_a_plain_name(slip, text):
    (finding,) = train(lambda model: own_adamw(slip, "MyAdamW")(model.parameters())).findings
    assert text in finding.message
    run = train(lambda model: own_adamw(slip, "TrustAdamW")(model.parameters()))
    assert_unchecked(run, "has a name of its own")


def test_a_step_that_ignores_the_scheduler():
    def halve(step, model, optimizer):
        optimizer.param_groups[0]["lr"] = 0.005 if step >= 3 else 0.01

    run = train(lambda model: own_adamw("default lr")(model.parameters()), after_step=halve)
    assert [(f.step, "the default lr" in f.message) for f in run.findings] == [(4, True)]


@pytest.mark.parametrize("form", [None, "eps hat", "vectors"])
def test_published_forms_pass(form):
    assert_checked(train(lambda model: own_adamw(form)(two_groups(model))))


@pytest.mark.parametrize("form", ["plain", "average", "velocity"])
def test_hand_written_momentum_in_its_usual_forms(form):
    class MomentumSGD(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.05, "momentum": 0.9})

        @torch.no_grad()
        def step(self):
            share, size = {"plain": (1, -0.05), "average": (0.1, -0.05), "velocity": (-0.05, 1)}[
                form
            ]
            for p in self.param_groups[0]["params"]:
                self.state[p]["velocity"] = 0.9 * self.state[p].get("velocity", 0) + share * p.grad
                p += size * self.state[p]["velocity"]

    assert_checked(train(lambda model: MomentumSGD(model.parameters())))


@pytest.mark.parametrize("counted_in", ["state", "attribute"])
def test_textbook_names_and_counts(counted_in):
    class Adam(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.01, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8})
            self.t = 0

        @torch.no_grad()
        def step(self):
            self.t += 1
            for p in self.param_groups[0]["params"]:
                state = self.state[p]
                m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * p.grad
                v = state["v"] = 0.99 * state.get("v", 0) + 0.01 * p.grad**2
                p -= 0.01 * m / (1 - 0.9**self.t) / ((v / (1 - 0.99**self.t)).sqrt() + 1e-8)
                if counted_in == "state":
                    state["t"] = self.t + 1  # the count of the next step

    assert_checked(train(lambda model: Adam(model.parameters())))


def starting_from(zero, rate=0.9):
    class Adam(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8})
            self.state.update({p: {"m": zero, "v": zero, "t": 0} for p in each(self)})

        @torch.no_grad()
        def step(self):
            for p, state in self.state.items():
                t = state["t"] = state["t"] + 1
                m = state["m"] = 0.9 * state["m"] + (1 - rate) * p.grad
                v = state["v"] = 0.99 * state["v"] + 0.01 * p.grad**2
                p -= 0.01 * m / (1 - 0.9**t) / ((v / (1 - 0.99**t)).sqrt() + 1e-8)

    return train(lambda model: Adam(model.parameters()))


@pytest.mark.parametrize("zero", [0, 0.0, torch.zeros(())], ids=repr)
def test_moments_may_start_as_a_plain_zero(zero):
    assert_checked(starting_from(zero))
    (finding,) = starting_from(zero, rate=0.0).findings
    assert (finding.rule, finding.step) == ("update-mismatch", 0)


def test_a_moment_that_is_another_plain_number_is_listed():
    assert_unchecked(starting_from(0.5), "exp_avg is not element-wise")


AROUND_STEP = {
    "clips": (lambda o: nn.utils.clip_grad_norm_(each(o), 0.1), None),
    "centralises": (lambda o: [p.grad.sub_(p.grad.mean()) for p in each(o)], None),
    "scales": (lambda o: [setattr(p, "grad", p.grad * 3) for p in each(o)], None),
    "clamps": (None, lambda o: [p.clamp_(-0.1, 0.1) for p in each(o)]),
    "projects": (None, lambda o: [p.div_(p.norm()) for p in each(o)]),
    "warms up": (lambda o: [g.update(lr=g["lr"] * 1.1) for g in o.param_groups], None),
}


@pytest.mark.parametrize("base", [optim.SGD, optim.AdamW])
@pytest.mark.parametrize("what", AROUND_STEP)
def test_a_subclass_may_work_around_the_step(what, base):
    before, after = AROUND_STEP[what]

    class Custom(base):
        @torch.no_grad()
        def step(self):
            before and before(self)
            super().step()
            after and after(self)

    run = train(lambda model: Custom(two_groups(model), weight_decay=0.1))
    assert_unchecked(run, "the updates of Custom")


def test_a_subclass_may_skip_steps():
    class EveryOther(optim.Adam):
        calls = 0

        def step(self):
            self.calls += 1
            if self.calls % 2:
                super().step()

    assert_unchecked(train(lambda model: EveryOther(model.parameters())), "from step 1 on")


def test_a_subclass_that_leaves_one_tensor_out():
    class Tiled(optim.SGD):
        def step(self):
            kept = each(self)[2].detach().clone()
            super().step()
            each(self)[2].data.copy_(kept)

    (finding,) = train(lambda model: Tiled(model.parameters(), lr=0.1)).findings
    assert finding.subjects == ["2.weight"] and "not updated at all" in finding.message


def test_a_subclass_may_freeze_a_tensor():
    class Thawing(optim.AdamW):
        def step(self):
            each(self)[0].grad = None
            super().step()

    assert_unchecked(train(lambda model: Thawing(model.parameters())), "is a subclass")


def test_a_subclass_may_exempt_parameters_from_decay():
    class Selective(optim.AdamW):
        def __init__(self, params):
            super().__init__(params)
            self.no_decay = set()

    assert_unchecked(train(lambda model: Selective(model.parameters())), "its option no_decay")


def test_another_threads_step_is_no_mismatch():
    with watching(checks=UPDATE_CHECKS) as run:
        model = make_model()
        rival = optim.SGD(model.parameters(), lr=0.1)

        class SGD(optim.Optimizer):
            def step(self):
                thread = threading.Thread(target=rival.step)
                thread.start()
                thread.join()

        backward(model)
        SGD(model.parameters(), {"lr": 0.0}).step()
    assert_unchecked(run, "several threads")


def test_an_own_class_may_clamp():
    assert_unchecked(train(lambda model: own_adamw("clamp")(model.parameters())), "clamp")


def test_step_hooks_run_outside_the_check():
    def build(model):
        optimizer = optim.Adam(model.parameters())
        optimizer.register_step_pre_hook(lambda o, *_: AROUND_STEP["clips"][0](o) and None)
        optimizer.register_step_post_hook(lambda o, *_: [p.data.mul_(0.9) for p in each(o)])
        return optimizer

    assert_checked(train(build))


def with_state(model):
    optimizer = own_adamw()(model.parameters())
    optimizer.state[model[0].weight]["compensation"] = torch.zeros(24, 8)
    return optimizer


UNCHECKED = {
    "not element-wise": lambda m: optim.Adafactor(m.parameters()),
    "Muon: its rule is not": lambda m: optim.Muon([m[0].weight]),
    "radam.RAdam has no oracle": lambda m: pytorch_optimizer.RAdam(m.parameters()),
    "its option cautious": lambda m: pytorch_optimizer.Lion(m.parameters(), cautious=True),
    "its option lr_scale": lambda m: own_adamw()([{"params": m.parameters(), "lr_scale": 2}]),
    "its state compensation": with_state,
    "not that of a known rule": lambda m: own_adamw(name="Ranger")(m.parameters()),
    "shared memory": lambda m: optim.SGD(m.share_memory().parameters()),
}


@pytest.mark.parametrize("reason", UNCHECKED)
def test_what_has_no_oracle_is_listed_and_still_charted(reason):
    run = train(UNCHECKED[reason])
    assert_unchecked(run, reason)
    assert run.steps[-1].delta_norm > 0 and len(run.steps) == 6


def test_a_look_alike_with_the_same_keys_is_not_matched():
    def build(model):
        optimizer = schedulefree.AdamWScheduleFreePaper(model.parameters())
        optimizer.train()
        return optimizer

    assert_unchecked(train(build), "AdamWScheduleFreePaper has no oracle")


def test_the_optimizer_inside_a_wrapper_is_checked():
    def build(model):
        return pytorch_optimizer.Lookahead(own_adamw("no decay")(model.parameters()), k=2)

    assert train(build).rules == ["update-mismatch"]


def test_a_parameter_listed_twice_is_an_error():
    with pytest.warns(UserWarning, match="duplicate"):
        run = train(lambda m: optim.SGD([*m.parameters(), m[0].weight], lr=0.1))
    (finding,) = run.findings
    assert (finding.severity, finding.subjects) == ("error", ["0.weight"])
    assert "listed twice" in finding.message


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler(fused, lagged):
    with watching(checks=UPDATE_CHECKS, lagged=lagged) as run:
        model = make_model()
        optimizer = optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        for _ in range(10):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = model(torch.randn(4, 8)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_checked(run)
    assert 0 < len(run.of(UpdateChecked)) == len(run.steps) < 10


def test_nothing_follows_from_a_nan():
    def poison(step, model, optimizer):
        if step == 1:
            model[0].weight.data.fill_(torch.nan)

    run = train(lambda model: optim.AdamW(model.parameters()), after_step=poison)
    assert not run.of(UpdateMismatch)
    assert run.of(UpdateChecked)[-1].groups[0].state == "unchecked"


def test_checking_leaves_no_trace():
    with watching(checks=UPDATE_CHECKS):
        model = make_model()
        optimizer = optim.SGD(model.parameters())
        backward(model)
        rng = torch.get_rng_state()
        optimizer.step()
        torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.zeros(24, 8)))
    assert not optimizer.state and torch.equal(rng, torch.get_rng_state())


@pytest.mark.parametrize(
    "case", [c for c in CASES if c["suite"].startswith("update-")], ids=lambda c: c["script"]
)
def test_corpus_faults_and_their_fixes(case):
    (finding,) = run_script(CORPUS / case["script"], checks=UPDATE_CHECKS).findings
    assert (finding.rule, finding.step) == (case["rule"], case["step"])
    assert case["subject"] in finding.message
    assert_checked(run_script(CORPUS / case["script"], "--fixed", checks=UPDATE_CHECKS))
