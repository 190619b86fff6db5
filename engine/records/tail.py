"""A shared file with the frames that a probe has not sent yet.

In a loop of a millisecond a step, a system call for each step is a tenth of the step. So the probe
sends in batches, and mirrors what waits here, where the runner can read ahead. Nothing is lost if
the process is killed, and a script that stalls is not shown some steps behind.
"""

import mmap
import os
import resource
import struct
import zlib

CAPACITY_BYTES = 1 << 16
_HEADER = struct.Struct("<QII")  # the place of these bytes in the stream, their count, their CRC


def tail_path(socket_path: str, pid: int) -> str:
    return f"{socket_path}.{pid}"


class TailWriter:
    def __init__(self, path: str) -> None:
        size = _HEADER.size + CAPACITY_BYTES
        if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < size:  # or SIGXFSZ would end it
            raise OSError("the script has limited the size of its files")
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            os.write(file, bytes(size))  # a full disk fails now, not by SIGBUS
            self._memory = mmap.mmap(file, size)
        finally:
            os.close(file)
        self._check = 0

    def mirror(self, offset: int, waiting: bytearray, fresh: int) -> None:
        """`waiting` starts at that offset of the stream, and is new from `fresh` on."""
        memory, added = self._memory, waiting[fresh:]
        self._check = zlib.crc32(added, self._check if fresh else offset & 0xFFFFFFFF)
        memory[_HEADER.size + fresh : _HEADER.size + len(waiting)] = added
        _HEADER.pack_into(memory, 0, offset, len(waiting), self._check)


def read_ahead(path: str, received: int) -> bytes:
    """What follows the first `received` bytes of the stream. Empty if it is being rewritten."""
    try:
        file = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        content = os.read(file, _HEADER.size + CAPACITY_BYTES)
    finally:
        os.close(file)
    offset, count, check = _HEADER.unpack(content[: _HEADER.size].ljust(_HEADER.size, b"\0"))
    waiting = content[_HEADER.size : _HEADER.size + count]
    whole = zlib.crc32(waiting, offset & 0xFFFFFFFF) == check
    return waiting[received - offset :] if whole and offset <= received else b""
