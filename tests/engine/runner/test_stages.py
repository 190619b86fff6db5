"""Each script keeps its own numbers and its own verdict, and the run counts on."""

from dataclasses import replace

from engine.records.commands import Go, Inspect, Welcome
from engine.records.logs import PlannedSteps
from engine.records.loop import Backward, GroupInfo, ParamInfo, Params, Track
from engine.records.run import Finding, Hello, Paused, RunEnded, Unchecked
from engine.records.schedules import UnusedOptimizer
from engine.records.updates import Twin
from engine.rules.ledger import MAX_FINDINGS_A_RULE
from engine.rules.stages import StageJudges
from engine.runner.numbering import Numbering, Offsets

LATER = Offsets(steps=40, backward_calls=80, time_s=1.5, tracks=1, params=6, ranks=2)
END = RunEnded(status="completed", exit_code=0)
BACKWARD = Backward(step=0, microbatch=0, loss=1.0, grad_norm=1.0, saved_bytes=0)
UNUSED = UnusedOptimizer(
    optimizer="SGD", loaded_weights=False, loaded_state=False, evaluated=False, eval_calls=0
)


def test_steps_tracks_parameters_and_ranks_run_on():
    moved = Numbering(LATER).for_the_run
    info = ParamInfo(id=0, name="w", model="", shape=[2], dtype="", device="", shard_ranks=[0, 1])
    assert moved(Params(params=[info])).params == [replace(info, id=6, shard_ranks=[2, 3])]
    track = Track(track=0, name="", optimizer="", groups=[GroupInfo(name="", params=[0, 1])])
    assert (moved(track).track, moved(track).groups[0].params) == (1, [6, 7])
    backward = moved(replace(BACKWARD, tracks=[0], params=[1], grad_norms=[0.5]))
    assert (backward.step, backward.tracks, backward.params) == (40, [1], [7])
    assert (backward.microbatch, backward.grad_norms, backward.time_s) == (0, [0.5], 1.5)
    assert moved(PlannedSteps(total_steps=10, source="tqdm")).total_steps == 50


def test_commands_reach_a_script_in_its_own_numbers():
    numbering = Numbering(LATER)
    own = numbering.for_the_script
    assert own(Welcome(rank=0, go=Go(step=50))).go == Go(step=10)
    assert own(Go(step=3, backward_calls=81)) == Go(step=0, backward_calls=1)
    assert (own(Go(track=1)), own(Go(track=0))) == (Go(track=0), Go(step=0))
    assert own(Inspect(request=1, param=7)).param == 1
    typed = "45 < step or loss > 45"
    condition = own(Go(condition=typed)).condition
    assert condition == "5.0 < step or loss > 45"
    paused = Paused(step=6, microbatch=1, backward_calls=7, point="step", reason=condition)
    assert numbering.for_the_run(paused) == replace(
        paused, step=46, backward_calls=87, reason=typed
    )


def findings(*stages):
    judges, news = StageJudges(()), []
    for number, records in enumerate(stages):
        news += judges.end(number - 1) if number else []
        for record in (Hello(pid=1, stage=number, argv=[f"{number}.py"]), *records):
            news += judges.feed(record)
    news += judges.feed(END)
    return list({item.id: item for item in news if isinstance(item, Finding)}.values())


def test_a_finding_names_its_script_only_where_there_are_several():
    mismatch = Twin(name="a", step=0, max_abs_diff=1.0, within=False)
    assert [finding.script for finding in findings([mismatch])] == [None]
    assert [finding.script for finding in findings([mismatch], [mismatch])] == ["0.py", "1.py"]
    assert len(findings(*[[mismatch]] * (MAX_FINDINGS_A_RULE + 5))) == MAX_FINDINGS_A_RULE


def test_a_helper_may_build_an_optimizer_if_any_script_trains():
    assert findings([UNUSED], [BACKWARD], [UNUSED]) == []
    assert [finding.rule for finding in findings([UNUSED], [])] == ["no-training"]


def test_one_scripts_note_does_not_replace_anothers():
    judges, keys = StageJudges(()), set()
    for stage in range(2):
        judges.feed(Hello(pid=1, stage=stage))
        keys.add(judges.kept_apart(Unchecked(key="updates", text="")).key)
    assert len(keys) == 2
