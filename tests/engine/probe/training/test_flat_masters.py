"""A half-precision model that follows flat float32 master weights of the script's own."""

import pytest
import torch
from torch import nn

from tests.support.watching import watching

pytestmark = pytest.mark.parametrize("lagged", [False, True])


def train(*, cuts=(), pad=0, order=1, optimizers=1, left_out=None, copies=True, scale=1, lr=2e-5):
    """`cuts` part the flat vector, and `pad` zeros follow each parameter. Returns the last loss."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if scale == 1 else torch.float16
    layers = [nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.LayerNorm(32)]
    model = nn.Sequential(*layers, nn.Linear(32, 4)).to(dtype)
    model[2].bias.requires_grad_(False)
    named = model.named_parameters()
    params = [p for name, p in named if p.requires_grad and name[0] != left_out][::order]

    def flat(tensors):
        return torch.cat([nn.functional.pad(t.flatten(), (0, pad)) for t in tensors]).float()

    masters = [nn.Parameter(part.clone()) for part in flat(params).detach().tensor_split(cuts)]
    steppers = [torch.optim.AdamW(masters[at::optimizers], lr=lr) for at in range(optimizers)]
    for _ in range(24):
        x = torch.randn(16, 8)
        loss = nn.functional.cross_entropy(model(x.to(dtype)).float(), x[:, :4].argmax(1))
        model.zero_grad()
        (loss * scale if scale != 1 else loss).backward()
        grad = flat(p.grad for p in params) / scale
        if not grad.isfinite().all():
            scale /= 2
            continue
        for master, part in zip(masters, grad.tensor_split(cuts), strict=True):
            master.grad = part
        for optimizer in steppers:
            optimizer.step()
        pieces = torch.cat(masters).detach().split([p.numel() + pad for p in params])
        for p, piece in zip(params, pieces, strict=True) if copies else ():
            p.data.copy_(piece[: p.numel()].view_as(p))
    return loss.item()


LAYOUTS = [
    {},
    {"cuts": [0, 300, 300, 1000]},
    {"cuts": [700], "optimizers": 2},
    {"pad": 5},
    {"order": -1},
    {"scale": 2.0**19},
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_healthy_training_is_quiet(lagged, layout):
    with watching(lagged=lagged) as run:
        loss = train(**layout)
    assert run.findings == []
    assert run.steps[-1].loss == pytest.approx(loss)
    assert sum("flat master" in text for text in run.unchecked) == 1


@pytest.mark.parametrize("layout", LAYOUTS[:4])
def test_a_layer_that_the_masters_lack_is_found(lagged, layout):
    with watching(lagged=lagged) as run:
        train(left_out="4", **layout)
    (finding,) = run.findings
    assert finding.rule == "not-optimized" and "4.weight, 4.bias" in finding.message


def test_of_two_equal_layers_neither_is_blamed(lagged):
    with watching(lagged=lagged) as run:
        train(left_out="1")
    assert run.findings == []
    assert any("whether those hold every parameter" in text for text in run.unchecked)


@pytest.mark.parametrize("copies", [True, False])
def test_a_model_that_is_never_copied_back_to(lagged, copies):
    with watching(lagged=lagged) as run:
        train(copies=copies, lr=1e-2)
    assert run.rules == ([] if copies else ["update-lost"])
