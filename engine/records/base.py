"""What all records share."""

from msgspec import Struct


class Part(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A value nested in a record."""


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    """One fact about a run. Recordings outlive releases: add fields with defaults, rename none."""

    rank: int = 0


class Place(Part, frozen=True, kw_only=True):
    """A line of the user's own code. The path is absolute."""

    file: str
    line: int
