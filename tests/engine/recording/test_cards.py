"""The listing of runs, their ids, and the pruning of what is kept beside their recordings."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from engine.recording import Recorder, Recording, RecordingError, cards, folders
from engine.recording.cards import CardWriter, list_runs
from engine.records.run import Finding, Paused, RunEnded
from tests.support.processes import wait_until
from tests.support.runs import END, START, run

WARNING = Finding(rule="zero-lr", severity="warning", step=1, message="")


class Run:
    def __init__(self, *records, target=None, has_card=True):
        self.recorder = Recorder(target and str(target), True, lambda text: None)
        self.id, self._card = self.recorder.id, CardWriter(self.recorder.id, "/no/socket")
        self._sinks = [self.recorder.feed, *[self._card.feed] * has_card]
        self.feed(*records)

    def feed(self, *records):
        for record in records:
            for sink in self._sinks:
                sink(record)
        if isinstance(records[-1], RunEnded):
            self._card.close()
            self.recorder.close()


def listed():
    return [(card.id, card.state, card.step, card.warnings) for card in list_runs()]


def test_live_runs_come_first_and_cards_follow_them(tmp_path):
    live = Run(*run(3, end=None), WARNING, target=tmp_path / "far.tui")
    over = Run(*run(5))
    live.feed(Paused(step=2, microbatch=1, backward_calls=3, point="step"))
    wait_until(lambda: listed() == [(live.id, "paused", 2, 1), (over.id, "completed", 4, 0)])
    live.feed(END)
    assert Recording(Path(live.id[:5])).paths == [tmp_path / "far.tui"]
    (tmp_path / "far.tui").unlink()
    assert [card.id for card in list_runs()] == [over.id]


@pytest.mark.parametrize(
    ("changes", "age_s", "expected"),
    [
        ({}, 0, "running"),
        ({"pid": 2**22 + 1}, 0, "killed"),
        ({}, 10**8, "killed"),  # its pid has been given to this process since
        ({"host": "node17"}, 0, "running"),
        ({"host": "node17"}, 2 * cards.SILENCE_S, "killed"),
    ],
)
def test_a_card_is_believed_only_while_its_run_lives(changes, age_s, expected):
    path = folders.card_path(Run(*run(2)).id)
    changes = changes | {"state": "running", "updated_at": time.time() - age_s}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert list_runs()[0].state == expected


def test_a_recording_with_no_readable_card_is_listed_from_its_two_ends():
    short = Run(START, WARNING, END)
    folders.card_path(short.id).write_text("{")
    long = Run(*run(3_000, end=None), has_card=False)
    long.recorder.close()
    shutil.copy(__file__, folders.state_folder() / "20250101-000000-junk-abcdef.tui")
    assert set(listed()) == {(short.id, "completed", None, 1), (long.id, "killed", 2_999, None)}


def test_an_id_never_leads_to_another_runs_file(tmp_path):
    path = tmp_path / "run.tui"
    replaced, tried = Run(*run(2), target=path), Run(*run(3), target=path)
    tried.recorder.make_way()
    last = Run(*run(4), target=path)
    assert folders.run_with_id(replaced.id) is None
    assert folders.recordings_by_id() == {tried.id: tmp_path / "run.try1.tui", last.id: path}
    with pytest.raises(RecordingError, match="several ids"):
        folders.matching_id("abc", ["abc123", "abc456"])


def test_a_viewer_is_not_sent_to_a_file_that_another_run_has_replaced(tmp_path):
    path = tmp_path / "run.tui"
    first = Run(START, target=path)
    assert first.recorder.so_far() == (str(path), path.stat().st_size)
    Run(START, END, target=path)
    assert first.recorder.so_far() is None
    first.feed(END)


def test_capsules_are_bounded_and_go_with_their_recordings(monkeypatch):
    monkeypatch.setattr(folders, "CAPSULE_BYTES", 250)
    live = Run(START)
    ids = [Run(*run(1)).id, Run(*run(1)).id, Run(*run(1)).id, live.id, "orphan"]
    for age, run_id in enumerate(ids, 1):
        folder = folders.capsule_folder(run_id)
        folder.mkdir(parents=True)
        (folder / "step-1-rank0.capsule").write_bytes(bytes(100 * (run_id != "orphan")))
        then = time.time() - age * folders.ORPHAN_S
        for path in (folder, *[folders.card_path(run_id)] * (age <= 3)):
            os.utime(path, (then, then))
    folders.prune(folders.state_folder())
    kept = [folders.capsule_folder(run_id).exists() for run_id in ids]
    assert kept == [True, True, False, True, False]
    live.feed(END)
