"""A tiny process that takes over reading a script's output once the runner has gone.

Without a reader, the script's next `print` would raise. It is run by path, as
`keeper.py FOLDER SOURCE:TARGET...`: it sleeps until its stdin, a pipe, closes; then it removes the
run's private folder, and copies each source descriptor to its target until all have closed.
"""

import os
import select
import signal
import sys
from contextlib import suppress

END_OF_INPUT = b"\x04"
END_OF_INPUT_EVERY_S = 1.0


def keep(folder: str, targets: dict[int, int]) -> None:
    os.read(0, 1)
    with suppress(OSError):
        for name in os.listdir(folder):
            os.unlink(os.path.join(folder, name))
        os.rmdir(folder)
    while targets:
        ready = select.select(list(targets), [], [], END_OF_INPUT_EVERY_S)[0]
        for source in ready:
            if not _copy(source, targets[source]):
                del targets[source]
        for source in () if ready else filter(os.isatty, targets):
            with suppress(OSError):  # nobody is left to answer an `input()`
                os.write(source, END_OF_INPUT)


def _copy(source: int, target: int) -> bool:
    try:
        data = os.read(source, 65536)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    rest = data
    with suppress(OSError):
        while rest:
            rest = rest[os.write(target, rest) :]
    return bool(data)


if __name__ == "__main__":
    # A scheduler signals every process of a job, and the script may still have much to print.
    for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    pairs = (pair.split(":") for pair in sys.argv[2:])
    keep(sys.argv[1], {int(source): int(target) for source, target in pairs})
