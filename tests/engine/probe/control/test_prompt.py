import random
import sys

import numpy as np
import pytest
import torch

from engine.probe.control import prompt as evaluation
from engine.probe.control.prompt import evaluate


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
