"""The spare parts of a library's pretrained model are no fault. Other idle parameters are."""

import pytest
import torch
from torch import nn

from tests.support.models import sgd
from tests.support.watching import watching


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.pooler = nn.Linear(4, 64), nn.Linear(64, 8), nn.Linear(8, 2)

    def forward(self, x, cut=False):
        hidden = self.first(x)
        hidden = self.second(hidden.detach() if cut else hidden)
        return hidden, self.pooler(hidden)


# As if it were defined in an installed package.
LibraryEncoder = type("LibraryEncoder", (Encoder,), {"__module__": pytest.__name__})


def loaded(kind=LibraryEncoder):
    model = kind()
    model.load_state_dict(kind().state_dict())
    return model


def with_a_new_head():
    model = loaded()
    model.classifier = nn.Linear(8, 2)
    return model


def with_only_the_ends_trainable():
    model = loaded()
    model.first.requires_grad_(False)
    model.second.weight.requires_grad_(False)
    return model


def idle_modules(build, loss_at=lambda model, x, step: model(x)[0]):
    with watching() as run:
        model = build()
        optimizer = sgd(model)
        for step in range(30):
            optimizer.zero_grad()
            loss_at(model, torch.randn(8, 4), step).square().mean().backward()
            optimizer.step()
    found = " ".join(f.message for f in run.findings if f.rule == "no-gradient")
    return {name for name, _ in model.named_children() if f"{name}." in found}


@pytest.mark.parametrize(
    ("build", "idle"),
    [
        pytest.param(loaded, set(), id="pretrained"),
        pytest.param(LibraryEncoder, {"pooler"}, id="never loaded"),
        pytest.param(lambda: loaded(Encoder), {"pooler"}, id="the user's own class"),
        pytest.param(with_a_new_head, {"classifier"}, id="a head added under a wrong name"),
        pytest.param(with_only_the_ends_trainable, {"pooler"}, id="much of what is trainable"),
    ],
)
def test_an_unused_pooler(build, idle):
    assert idle_modules(build) == idle


def test_a_cut_graph_in_a_pretrained_model():
    assert "first" in idle_modules(loaded, lambda model, x, _: model(x, cut=True)[0])


def test_a_part_that_was_used_is_no_longer_spare():
    assert idle_modules(loaded, lambda model, x, step: model(x)[step == 3]) == {"pooler"}
