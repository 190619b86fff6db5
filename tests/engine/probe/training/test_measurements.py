"""Each quantity against an independent calculation."""

import gc
import math
import weakref

import pytest
import schedulefree
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import engine
from engine.probe.script import naming
from engine.probe.tensors.norms import measure_norms
from engine.probe.tensors.readback import Readback
from engine.probe.training import clock, deltas
from engine.probe.training.tracks import Track
from engine.records.loop import Logged, ManualUpdate, Params, SkippedStep
from tests.support.loops import each_lag
from tests.support.memory import collector_off
from tests.support.models import loss_of, mlp, sgd, train_step
from tests.support.watching import watching


def norm(tensors):
    return torch.cat([t.detach().double().flatten() for t in tensors]).norm().item()


def copies(model):
    return [p.detach().clone() for p in model.parameters()]


def change(before, model):
    return [a.double() - b.double() for a, b in zip(before, model.parameters(), strict=True)]


@each_lag
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("width", [8, 5000], ids=["packed", "mixed"])
def test_accumulated_and_clipped_step(lagged, dtype, width):
    model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 1)).to(dtype)
    losses, grad_norms = [], []
    with watching(lagged=lagged) as run:
        optimizer = sgd(model, lr=0.5, weight_decay=0.1)
        for _ in range(2):
            loss = model(torch.randn(8, 4, dtype=dtype)).square().mean()
            loss.backward()
            losses.append(loss.item())
            grad_norms.append(norm(p.grad for p in model.parameters()))
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        before = copies(model)
        optimizer.step()
    close = {"rel": 1e-2 if dtype is torch.bfloat16 else 1e-5}
    (step,) = run.steps
    assert [b.loss for b in run.backwards] == losses
    assert [b.grad_norm for b in run.backwards] == pytest.approx(grad_norms, rel=1e-5)
    assert (step.loss, step.lrs, step.weight_decays) == (sum(losses), [0.5], [0.1])
    assert step.grad_norms == pytest.approx([norm([p.grad]) for p in model.parameters()], rel=1e-5)
    assert step.delta_norms == pytest.approx([norm([d]) for d in change(before, model)], **close)
    assert step.weight_norm == pytest.approx(norm(model.parameters()), rel=1e-5)
    assert not step.delta_estimated


@pytest.mark.parametrize("size", [1.0, 1e25], ids=["ordinary", "squares overflow"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_weight_too_large_to_pack_has_exact_norms(layout, size):
    model = nn.Conv2d(128, 64, 3).to(memory_format=layout)
    model.weight.data.mul_(size)
    with watching() as run:
        optimizer = sgd(model, lr=0.5, weight_decay=0.1)
        model(torch.randn(2, 128, 3, 3)).mean().backward()
        before = copies(model)
        optimizer.step()
    (step,) = run.steps
    assert step.delta_norms == pytest.approx([norm([d]) for d in change(before, model)], rel=1e-5)
    assert step.weight_norms == pytest.approx([norm([p]) for p in model.parameters()], rel=1e-5)


@each_lag
def test_a_large_weight_has_an_estimated_delta_and_exact_norms(lagged):
    model = nn.Linear(1024, 512)
    with watching(lagged=lagged) as run:
        optimizer = sgd(model)
        model(torch.randn(64, 1024)).square().mean().backward()
        model.weight.grad.data.mul_(3)  # leaves the version counter alone
        before = copies(model)
        optimizer.step()
    (step,) = run.steps
    assert [run.names.param(param) for param in step.estimated] == ["weight"]
    assert step.delta_norm == pytest.approx(norm(change(before, model)), rel=0.05)
    assert step.grad_norm == pytest.approx(norm(p.grad for p in model.parameters()), rel=1e-4)


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (torch.full((4,), 1e30), 2e30),
        (torch.full((4,), 6e4).half(), 1.2e5),
        (torch.tensor([1.0, math.inf]), math.inf),
        (torch.tensor([3 + 4j]), 5.0),
        (torch.eye(4).to_sparse(), 2.0),
        (torch.empty(0), 0.0),
        (torch.empty(3, device="meta"), None),
        (None, None),
    ],
)
def test_norms_of_awkward_tensors(tensor, expected):
    seen = []
    measure_norms(Readback(None), [torch.ones(4), tensor, torch.ones(9)], seen.extend)
    assert seen == [2.0, expected and pytest.approx(expected, rel=1e-3), 3.0]


@each_lag
@pytest.mark.parametrize("fused", [False, True])
def test_the_scale_is_taken_out_and_skipped_attempts_are_left_out(lagged, fused):
    model = mlp()
    with watching(lagged=lagged) as run:
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for overflows in (True, False):
            optimizer.zero_grad()
            loss = loss_of(model)
            true_norm = norm(torch.autograd.grad(loss, model.parameters(), retain_graph=True))
            scaler.scale(loss).backward()
            if overflows:
                model[0].bias.grad[0] = math.inf
            scaler.step(optimizer)
            scaler.update()
    (step,) = run.steps
    assert [(r.step, r.loss_scale) for r in run.of(SkippedStep)] == [(0, 1024.0)]
    # Steps are counted from calls, and GradScaler calls a fused optimizer even to skip.
    assert (step.step, step.track_step, step.loss_scale) == (int(fused), 0, 512.0)
    for record in (step, run.backwards[1]):
        assert (record.loss, record.grad_norm) == pytest.approx((loss.item(), true_norm), rel=1e-5)


def test_a_repeated_closure_gives_its_first_loss_and_the_whole_change():
    model, losses, x = mlp(), [], torch.randn(8, 4)
    with watching() as run:
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

        def closure():
            optimizer.zero_grad()
            losses.append(model(x).square().mean())
            losses[-1].backward()
            return losses[-1]

        optimizer.step(closure)
        first_count, before = len(losses), copies(model)
        optimizer.step(closure)
    assert [step.loss for step in run.steps] == [losses[0].item(), losses[first_count].item()]
    assert run.steps[1].delta_norm == pytest.approx(norm(change(before, model)), rel=1e-5)
    assert [b.step for b in run.backwards].count(0) == first_count > 1


def test_a_wrapper_that_is_no_optimizer_gives_the_true_change():
    model = mlp()
    with watching() as run:
        optimizer = schedulefree.ScheduleFreeWrapper(sgd(model, lr=0.3))
        optimizer.train()
        for _ in range(5):
            before = copies(model)
            train_step(model, optimizer)
    assert len(run.steps) == 5
    assert run.steps[-1].delta_norm == pytest.approx(norm(change(before, model)), rel=1e-4)


def test_a_gan_shares_a_step_and_keeps_its_losses_apart():
    def train(generator, critic):
        optimizers = sgd(critic), sgd(generator)
        for _ in range(3):
            yield train_step(critic, optimizers[0])
            yield train_step(lambda x: critic(generator(x)), optimizers[1])

    with watching() as run:
        expected = list(train(mlp(4, 4), mlp()))
    assert [(s.step, s.track, s.track_step) for s in run.steps] == [
        (step, track, step) for step in range(3) for track in range(2)
    ]
    assert [step.loss for step in run.steps] == expected
    assert run.names.param(run.steps[1].params[0]) == "generator.0.weight"


@pytest.mark.parametrize("lagged", [False, True])
def test_a_gan_whose_adversarial_term_starts_late_is_quiet_and_keeps_its_losses_apart(lagged):
    expected = []
    with watching(lagged=lagged) as run:
        coder, critic = mlp(4, 4), mlp()
        optimizers = sgd(coder), sgd(critic)
        for weight in (0.0, 0.0, 0.0, 0.0, 1.0, 1.0):
            x = torch.randn(8, 4)
            made = coder(x)
            losses = (
                (made - x).square().mean() - weight * critic(made).mean(),
                weight * (critic(made.detach()) - critic(x)).mean(),
            )
            for loss, optimizer in zip(losses, optimizers, strict=True):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                expected.append(loss.item())
    assert run.findings == [] and [step.loss for step in run.steps] == expected


def test_a_loop_from_scratch_has_steps_names_and_deltas():
    def train(slope):
        for _ in range(3):
            (slope - 1).square().sum().backward()
            slope.data -= 0.25 * slope.grad
            slope.grad = None

    with watching() as run:
        train(torch.zeros(3, requires_grad=True))
    assert [backward.step for backward in run.backwards] == [0, 1, 2]
    assert run.names.param(run.backwards[0].params[0]) == "slope"
    deltas = [update.delta_norm for update in run.of(ManualUpdate)]
    assert deltas == pytest.approx([0.5 * 3**0.5, 0.25 * 3**0.5])


def test_master_weights_take_their_names_and_all_microbatches_feed_them():
    model, losses = mlp().bfloat16(), []
    with watching() as run:
        masters = [p.detach().float() for p in model.parameters()]
        optimizer = torch.optim.SGD(masters, lr=0.1)
        for _ in range(3):
            losses.append(model(torch.randn(8, 4).bfloat16()).float().mean())
            losses[-1].backward()
            for master, p in zip(masters, model.parameters(), strict=True):
                master.grad = p.grad.float() + (0 if master.grad is None else master.grad)
                p.grad = None
        optimizer.step()
    (step,) = run.steps
    assert [run.names.param(p) for p in step.params] == [n for n, _ in model.named_parameters()]
    assert (step.step, step.loss) == (0, pytest.approx(sum(losses).item()))


def test_watch_names_and_log_numbers():
    model = mlp()
    with watching() as run:
        engine.watch(model, name="student")
        train_step(model, sgd(model))
        engine.log(accuracy=torch.tensor(0.5), epoch=2)
        with pytest.raises(TypeError, match="curve must be one number"):
            engine.log(curve=torch.ones(3))
    assert run.names.track(0) == "student"
    assert [record.values for record in run.of(Logged)] == [{"accuracy": 0.5, "epoch": 2.0}]


def test_nothing_is_kept_alive_or_attached():
    with watching() as run:
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        attributes = set(vars(model)), set(vars(optimizer))
        for _ in range(3):
            train_step(model, optimizer)
        assert (set(vars(model)), set(vars(optimizer))) == attributes
        assert not vars(model[0].weight) and not weakref.getweakrefs(model[0].weight)
        storages = [weakref.ref(t.untyped_storage()) for t in (model[0].weight, model[0].bias.grad)]
        del model, optimizer
        gc.collect()
        assert [storage() for storage in storages] == [None, None]
    assert len(run.steps) == 3


@each_lag
def test_no_graph_outlives_its_backward(lagged):
    class Marker:
        pass

    def backward(model):
        output = model(torch.randn(8, 4)).square()
        marker = output.grad_fn.metadata["marker"] = Marker()
        (output + 1).sqrt().mean().backward()
        return weakref.ref(marker)

    model = mlp()
    with collector_off(), watching(lagged=lagged):
        alive = [backward(model)() is not None for _ in range(4)]
    assert alive == [False] * 4


def test_the_scripts_own_modes_see_none_of_our_ops():
    def counted():
        calls, model = [], mlp()

        class Counter(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                calls.append(getattr(func, "__name__", ""))
                return func(*args, **(kwargs or {}))

        optimizer = sgd(model)
        with FlopCounterMode(display=False) as flops, Counter():
            train_step(model, optimizer)
        return [name for name in calls if name != "__get__"], flops.get_total_flops()

    expected = counted()
    with watching():
        assert counted() == expected


@pytest.mark.parametrize("new_models", [False, True])
def test_a_new_optimizer_at_every_turn_still_counts_steps_and_keeps_no_tracks(new_models):
    def live_tracks():
        gc.collect()
        return sum(type(item) is Track for item in gc.get_objects())

    model, before, turns = nn.Linear(2, 1), live_tracks(), 5 * clock.MANY_TRACKS
    with watching() as run:
        for _ in range(turns):
            model = nn.Linear(2, 1) if new_models else model
            optimizer = sgd(model)
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        assert live_tracks() - before < clock.MANY_TRACKS
    later = list(range(1, turns - clock.MANY_TRACKS + 1))
    assert [step.step for step in run.steps] == [0] * clock.MANY_TRACKS + later
    assert run.findings == []


def test_an_optimizer_for_each_parameter_does_not_read_the_model_once_for_each(monkeypatch):
    reads, submodules = [], naming.submodules
    monkeypatch.setattr(naming, "submodules", lambda root: reads.append(root) or submodules(root))
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(50)))
    with watching() as run:
        optimizers = [torch.optim.SGD([p], 0.1) for p in model.parameters()]
        model(torch.ones(2)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    assert reads.count(model) < 20
    named = {info.id: info.name for record in run.of(Params) for info in record.params}
    assert named == dict(enumerate(name for name, _ in model.named_parameters()))


def test_a_backward_that_raised_and_was_cleared_is_in_no_steps_loss():
    def out_of_memory(_):
        raise torch.cuda.OutOfMemoryError

    model, losses = nn.Linear(2, 1), []
    with watching() as run:
        optimizer = sgd(model)
        for attempt in range(60):
            optimizer.zero_grad()
            output = model(torch.randn(4, 2))
            if attempt % 2:
                output.register_hook(out_of_memory)
            loss = output.square().mean()
            try:
                loss.backward()
            except torch.cuda.OutOfMemoryError:
                continue
            optimizer.step()
            losses.append(loss.item())
    assert [step.loss for step in run.steps] == losses
    assert run.findings == []


def test_a_very_large_weight_is_skimmed_and_a_nan_outside_its_sample_shows_soon():
    weight = nn.Parameter(torch.randn(deltas.MAX_WHOLE_ELEMENTS + 1))
    weight.grad, norms = torch.ones_like(weight), []
    with watching(checks=()) as run:
        optimizer = torch.optim.SGD([weight], lr=0.05, weight_decay=0.5)
        for step in range(deltas.MAX_SKIMS + 2):
            weight.data[1] = math.nan if step > 4 else 0.0
            optimizer.step()
            norms.append(norm([weight]))
    assert [step.weight_norm for step in run.steps[:5]] == pytest.approx(norms[:5], rel=0.01)
    assert math.isnan(run.steps[-1].weight_norm)


@pytest.mark.parametrize("rows", [3, 50, 100_000])
def test_the_norm_of_a_sparse_gradient_adds_up_repeated_rows(rows):
    table, seen = nn.Embedding(rows, 4, sparse=True), []
    (table(torch.randint(rows, (200,))) * torch.randn(200, 4)).sum().backward()
    before = table.weight.grad.to_dense()
    measure_norms(Readback(None), [table.weight.grad], seen.extend)
    assert seen == [pytest.approx(norm([before]), rel=1e-5)]
    assert torch.equal(table.weight.grad.to_dense(), before)
