"""Records on their way from a probe to the runner, and into a recording."""

import dataclasses
import enum
import pickle

import numpy as np
import pytest
from msgspec import msgpack

from engine.records import codec
from engine.records.base import Place
from engine.records.commands import Go, Welcome
from engine.records.loop import GroupInfo, Track
from engine.records.run import Finding, Unchecked
from engine.records.wire import FrameReader, UnreadableFrame, build_command, frame


def received(data, build=codec.build_record):
    return list(FrameReader(build).feed(data))


def framed(value):
    body = pickle.dumps(value)
    return len(body).to_bytes(4, "little") + body


def track(**fields):
    group = GroupInfo(name="0", params=[1, 2])
    return Track(**{"track": 0, "name": "opt", "optimizer": "SGD", "groups": [group]} | fields)


def test_a_record_is_a_frozen_value():
    place = Place(file="a.py", line=1)
    assert {place: 1}[Place(line=1, file="a.py")] == 1
    assert track(rank=0) == track() != track(rank=1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        place.line = 2


def test_records_and_commands_arrive_with_their_parts():
    record = track(place=Place(file="a.py", line=1))
    assert received(frame(record)) == [record]
    welcome = Welcome(rank=1, go=Go(step=3))
    assert received(frame(welcome), build_command) == [welcome]


def test_subclasses_of_builtins_arrive_as_builtins():
    name = enum.Enum("Name", {"BODY": "body"}, type=str).BODY
    shape = type("Size", (tuple,), {})((1, 2))
    groups = [GroupInfo(name=np.str_("0"), params=shape)]
    assert received(frame(track(name=name, groups=groups))) == [track(name="body")]


def test_text_that_is_not_utf_8_is_escaped():
    assert received(frame(track(name="\udcff")))[0].name == "\\udcff"


@pytest.mark.parametrize(
    "bad",
    [
        framed(("unchecked", {"key": "a", "text": print})),
        framed(("unchecked", {"key": "a"})),
        framed(("no such type", {})),
        frame(track(track=2**70)),
        b"\x02\0\0\0??",
    ],
)
def test_a_frame_that_is_no_record_costs_only_itself(bad):
    good, reader = Unchecked(key="a", text="b"), FrameReader(codec.build_record)
    with pytest.raises(UnreadableFrame):
        list(reader.feed(bad + frame(good)))
    assert list(reader.feed(b"")) == [good]


def test_a_recording_gets_the_type_first_and_no_defaults():
    fields = {"rule": "r", "severity": "error", "step": 0, "message": "m"}
    body = codec.encode(Finding(count=1, subjects=[], line=0, **fields))
    assert list(msgpack.decode(body).items()) == [("type", "finding"), *fields.items(), ("line", 0)]
