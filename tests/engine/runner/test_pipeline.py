from engine.records.base import Place
from engine.records.loop import Backward, ParamInfo, Params
from engine.records.run import (
    AwaitingVerdict,
    Finding,
    Paused,
    Resumed,
    RunEnded,
    Source,
    Unchecked,
)
from engine.records.updates import Twin
from engine.runner import excerpts, pipeline
from engine.runner.pipeline import Pipeline
from engine.runner.redaction import Redactor


def started(*sinks):
    seen, line = [], Pipeline((), Redactor())
    line.sinks = [*sinks, seen.append]
    return line, seen


def mismatch(file, name="a", line=1):
    place = Place(file=str(file), line=line)
    return Twin(name=name, step=0, max_abs_diff=1.0, within=False, place=place)


def test_a_findings_file_is_recorded_once_decoded_as_python_would(tmp_path):
    file = tmp_path / "train.py"
    file.write_bytes("# coding: latin-1\r\n'é'\r\n".encode("latin-1"))
    line, seen = started()
    for record in mismatch(file), mismatch(file, "b"), Source(file=str(file), text="again"):
        line.feed(record)
    assert [r.text for r in seen if isinstance(r, Source)] == ["# coding: latin-1\n'é'\n"]


def test_only_the_lines_around_findings_and_pauses_are_written_and_keep_their_numbers():
    lines = [f"x = {number}" for number in range(1, 101)]
    lines[48] = "password = 'open sesame'"
    on_screen = []
    line, seen = started(on_screen.append)
    line.screen = line.sinks[0]
    line.feed(Source(file="<cell>", text="\n".join(lines)))
    line.feed(mismatch("<cell>", line=50))
    place = Place(file="<cell>", line=95)
    line.feed(Paused(step=0, microbatch=1, backward_calls=1, point="step", place=place))
    first, last = (r.text.splitlines() for r in seen if isinstance(r, Source))
    kept = [number for number, text in enumerate(last, 1) if text == f"x = {number}"]
    assert kept == [*range(40, 49), *range(50, 61), *range(85, 101)]
    assert (first[38], first[94]) == ("# Lines 1 to 39 were not recorded.", "")
    whole = next(r.text for r in on_screen if isinstance(r, Source)).splitlines()
    assert whole[0] == "x = 1" and whole[48] == last[48] == "password = '<redacted>'"


def test_a_file_that_is_missing_or_huge_leaves_the_finding_standing(tmp_path):
    (tmp_path / "huge.py").write_text("#" * (excerpts.MAX_SOURCE_BYTES + 1))
    line, seen = started()
    for name in "huge.py", "gone.py":
        line.feed(mismatch(tmp_path / name, name))
    assert [type(record) for record in seen] == [Twin, Finding, Twin, Finding]


def test_final_counts_come_before_the_end():
    line, seen = started()
    for _ in range(3):
        line.feed(mismatch("gone.py"))
    line.judge(RunEnded(status="completed", exit_code=0))
    assert seen[-2].count == 3 and isinstance(seen[-1], RunEnded)


def test_a_sink_that_raises_is_switched_off_and_listed():
    line, seen = started(lambda record: 1 / 0)
    line.feed(Resumed())
    line.feed(Resumed())
    assert [type(record) for record in seen] == [Resumed, Unchecked, Resumed]
    assert "ZeroDivisionError" in seen[1].text


def test_a_waiting_rank_is_not_held_for_ever_behind_a_missing_shard(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_HELD_S", -1.0)
    line, seen = started()
    about = {"name": "w", "model": "", "shape": [2], "dtype": "float32", "device": "cpu"}
    line.feed(Params(params=[ParamInfo(id=0, shard_ranks=[0, 1], **about)]))
    values = {"loss": 1.0, "grad_norm": 1.0, "saved_bytes": 0, "params": [0], "grad_norms": [1.0]}
    line.feed(Backward(step=0, microbatch=0, **values))
    line.tick()
    line.feed(AwaitingVerdict())
    assert len(seen) == 1
    line.tick()
    assert seen[-1] == AwaitingVerdict()
