"""A capsule's file: what it can hold, an earlier release's, and one that is not what it seems."""

import json
import math
import os
from pathlib import Path

import pytest
import torch

from engine.probe.capsules.body import Body, read_body
from engine.records import capsule_file
from engine.records.capsule_file import CapsuleError, CapsuleHeader, read_header, verify
from engine.records.capsules import Replayed
from tests.support.watching import run_script

FIXTURES = Path(__file__).parents[3] / "fixtures"
FORMAT_1, SCRIPT = FIXTURES / "format1.capsule", FIXTURES / "format1_capsule.py"


def replay(path):
    run = run_script(SCRIPT, replay=str(path), trace_step=6)
    (outcome,) = run.of(Replayed)
    return run, outcome


def test_a_capsule_of_format_1_still_replays():
    header = read_header(FORMAT_1)
    assert (header.step, header.kind, len(header.batch.rows)) == (6, "full", 4)
    run, outcome = replay(FORMAT_1)
    assert outcome.match in ("exact", "close") and outcome.is_bad  # another CPU may round otherwise
    assert [(finding.step, finding.op) for finding in run.findings] == [(6, "log")]


def test_tensors_come_back_with_their_bits_and_layout():
    images = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    kinds = torch.bool, torch.bfloat16, torch.int64, torch.complex64
    tensors = [images, torch.randn(3, 5).T, torch.tensor(2.5), torch.empty(0, 3)]
    tensors += [torch.arange(3).to(kind) for kind in kinds]
    body = Body({("path", 0): tensors, "same": images, "other": (math.inf, None, "é", object())})
    data = bytearray().join(body)
    tree = read_body(data)
    assert len(data) == body.size_bytes and tree["other"] == (math.inf, None, "é", None)
    assert tree["same"] is tree["path", 0][0]
    for tensor, (read, _) in zip(tensors, tree["path", 0], strict=True):
        torch.testing.assert_close(read, tensor, rtol=0, atol=0, check_stride=True)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :]


@pytest.mark.parametrize(
    "spoil, words",
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: b"PK" + data, "is not a capsule"),
        (lambda data: flipped(data, len(capsule_file.MAGIC)), "has format 3.*Upgrade"),
        (lambda data: flipped(data, 50), "damaged"),
        (lambda data: flipped(data, len(data) - 100), "damaged"),
    ],
)
def test_a_spoilt_file_is_refused_with_its_cause(tmp_path, spoil, words):
    path = tmp_path / "spoilt.capsule"
    path.write_bytes(spoil(FORMAT_1.read_bytes()))
    for read in (verify, capsule_file.read_capsule):
        with pytest.raises(CapsuleError, match=words):
            read(path)


def test_a_pipe_or_a_folder_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path, tmp_path / "missing"):
        with pytest.raises(CapsuleError):
            read_header(path)


def test_a_body_that_names_code_ends_the_replay_before_any_step(tmp_path):
    text = json.dumps({"tensors": [], "tree": ["eval", "1 / 0"]}).encode()
    body, path = len(text).to_bytes(8, "little") + text, tmp_path / "made.capsule"
    header = CapsuleHeader(step=6, kind="full", body_bytes=len(body))
    capsule_file.write_capsule(str(path), header, [body])
    run, outcome = replay(path)
    assert outcome.match == "none" and "is damaged" in outcome.why_not and not run.backwards
