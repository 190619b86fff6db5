"""The Batch pane."""

import math

from engine.records.batches import BatchContents, BatchRow, Field, Picture, Piece
from engine.records.capsule_file import CapsuleHeader, write_capsule
from engine.records.capsules import Capsule
from engine.records.run import Resumed
from tests.support.dashboard import FakeRun, watching

PIECES = [Piece(text="ask [bold]\x1b[31m "), Piece(text="word " * 150 + "end", is_supervised=True)]
TEXT = Field(name="input_ids", shape=[160], pieces=PIECES, supervised=151)
IMAGE = Field(
    name="input", shape=[8, 8], picture=Picture(width=8, pixels=bytes(3) + b"x" * 189), bad=1
)
ROWS = [
    BatchRow(microbatch=0, row=5, sample=4811, loss=math.nan, fields=[IMAGE]),
    BatchRow(microbatch=0, row=2, sample=77, loss=3.5, share=0.25, fields=[TEXT]),
]


async def test_rows_are_fetched_once_the_pane_is_shown_and_can_be_opened():
    run = FakeRun(3)
    async with watching(run, (80, 24)) as user:
        assert run.calls == []
        await user.press("9")
        await user.sees("Fetching")
        run.feed(BatchContents(request=1, step=2, size=2, rows=ROWS, decoder="tokenizer"))
        await user.sees("4811", "✕▀▀▀▀▀▀▀", "1 NaN or Inf")
        await user.press("down")
        await user.sees("151 supervised", "ask [bold] word", "enter shows the rest")
        underlined = [t for line in user.panes.tab.lines for t, role in line if role == "underline"]
        assert set(" ".join(underlined).split()) == {"word"}
        await user.press("enter", "end")
        await user.sees("word end")
        await user.press("left")
        await user.sees("Only the batch of step 2")
        run.feed(Resumed())
        await user.sees("Press space to pause")
        assert run.calls == [("show_batch", 0)]


async def test_a_recording_says_what_is_left_of_the_batch():
    run = FakeRun(3)
    run.find(2, samples=[10, 13])
    run.end()
    async with watching(run, live=False) as user:
        await user.press("9")
        await user.sees("at step 2 came from samples 10 and 13", "never recorded")


async def test_a_past_step_shows_the_batch_in_its_capsule(tmp_path):
    path, batch = str(tmp_path / "kept.capsule"), BatchContents(request=0, size=2, rows=ROWS)
    write_capsule(path, CapsuleHeader(step=2, kind="batch", batch=batch), [])
    run = FakeRun(4)
    run.feed(Capsule(step=2, cause="spike", kind="batch", path=path))
    run.feed(Capsule(step=1, cause="spike", kind="batch", path=f"{path}.pruned"))
    run.end()
    async with watching(run, live=False) as user:
        await user.press("9", "left")
        await user.sees("4811")
        await user.press("left")
        await user.sees("Cannot read the capsule")


async def test_the_sample_that_a_finding_names_comes_first_and_is_marked():
    run = FakeRun(3)
    run.find(2, samples=[77])
    async with watching(run, (80, 24)) as user:
        await user.press("9")
        await user.sees("Fetching")
        run.feed(BatchContents(request=1, step=2, size=2, rows=ROWS))
        await user.sees("✕ 77", "151 supervised", "4811")
        assert "✕ 4811" not in user.text()
