"""Cut, foreign, damaged and newer files, and a seeded fuzz of the reader."""

import os
import pickle
import random
import tracemalloc
import zlib
from pathlib import Path

import pytest
from msgspec import msgpack

from engine.recording import Recording, RecordingError
from engine.recording.file import RecordingFile
from engine.recording.format import (
    ENTRY,
    MAX_FRAME_BYTES,
    MAX_RECORD_BYTES,
    PREAMBLE,
    SIGNATURE,
    FrameKind,
    frame,
)
from engine.records.codec import encode
from engine.records.run import Output
from tests.support.fuzzing import deflated, mutated, segment, with_odd_values
from tests.support.runs import END, START, finding, run, write

FUZZ_CASES = int(os.environ.get("FUZZ_CASES", "150"))
FIXTURE = Path(__file__).parents[2] / "fixtures" / "format1.tui"


def look_at_everything(path):
    history = Recording(path).load()
    for rank in history.ranks()[:3]:
        history.state(rank)
        for step in (None, 5):
            history.parameters(step, rank), history.parameter_history(0, rank, step)
            history.steps(step, rank), history.twins(step, rank), history.output(step)
    for key in history.series():
        history.label(key), history.value(key, 5)
        history.buckets(key, 20), history.buckets(key, 200, 3, 40)
    return list(Recording(path).records())


def test_a_cut_at_any_byte_opens_up_to_the_last_whole_record(tmp_path):
    records = list(run(8, noisy=True))
    data = write(tmp_path / "a.tui", records, flush_every=7).read_bytes()
    counts = []
    for size in range(len(data), 0, -1):
        os.truncate(tmp_path / "a.tui", size)
        recording = Recording(tmp_path / "a.tui")
        read = list(recording.records())
        assert read == records[: len(read)]
        assert ["cut short" in n for n in recording.notices()] == [True] * (read != records)
        counts.append(len(read))
    assert counts == sorted(counts, reverse=True) and set(counts) == set(range(len(records) + 1))


def test_a_long_recording_cut_anywhere_opens_at_its_last_step(tmp_path, miniature):
    path = write(tmp_path / "a.tui", run(700))
    for size in sorted(random.Random(0).sample(range(2_000, path.stat().st_size - 200), 25))[::-1]:
        os.truncate(path, size)
        *_, last = Recording(path).records()
        history = Recording(path).load()
        assert (history.state().state, history.state().step) == ("stopped", last.step)
        assert "cut short" in history.notices()[0]


def test_zeros_left_by_a_power_cut_count_as_a_cut(tmp_path):
    path = write(tmp_path / "a.tui", run(3, end=None))
    os.truncate(path, path.stat().st_size + 4_096)
    assert Recording(path).load().state().step == 2


def test_any_flipped_bit_is_refused(tmp_path):
    path = write(tmp_path / "a.tui", run(2), flush_every=3)
    data = path.read_bytes()
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        with pytest.raises(RecordingError):
            Recording(path).load()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a recording ran code",)


REFUSED = {
    "empty": (b"", "it is empty"),
    "text": (b'{"type": "step"}\n', "not a torch-tui recording"),
    "pickle": (pickle.dumps(Trap()), "not a torch-tui recording"),
    "pickled record": (PREAMBLE + segment(pickle.dumps(Trap())), "malformed record"),
    "newer": (SIGNATURE + b"\x02\x00", "version 2, newer"),
    "long record": (
        PREAMBLE + frame(FrameKind.SEGMENT, deflated(ENTRY.pack(1, MAX_RECORD_BYTES + 1))),
        "limit of 4 MiB",
    ),
    "long frame": (PREAMBLE + frame(2, bytes(MAX_FRAME_BYTES + 1))[:99], "limit of 8 MiB"),
    "bomb": (PREAMBLE + frame(FrameKind.SEGMENT, deflated(bytes(2**26))), "limit of 8 MiB"),
    "deep": (PREAMBLE + segment(b"\x81\xa1x" + b"\x91" * 100_000), "malformed record"),
    "false count": (PREAMBLE + segment(b"\x81\xa1x\xdd\xff\xff\xff\xff"), "malformed record"),
    "false count in a column": (
        PREAMBLE + segment(b"\x82\xa4type\xa4step\xa6params\xdd\x7f\xff\xff\xff"),
        "malformed record",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_cause_in_bounded_memory(tmp_path, case):
    data, cause = REFUSED[case]
    (tmp_path / "a.tui").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(RecordingError, match=cause):
            Recording(tmp_path / "a.tui").load()
        assert tracemalloc.get_traced_memory()[1] < 3 * MAX_FRAME_BYTES
    finally:
        tracemalloc.stop()


def test_paths_that_are_no_recording(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("pipe", "regular file"), ("gone", "No such file"), (".", "no recording")]:
        with pytest.raises(RecordingError, match=cause):
            Recording(tmp_path / name)


def test_what_a_later_release_adds_is_passed_over(tmp_path):
    new_field = msgpack.encode({"type": "output", "text": "hi", "colour": [1, {"a": 2}]})
    new_type = msgpack.encode({"type": "weather", "step": "sunny"})
    new_shape = msgpack.encode({"type": "output", "text": "hi", "stream": "fd3"})
    data = segment(encode(START), new_field, new_type, new_shape) + frame(77, b"new frame")
    (tmp_path / "a.tui").write_bytes(PREAMBLE + data + segment(b"?", kind=9) + segment(encode(END)))
    recording = Recording(tmp_path / "a.tui")
    assert list(recording.records()) == [START, Output(text="hi"), END]
    assert recording.notices() == ["a.tui: records that this release cannot read: 1."]


def test_fuzzed_records_open_or_are_refused(tmp_path):
    """The checksums are right, so that the changes reach the decoder and the history."""
    rng, opened = random.Random(1), 0
    for _ in range(FUZZ_CASES):
        (tmp_path / "a.tui").write_bytes(with_odd_values(FIXTURE, rng, malformed=0.3))
        try:
            opened += bool(look_at_everything(tmp_path / "a.tui"))
        except RecordingError as error:
            assert "damaged" in str(error)
    assert opened > FUZZ_CASES / 20


def test_fuzzed_summaries_open_or_are_refused(tmp_path, miniature):
    path = write(tmp_path / "a.tui", run(400, extra={5: [finding()]}))
    data, file = path.read_bytes(), RecordingFile(path)
    summaries, offset = [], len(PREAMBLE)
    while found := file.frame_at(offset):
        if found.kind == FrameKind.SUMMARY:
            summaries.append((offset, found))
        offset = found.end
    rng, outcomes = random.Random(2), set()
    for _ in range(FUZZ_CASES):
        start, found = rng.choice(summaries)
        summary = mutated(msgpack.decode(zlib.decompress(found.payload)), rng)
        payload = zlib.compress(msgpack.encode(summary), 9)
        # In place, with a frame of no known kind to fill the room; or else as the file's end.
        room = len(found.payload) - len(payload) - len(frame(0, b""))
        rest = frame(0, bytes(room)) + data[found.end :] if room >= 0 else b""
        path.write_bytes(data[:start] + frame(FrameKind.SUMMARY, payload) + rest)
        try:
            outcomes.add(bool(look_at_everything(path)))
        except RecordingError as error:
            outcomes.add(str(error).split()[2])
    assert outcomes == {True, "damaged"}
