"""The steps of a shutdown, on a clock that the test moves."""

import signal

import pytest

from engine.runner.shutdown import SAVING_BYTES, Shutdown

HOUR_S = 3600


class Script:
    """Stands in for the `Job`, and never ends."""

    def __init__(self):
        self.signals, self.said = [], []
        self.signal_all = self.signal_group = self.signals.append
        self.now = self.bytes_a_second = 0
        self.is_winding_down = False
        self.shutdown = Shutdown(
            self, lambda: self.is_winding_down, self.said.append, lambda: self.now
        )

    def written_bytes(self):
        return self.now * self.bytes_a_second

    def after(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.shutdown.tick()
        return self.signals

    def ctrl_c(self):
        self.shutdown.note_interrupt(self.now)


@pytest.fixture
def script():
    return Script()


def test_one_ctrl_c_never_escalates_even_if_a_wrapper_sends_it_twice(script):
    script.ctrl_c()
    script.ctrl_c()
    assert script.after(HOUR_S) == []
    assert script.said == ["waiting for the script to end. Ctrl-C again terminates it"]


def test_each_further_ctrl_c_goes_one_step_further(script):
    script.ctrl_c()
    script.after(5)
    script.ctrl_c()
    assert script.after(1) == []  # its own handler may answer the second one
    assert script.after(HOUR_S) == [signal.SIGTERM]
    script.ctrl_c()
    assert script.signals == [signal.SIGTERM, signal.SIGKILL]


def test_a_ctrl_c_long_after_the_last_is_a_new_one(script):
    for _ in range(3):
        script.ctrl_c()
        assert script.after(HOUR_S) == []


def test_a_script_that_reaches_no_step_is_interrupted_once_and_then_left_alone(script):
    script.shutdown.stop(by_user=True, can_answer=True)
    assert script.after(2) == []
    assert script.after(HOUR_S) == [signal.SIGINT]


@pytest.mark.parametrize("busy", [{"is_winding_down": True}, {"bytes_a_second": SAVING_BYTES}])
def test_a_script_that_is_ending_or_saving_is_not_interrupted(script, busy):
    vars(script).update(busy)
    script.shutdown.stop(by_user=True, can_answer=True)
    assert script.after(HOUR_S) == []


def test_a_stop_of_our_own_is_not_the_users_first_request(script):
    script.is_winding_down = True
    script.shutdown.stop(by_user=False, can_answer=True)
    script.shutdown.stop(by_user=True, can_answer=True)
    assert script.after(HOUR_S) == []
    script.shutdown.stop(by_user=True, can_answer=True)
    assert script.signals == [signal.SIGTERM]
