"""How a process was started, so that a replay can start it again without its launcher."""

from .base import Record


class ProcessStart(Record, tag="process_start"):
    """Comes before a full capsule. The environment may hold secrets, so no recording has it."""

    command: list[str]  # the interpreter and all that it got; empty if it cannot be started alone
    script: str  # its file, as the command has it; empty for a module
    cwd: str
    started_at: float  # Unix time
    environment: dict[str, str]
