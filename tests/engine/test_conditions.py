import pytest

from engine.conditions import ConditionError, parse_condition

VALUES = {"loss": 6.0, "grad_norm": None, "step": 3, "lr": 1e-4, "val_loss": 2.0}


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        (" loss > 5", True),
        ("loss < -1e3", False),
        ("grad_norm > 10 or step == 3", True),
        ("loss > 5 and grad_norm < 1", False),
        ("0 < lr <= 1e-4", True),
        ("val/loss == val_loss == 2", True),
        ("not_logged < 1", False),
    ],
)
def test_conditions(text, holds):
    assert parse_condition(text)(VALUES) is holds


@pytest.mark.parametrize(
    "text", ["", "loss", "loss >", "loss / lr > 1", "exit() > 1", "loss > 'a'", "\0", "\udcff"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(ConditionError):
        parse_condition(text)
