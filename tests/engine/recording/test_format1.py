"""The fixture was written by the first release, with small segments and early thinning.

Never write it again: if these tests fail, users' recordings no longer open.
"""

from pathlib import Path

from engine.history import SeriesKey
from engine.recording import Recording
from engine.recording.file import Cursor, RecordingFile
from engine.records.loop import Step

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format1.tui"
LOSS_AT_STEP_10 = 1.0720422863960266


def test_every_record_is_still_understood():
    file = RecordingFile(FIXTURE)
    assert all(file.decode(entry) for entry in Cursor(file).entries())
    steps = [record for record in Recording(FIXTURE).records() if isinstance(record, Step)]
    assert (len(steps), steps[10].loss, steps[10].lrs) == (30, LOSS_AT_STEP_10, [0.01])
    assert [step.step for step in steps if step.params] == [*range(11), 16, *range(24, 30)]


def test_it_still_opens_through_its_summaries():
    history = Recording(FIXTURE).load()
    state = history.state()
    assert (state.state, state.first_step, state.step, history.notices()) == ("finished", 0, 29, [])
    (finding,) = history.findings()
    assert (finding.rule, finding.step, finding.line) == ("non-finite", 29, 13)
    assert ".sqrt()" in history.source(finding.file).splitlines()[finding.line - 1]
    loss = SeriesKey("loss", 0, 0)
    assert history.value(loss, 10) == (10, LOSS_AT_STEP_10)
    assert history.buckets(loss, 4)[-1].non_finite.step == 29
    assert [(row.name, round(row.grad_norm, 3)) for row in history.parameters(10)] == [
        ("weight", 2.289),
        ("bias", 0.518),
    ]
    assert (history.twins(3)[0].name, history.update_checks(3)[0].step) == ("copy", 3)
    assert history.saved_tensors(3) and history.output()[0].text == "step 0"
