"""Names and code that do not fit their place."""

import pytest
from rich.cells import cell_len

from engine.records.loop import Backward
from tests.support.dashboard import FakeRun, watching
from tui.dashboard.abbreviation import abbreviated
from tui.dashboard.spans import wrap

GPT = tuple(
    f"transformer.h.{layer}.{block}.{kind}"
    for layer in range(12)
    for block in ("ln_1", "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    for kind in ("weight", "bias")
)


@pytest.mark.parametrize(
    ("width", "expected"),
    [
        (40, "transformer.h.11.mlp.c_proj.weight"),
        (24, "…h.11.mlp.c_proj.weight"),
        (21, "…11.mlp.c_proj.weight"),
        (17, "…11.mlp.c_proj.w…"),
    ],
)
def test_a_name_loses_only_what_it_must_and_never_what_tells_it_apart(width, expected):
    shown = {name: abbreviated(name, width, GPT) for name in GPT}
    assert shown["transformer.h.11.mlp.c_proj.weight"] == expected
    assert len(set(shown.values())) == len(GPT)


@pytest.mark.parametrize(
    "name", ["", ".", "a..b", "界界界.界界.0", "x" * 50, "a.\x1b[31mb\n.c", "0.1.2"]
)
def test_any_name_fits_any_width(name):
    for width in range(12):
        text = abbreviated(name, width, (name, *GPT))
        assert cell_len(text) <= width and text.isprintable()


def test_code_is_wrapped_at_its_punctuation():
    code = "torch.nn.functional.normalize(distances,eps=1e-12).sqrt()"
    for width in range(10, 40):
        rows = [text for ((text, _),) in wrap(code, width)]
        assert "".join(rows) == code and max(map(len, rows)) <= width
        for word in ("functional", "normalize", "distances", "1e-12", "sqrt"):
            assert any(word in row for row in rows)


async def test_in_mid_step_the_chart_and_the_status_line_say_whose_loss_they_show():
    run = FakeRun(5)
    async with watching(run, (80, 24)) as user:
        await user.sees("After step 4")
        assert "step 4" not in user.line("╭ loss")
        run.step = 5
        run.feed(
            Backward(step=5, microbatch=0, loss=0.0625, grad_norm=1, saved_bytes=8, tracks=[0])
        )
        run.halt("backward", microbatch=0)
        await user.sees("After microbatch 0 · its loss 0.0625")
        assert "step 4" in user.line("╭ loss  0.2").split("╮")[0]
