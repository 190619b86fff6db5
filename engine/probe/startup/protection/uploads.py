"""Refuses the HTTP requests that change something, whichever Python client sends them.

That stops the trackers that we do not know, uploads to a bucket, and messages to a chat.
"""

import re
from collections.abc import Callable
from typing import Any

from .wrapping import refusal, wrap

_CHANGE = re.compile(rb"(POST|PUT|PATCH|DELETE) (\S+) HTTP/1")
# Reading can take these: a sign-in, the address of cloud credentials, and the Hub's list of files.
_ONLY_READS = re.compile(rb"[^?]*(/token|/paths-info/[^/?]*)(\?.*)?")
_SENDERS = {
    "socket": ("socket.send", "socket.sendall"),
    "ssl": ("SSLSocket.send", "SSLObject.write"),
}


def refuse_uploads() -> None:
    for module, names in _SENDERS.items():
        for name in names:
            wrap(module, name, _send)


def _send(real: Callable[..., Any], connection: Any, data: Any, *flags: Any) -> Any:
    start = bytes(data[:4096]) if isinstance(data, bytes | bytearray | memoryview) else b""
    if (request := _CHANGE.match(start)) and not _ONLY_READS.fullmatch(request[2]):
        raise refusal(f"send an HTTP {request[1].decode()} without --allow-uploads")
    return real(connection, data, *flags)
