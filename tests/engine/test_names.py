"""The definitions of a sweep's finished models are forgotten, and those in use are not."""

from dataclasses import replace

from engine.records.loop import GroupInfo
from engine.records.names import IDLE_TRACKS, Names
from tests.support.runs import definitions, step_records

(PARAMS, TRACK), (BACKWARD, STEP) = definitions(params=1), step_records(0, params=1)


def build(names, number, param):
    names.observe(replace(PARAMS, params=[replace(PARAMS.params[0], id=param, name=f"w{param}")]))
    names.observe(replace(TRACK, track=number, groups=[GroupInfo(name="0", params=[param])]))


def test_a_long_sweep_keeps_only_its_latest_models_and_what_is_still_in_use():
    names = Names()
    build(names, 0, param=0)  # it steps all along
    build(names, 1, param=1)  # it has finished, but gradients still flow through its weights
    for number in range(2, 4 * IDLE_TRACKS):
        build(names, number, param=0 if number == 2 else number)
        names.observe(replace(BACKWARD, step=number, params=[1, number]))
        for track in (0, number):
            names.observe(replace(STEP, step=number, track=track))
    assert len(names.tracks) < len(names.params) < IDLE_TRACKS + 10
    assert [names.param(param) for param in (0, 1, 3)] == ["w0", "w1", "parameter 3"]


def test_an_optimizer_for_each_of_many_parameters_is_no_sweep():
    names = Names()
    for number in range(2 * IDLE_TRACKS):
        build(names, number, param=number)
        names.observe(replace(STEP, track=number))
    assert len(names.tracks) == len(names.params) == 2 * IDLE_TRACKS
