"""PLACEHOLDER"""

from ..tensors.readback import Readback


class Timing:
    def __init__(self, readback: Readback) -> None:
        self._readback = readback

    def loader_began(self) -> None: ...

    def loader_ended(self) -> None: ...
