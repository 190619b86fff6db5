"""The program of the two tiny processes that accompany a run. `companions.py` says what for.

It is given to a bare Python on stdin, so it can import nothing but the standard library.
"""

import json
import os
import select
import signal
import time
from contextlib import suppress

ORDERS_VARIABLE = "TORCH_TUI_COMPANION"
END_OF_INPUT = b"\x04"
END_OF_INPUT_EVERY_S = 1.0


def serve(runner: int, signals: list[int]) -> list[int]:
    """Answers the runner until it has gone. Returns the last process groups that it named."""
    heard_at: dict[int, float] = {}
    for number in signals:
        signal.signal(number, lambda number, _: heard_at.update({number: time.monotonic()}))
    signal.signal(signal.SIGTSTP, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    groups: list[int] = []
    with suppress(OSError), open(runner, "rb") as requests:
        for line in requests:
            request, *words = line.split()
            numbers = list(map(int, words))
            if request == b"groups":
                groups = numbers
            else:
                os.write(runner, b"%f\n" % max(heard_at.get(number, 0.0) for number in numbers))
    return groups


def keep(folder: str, targets: dict[int, int], witness: int, groups: list[int]) -> None:
    """Copies each descriptor of the script's output to its target, until all have closed."""
    with suppress(OSError):
        for name in os.listdir(folder):
            os.unlink(os.path.join(folder, name))
        os.rmdir(folder)
    watched = [witness]
    while targets:
        ready = select.select([*targets, *watched], [], [], END_OF_INPUT_EVERY_S)[0]
        for source in ready:
            if source == witness:  # only SIGKILL ends it before us
                watched.clear()
                for group in groups:
                    with suppress(OSError):
                        os.killpg(group, signal.SIGKILL)
            elif not _copy(source, targets[source]):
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


def main() -> None:
    orders = json.loads(os.environ[ORDERS_VARIABLE])
    groups = serve(orders["runner"], orders["signals"])
    if "folder" in orders:
        keep(orders["folder"], dict(orders["targets"]), orders["partner"], groups)
    else:
        os.read(orders["partner"], 1)  # the witness stays for as long as the keeper does


if __name__ == "__main__":
    main()
