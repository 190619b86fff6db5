"""Lets a script's `::add-mask::` through, while every other workflow command stays text."""

import re

MAX_COMMAND_BYTES = 2**20
_COMMANDS = (b"::add-mask::", b"##[add-mask]")
_MASK = re.compile(
    rb"(?:^|(?<=\r))[ \t]*(?:::add-mask::|##\[add-mask\])[^\r\n]*(?:\r\n?|\n|\Z)", re.M
)


class MaskGate:
    """Rewrites one stream of the script's: commands are switched on for each line with a mask."""

    def __init__(self, token: str) -> None:
        self._on = f"::{token}::\n".encode()
        self._off = f"::stop-commands::{token}\n".encode()
        self._held = b""  # an unfinished line that is a mask, or may become one
        self._mid_line = False

    def __call__(self, data: bytes) -> bytes:
        """Empty `data` marks the stream's end."""
        text, self._held = self._held + data, b""
        rest_of_line = b""
        if self._mid_line:
            end = re.search(rb"[\r\n]|\Z", text)
            assert end
            rest_of_line, text = text[: end.end()], text[end.end() :]
            if not end[0]:
                return rest_of_line
        start = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if data and _may_be_a_mask(text[start:]):
            text, self._held = text[:start], text[start:]
        self._mid_line = len(text) > start
        return rest_of_line + (_MASK.sub(self._opened, text) if b"add-mask" in text else text)

    def _opened(self, match: re.Match[bytes]) -> bytes:
        return self._on + match[0].rstrip(b"\r\n") + b"\n" + self._off


def _may_be_a_mask(line: bytes) -> bool:
    begun = line.lstrip(b" \t")[: len(_COMMANDS[0])]
    return len(line) < MAX_COMMAND_BYTES and any(name.startswith(begun) for name in _COMMANDS)
