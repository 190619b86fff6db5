"""Correct training loops from many fields, each of which resembles a fault. Model-written."""

import collections
import copy

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.models import loss_of, mlp, sgd, train_step, validate

STEPS = 30


def dqn_with_target_network():
    policy = mlp(4, 2, nn.Dropout(0.1))
    target = copy.deepcopy(policy)  # not frozen, and not under no_grad
    optimizer = torch.optim.RMSprop(policy.parameters(), lr=1e-3)
    for step in range(STEPS):
        state = torch.randn(8, 4)
        policy.eval()
        with torch.no_grad():
            action = policy(state).argmax(1, keepdim=True)
        policy.train()
        goal = 1 + 0.9 * target(state + 0.1).max(1, keepdim=True).values
        optimizer.zero_grad()
        F.smooth_l1_loss(policy(state).gather(1, action), goal).backward()
        for p in policy.parameters():
            p.grad.data.clamp_(-0.1, 0.1)
        optimizer.step()
        if step % 20 == 19:
            target.load_state_dict(policy.state_dict())
    return policy


def delayed_actor_critic():
    actor, critic, log_alpha = mlp(4, 2), mlp(6, 1), torch.zeros(1, requires_grad=True)
    optimizers = [sgd(actor), sgd(critic), torch.optim.Adam([log_alpha])]
    for step in range(2 * STEPS):
        state = torch.randn(8, 4)
        optimizers[1].zero_grad()
        F.mse_loss(critic(torch.cat([state, torch.randn(8, 2)], 1)), state[:, :1]).backward()
        optimizers[1].step()
        if step % 2:
            optimizers[0].zero_grad()
            (-critic(torch.cat([state, actor(state)], 1)).mean()).backward()
            optimizers[0].step()
            optimizers[2].zero_grad()
            (log_alpha.exp() * 0.3).sum().backward()
            optimizers[2].step()
    return actor


def ppo_with_dropout_off_and_early_stop():
    policy = mlp(4, 3, nn.Dropout(0.2)).eval()
    optimizer = sgd(policy)
    for _ in range(10):
        state = torch.randn(16, 4)
        with torch.no_grad():
            old = policy(state).log_softmax(1)
        for epoch in range(4):
            optimizer.zero_grad()
            loss = -(policy(state).log_softmax(1) - old).exp()[:, 0].mean()
            if epoch == 3:
                break
            loss.backward()
            optimizer.step()
    return policy


def reinforce_over_episodes():
    policy = mlp(4, 2)
    optimizer, log_probs = sgd(policy), []
    for _ in range(STEPS):
        for _ in range(15):
            choice = torch.distributions.Categorical(logits=policy(torch.randn(4)))
            log_probs.append(choice.log_prob(choice.sample()))
        optimizer.zero_grad()
        (-0.01 * torch.stack(log_probs).sum()).backward()
        optimizer.step()
        del log_probs[:]
    return policy


def shared_encoder_with_three_optimizers():
    encoder, first, second = mlp(4, 4), mlp(), mlp()
    optimizers = [sgd(part) for part in (first, second, encoder)]
    for _ in range(STEPS):
        for head, optimizer in zip((first, second), optimizers, strict=False):
            loss_of(nn.Sequential(encoder, head)).backward()
            optimizer.step()
        optimizers[2].step()
        for optimizer in optimizers:
            optimizer.zero_grad()
    return encoder


def slow_and_fast_optimizers():
    model = mlp()
    fast, slow = sgd(model[0]), sgd(model[2])
    for step in range(2 * STEPS):
        loss_of(model).backward()
        fast.step()
        fast.zero_grad()
        if step % 12 == 11:
            slow.step()
            slow.zero_grad()
    return model


def second_order_maml():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        for _ in range(2):
            weights = dict(model.named_parameters())
            grads = torch.autograd.grad(loss_of(model), list(weights.values()), create_graph=True)
            fast = {n: w - 0.1 * g for (n, w), g in zip(weights.items(), grads, strict=True)}
            loss_of(lambda x, fast=fast: torch.func.functional_call(model, fast, x)).backward()
        optimizer.step()
    return model


def first_order_maml():
    model = mlp()
    outer = sgd(model)
    for _ in range(STEPS):
        learner = copy.deepcopy(model)
        inner = sgd(learner)
        train_step(learner, inner)
        learner.zero_grad()
        loss_of(learner).backward()
        for p, q in zip(model.parameters(), learner.parameters(), strict=True):
            p.grad = q.grad.clone()
        outer.step()
    return model


def reptile_in_place():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(12):
        start = copy.deepcopy(model.state_dict())
        for _ in range(3):
            train_step(model, optimizer)
        model.load_state_dict({n: start[n].lerp(w, 0.3) for n, w in model.state_dict().items()})
    return model


def truncated_backprop():
    model = nn.ModuleDict({"rnn": nn.LSTM(4, 8, 2, dropout=0.1), "head": nn.Linear(8, 1)})
    optimizer, state = sgd(model), None
    recent = collections.deque(maxlen=4)
    for _ in range(STEPS):
        x = torch.randn(5, 2, 4)
        out, state = model.rnn(x, state and tuple(s.detach() for s in state))
        optimizer.zero_grad()
        recent.append(F.mse_loss(model.head(out), x[..., :1]))
        recent[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
    return model


def lora_with_staged_unfreezing():
    base, down, up = mlp().requires_grad_(False).eval(), nn.Linear(4, 2), nn.Linear(2, 1, False)
    nn.init.zeros_(up.weight)
    optimizer = torch.optim.AdamW([*down.parameters(), *up.parameters()], lr=1e-2)
    for step in range(2 * STEPS):
        if step == STEPS:
            optimizer.add_param_group({"params": base.requires_grad_().parameters(), "lr": 1e-4})
        train_step(lambda x: base(x) + up(down(x)), optimizer)
    return up


def head_first_then_everything():
    model = mlp()
    for optimizer in (sgd(model[2]), sgd(model)):
        for _ in range(STEPS):
            train_step(model, optimizer)
    return model


def group_held_at_zero_rate():
    model = mlp()
    groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[2].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for _ in range(STEPS):
        train_step(model, optimizer)
        schedule.step()
    return model


def sharpness_aware():
    model = mlp()
    optimizer = sgd(model, momentum=0.9)
    for _ in range(STEPS):
        loss_of(model).backward()
        nudges = [0.05 * p.grad for p in model.parameters()]
        for p, nudge in zip(model.parameters(), nudges, strict=True):
            p.data.add_(nudge)
        optimizer.zero_grad()
        loss_of(model).backward()
        for p, nudge in zip(model.parameters(), nudges, strict=True):
            p.data.sub_(nudge)
        optimizer.step()
        optimizer.zero_grad()
    return model


def sharpness_aware_from_a_library():
    import pytorch_optimizer

    model = mlp()
    optimizer = pytorch_optimizer.SAM(model.parameters(), torch.optim.SGD, lr=0.05)
    for _ in range(STEPS):
        loss_of(model).backward()
        optimizer.first_step(zero_grad=True)
        loss_of(model).backward()
        optimizer.second_step(zero_grad=True)
    return model


def gradient_surgery():
    model = mlp()
    optimizer = sgd(model)
    for step in range(STEPS):
        per_task = []
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(model).backward()
            per_task.append([p.grad.clone() for p in model.parameters()])
        for p, a, b in zip(model.parameters(), *per_task, strict=True):
            if step < STEPS // 2:
                p.grad = a + b
            else:
                p.grad.copy_(a + b)
        optimizer.step()
    return model


def elastic_weight_consolidation():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(3):
        fisher = 0
        for _ in range(25):
            model.zero_grad()
            loss_of(model, 1).backward()
            fisher = fisher + model[0].weight.grad.square()
        for _ in range(10):
            train_step(model, optimizer)
    return model


def adversarial_training():
    model = mlp(4, 1, nn.BatchNorm1d(8))
    optimizer = sgd(model)
    for _ in range(STEPS):
        x = torch.randn(8, 4, requires_grad=True)
        model.eval()
        model(x).sum().backward()
        model.train()
        optimizer.zero_grad()
        model(x.detach() + 0.1 * x.grad.sign()).square().mean().backward()
        optimizer.step()
    return model


def skipping_spikes():
    model = mlp()
    optimizer = sgd(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        for _ in range(2):
            (loss_of(model) * (1000 if step in (7, 8, 20) else 1)).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0) < 100:
            optimizer.step()
    return model


def cross_validation():
    for _ in range(5):
        model = mlp(4, 1, nn.BatchNorm1d(8), nn.Dropout(0.1))
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=12)
        for _ in range(3):
            model.train()
            for _ in range(4):
                train_step(model, optimizer)
                schedule.step()
            validate(model)
    return model


def distillation_with_an_average():
    teacher = nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.5), nn.Linear(32, 1))
    validate(teacher)
    student = mlp(4, 1, nn.Dropout(0.1))
    average, optimizer = torch.optim.swa_utils.AveragedModel(student), sgd(student)
    for _ in range(STEPS):
        x = torch.randn(8, 4)
        optimizer.zero_grad()
        F.mse_loss(student(x), teacher(x)).backward()
        optimizer.step()
        average.update_parameters(student)
        validate(average)
    return average


def statistics_frozen_for_the_last_epochs():
    model = mlp(4, 1, nn.BatchNorm1d(8))
    optimizer = sgd(model)
    for epoch in range(4):
        model.train()
        if epoch >= 2:
            model.eval()
        for _ in range(5):
            train_step(model, optimizer)
        validate(model)
    return model


def one_head_a_task():
    trunk, heads = mlp(4, 4), nn.ModuleList(nn.Linear(4, 1) for _ in range(3))
    optimizer = torch.optim.Adam([*trunk.parameters(), *heads.parameters()])
    for head in heads:
        for _ in range(STEPS):
            train_step(lambda x, head=head: head(trunk(x)), optimizer)
    return trunk


def wasserstein_gan():
    generator, critic = mlp(4, 4, nn.BatchNorm1d(8)), mlp()
    optimizers = sgd(generator), sgd(critic)
    for step in range(2 * STEPS):
        optimizers[1].zero_grad()
        fake = generator(torch.randn(8, 4))  # not detached
        mixed = (0.5 * fake.detach()).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        gap = critic(fake).mean() - critic(torch.randn(8, 4)).mean()
        (gap + (slope.norm(dim=1) - 1).square().mean()).backward()
        optimizers[1].step()
        if step % 5 == 4:
            optimizers[0].zero_grad()
            (-critic(generator(torch.randn(8, 4))).mean()).backward()
            optimizers[0].step()
    return generator


def style_transfer_on_the_input():
    features = mlp(4, 4).eval()
    image = torch.randn(8, 4, requires_grad=True)
    optimizer = torch.optim.Adam([image], lr=0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        features(image).square().mean().backward()
        optimizer.step()
    return features


def optimizer_kept_only_to_clear():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(model).backward()
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.1 * p.grad
    return model


def clipping_that_allows_for_the_scale():
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=1024.0)
    for _ in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05 * scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
    return model


def evolution_strategies():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    for _ in range(STEPS):
        for p in model.parameters():
            p.grad.data.copy_(torch.randn_like(p))
        optimizer.step()
    return model


def graphs_in_reference_cycles():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(STEPS):
        batch = {"loss": loss_of(model)}
        batch["self"] = batch
        optimizer.zero_grad()
        batch["loss"].backward()
        optimizer.step()
    return model


def recovering_from_lack_of_memory():
    def exhausted(*_):
        raise torch.cuda.OutOfMemoryError

    model = mlp()
    optimizer = sgd(model)
    for step in range(STEPS):
        try:
            for microbatch in range(3):
                loss = exhausted() if (step, microbatch) == (7, 2) else loss_of(model)
                if (step, microbatch) == (17, 2):
                    loss.register_hook(exhausted)
                loss.backward()
            optimizer.step()
        except torch.cuda.OutOfMemoryError:
            if step == 7:
                optimizer.zero_grad()
        optimizer.zero_grad()
    return model


LOOPS = [v for v in list(globals().values()) if getattr(v, "__module__", None) == __name__]
