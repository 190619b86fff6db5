import os
import threading

import pytest

from engine.runner import console
from engine.runner.console import Outlet
from tests.support.processes import PATIENCE_S, wait_until


@pytest.fixture
def pipe():
    read, write = os.pipe()
    with open(read, "rb", 0) as reader, open(write, "wb", 0):
        yield reader, Outlet(write)


def test_our_line_waits_for_the_script_to_end_its_own(pipe, monkeypatch):
    monkeypatch.setattr(console, "LINE_PATIENCE_S", PATIENCE_S)
    reader, outlet = pipe
    outlet.write(b"half")
    outlet.write_line("ours")
    outlet.write(b" a line\nnext")
    outlet.write_line("last")
    assert outlet.flush(PATIENCE_S)
    assert reader.read(100) == b"half a line\nours\nnext\nlast\n"


def test_our_line_does_not_wait_for_ever_behind_a_progress_bar(pipe, monkeypatch):
    monkeypatch.setattr(console, "LINE_PATIENCE_S", 0.01)
    reader, outlet = pipe
    outlet.write(b"\r50%")
    outlet.write_line("ours")
    assert reader.readline() + reader.readline() == b"\r50%\nours\n"


def test_a_reader_that_has_gone_is_noted_and_raises_nothing(pipe):
    reader, outlet = pipe
    reader.close()
    outlet.write_line("lost")
    assert outlet.flush(PATIENCE_S) and outlet.reader_gone


def test_abandoning_a_stalled_reader_frees_a_waiting_writer(pipe):
    _, outlet = pipe
    chunk, written = b"x" * console.MAX_BUFFERED_BYTES, []
    writer = threading.Thread(
        target=lambda: [written.append(outlet.write(chunk)) for _ in range(5)]
    )
    writer.start()
    wait_until(lambda: len(written) == 2)  # one chunk is being written, and one is buffered
    assert not outlet.flush(0)
    outlet.abandon()
    writer.join(PATIENCE_S)
    assert len(written) == 5 and outlet.flush(0) and outlet.error
