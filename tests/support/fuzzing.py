"""Recordings whose checksums are right and whose contents are not."""

import zlib

from msgspec import msgpack

from engine.recording import Recording
from engine.recording.format import ENTRY, PREAMBLE, FrameKind, frame
from engine.records.codec import encode

ODD_VALUES = [
    0,
    -1,
    2**64 - 1,
    -(2**63),
    float("nan"),
    float("inf"),
    1e308,
    "",
    "²",
    None,
    [],
    b"x",
]


def mutated(value, rng):
    if isinstance(value, bytes) and value and rng.random() < 0.8:
        at = rng.randrange(len(value))
        return value[:at] + rng.choice([b"\xff\x7f", b"\xf0\x7f", b""]) + value[at + 2 :]
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = mutated(value[key], rng)
    return value


def deflated(data):
    stream = zlib.compressobj()
    return stream.compress(data) + stream.flush(zlib.Z_SYNC_FLUSH)


def segment(*bodies, kind=1):
    entries = b"".join(ENTRY.pack(kind, len(body)) + body for body in bodies)
    return frame(FrameKind.SEGMENT, deflated(entries))


def with_odd_values(path, rng, malformed=0.0):
    """`malformed` is the chance that one record is not even msgpack."""
    bodies = [encode(record) for record in Recording(path).records()]
    for index in rng.sample(range(len(bodies)), len(bodies) // 2):
        fields = msgpack.decode(bodies[index])
        key = rng.choice(sorted({*fields, "rank"} - {"type", "exit_code"}))
        bodies[index] = msgpack.encode(fields | {key: mutated(fields.get(key), rng)})
    if rng.random() < malformed:
        at = rng.randrange(len(bodies[index]))
        bodies[index] = bodies[index][:at] + rng.randbytes(2) + bodies[index][at + 1 :]
    return PREAMBLE + segment(*bodies)
