import random
import sys

import numpy as np
import pytest
import torch

from engine.probe.control import prompt as evaluation
from engine.probe.control.prompt import evaluate
from engine.records.commands import Evaluate, Go
from engine.records.inspection import Evaluation
from tests.support.watching import run_script


@pytest.fixture(autouse=True)
def fresh_prompt(monkeypatch):
    monkeypatch.setattr(evaluation, "_scratch", {})


def here(source):
    return evaluate(source, sys._getframe(1))


def test_expressions_see_locals_even_in_comprehensions():
    scale = 3
    assert here("[scale * n for n in range(3)]") == (str([0, scale, 2 * scale]), False)


def test_prints_come_before_the_value(capsys):
    assert here("print('a'); print('b', file=sys.stderr); 1 + 1") == ("a\nb\n2", False)
    assert capsys.readouterr() == ("", "")


def test_new_names_last_but_stay_out_of_the_script():
    script = {"evaluate": evaluate, "sys": sys}
    exec("evaluate('made = 5', sys._getframe())", script)
    assert "made" not in script
    assert here("made") == ("5", False)


def test_assigning_changes_the_scripts_variable():
    lr = 1.0
    evaluate("lr = 0.5", sys._getframe())
    assert lr == 0.5


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("def f(:", "SyntaxError"),
        ("sys.exit(3)", "SystemExit"),
        ("exit()", "SystemExit"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("input('name? ')", "cannot read input"),
        ("list(sys.stdin)", "cannot read input"),
        ("breakpoint()", "start a debugger"),
        ("type('T', (), {'__repr__': lambda self: 1 / 0})()", "ZeroDivisionError"),
        ("sys.stdout.close(); f = lambda: f(); f()", "RecursionError"),
    ],
)
def test_errors_are_only_text(source, named):
    streams = sys.stdin, sys.stdout, sys.stderr
    text, failed = here(source)
    assert failed and named in text
    assert (sys.stdin, sys.stdout, sys.stderr) == streams


def test_an_endless_loop_is_interrupted(monkeypatch):
    monkeypatch.setattr(evaluation, "TIME_LIMIT_S", 0.05)
    text, failed = here("while True: pass")
    assert failed and "interrupted" in text


def test_text_is_bounded():
    text, _ = here("print('x' * 10**6); 'y' * 10**6")
    assert len(text) < 3 * evaluation.MAX_CHARS
    assert text.count("more characters") == 2


def test_other_threads_keep_their_output(capsys):
    source = (
        "import threading; t = threading.Thread(target=print, args=['theirs']); t.start(); t.join()"
    )
    assert here(source) == ("", False)
    assert capsys.readouterr().out == "theirs\n"


def test_random_states_and_grad_mode_are_left_as_they_were():
    def states():
        return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()

    before = states()
    _, failed = here(
        "random.random(), np.random.rand(), torch.rand(3), torch.set_grad_enabled(False)"
    )
    assert not failed and states() == before and torch.is_grad_enabled()


LIBRARY = """
import torch

def fit(net, batches):
    sgd = torch.optim.SGD(net.parameters(), lr=0.25)
    for number, pair in enumerate(batches):
        epoch(net, sgd, pair, number)

def epoch(*arguments):
    repeat(*arguments)

def repeat(*arguments):
    update(*arguments)

def update(net, sgd, pair, number):
    torch.nn.functional.mse_loss(net(pair[0]), pair[1]).backward()
    sgd.step()
"""
SCRIPT = """
import sys, torch
sys.path.insert(0, sys.argv[1])
import small_trainer
del sys.path[0], sys.modules["small_trainer"]

def main(up="a variable"):
    net = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(net.weight)
    small_trainer.fit(net, [(torch.zeros(4, 2), torch.full((4, 1), n + 2.0)) for n in range(3)])

outer = "the module"
main()
"""


@pytest.fixture
def under_a_trainer(tmp_path):
    """Types one list of lines at each pause, from the end of step 0 on."""
    library = tmp_path / "site-packages"
    library.mkdir()
    (library / "small_trainer.py").write_text(LIBRARY)
    (tmp_path / "train.py").write_text(SCRIPT)

    def run(*pauses):
        def on_pause(paused):
            go = Go(step=paused.step + 1) if paused.step + 1 < len(pauses) else Go()
            return [*(Evaluate(request=0, source=line) for line in pauses[paused.step]), go]

        options = {"go": Go(step=0), "on_pause": on_pause, "await_verdicts": True, "checks": []}
        watched = run_script(tmp_path / "train.py", str(library), **options)
        assert not {"batch", "loss", "model", "optimizer"} & watched.namespace.keys()
        return watched.of(Evaluation)

    return run


def test_the_steps_own_names_are_bound_where_the_frame_lacks_them(under_a_trainer):
    first = ["model is net", "optimizer.defaults['lr']", "float(loss)", "loss = 0", "loss"]
    answers = under_a_trainer(first, ["float(loss)", "batch[1].mean().item()"])
    assert [answer.text for answer in answers] == ["True", "0.25", "4.0", "", "0", "9.0", "3.0"]


def test_a_variable_of_the_frame_comes_before_a_default():
    loss = "mine"
    assert evaluate("loss", sys._getframe(), {"loss": 1.0}) == (repr(loss), False)


def test_up_and_down_move_in_the_stack_until_the_next_pause(under_a_trainer):
    first = ["where", "up", "up 1", "up 1", "down 2", "number", "down 99", "down"]
    where, variable, up, top, down, number, _, bottom, fresh = under_a_trainer(first, ["up"])
    lines = where.text.split("\n")
    assert lines[0] == "  train.py:13 in <module>: main()"
    assert lines[1].startswith("> train.py:10 in main: small_trainer.fit(")
    assert lines[2].startswith("  small_trainer/small_trainer.py:7 in fit")
    assert len(lines) == 4 and "frames in small_trainer" in lines[3]
    assert variable.text == fresh.text == "'a variable'" and variable.place is None
    assert (up.place.line, up.source) == (13, SCRIPT)
    assert (down.place.line, down.source, number.text) == (7, LIBRARY, "0")
    assert top.failed and "outermost" in top.text and bottom.failed and "innermost" in bottom.text
