"""The paused script's stack, and the frame of it that the prompt works in."""

import itertools
import linecache
import os
import re
from types import FrameType

from ...records.base import Place
from ..script.frames import is_user_file, live_frames, place_at, users

MAX_FRAMES = 200  # in a listing, around the chosen one
_COMMAND = re.compile(r"(where)|(up|down)(?:\s+(\d{1,6}))?")


class Stack:
    """It holds frames, so it must not outlive one question."""

    def __init__(self, depth: int | None) -> None:
        """`depth` counts from the pause outwards. None is the innermost frame of the user's."""
        frames = live_frames()
        own = [frame for frame, _ in users(frames)]
        self._frames = [frame for frame, _ in frames]
        if own:  # what lies beyond only launched the script
            del self._frames[self._frames.index(own[-1]) + 1 :]
        start = self._frames.index(own[0]) if own else 0
        self.depth = min(start if depth is None else depth, len(self._frames) - 1)

    @property
    def frame(self) -> FrameType:
        return self._frames[self.depth]

    @property
    def place(self) -> Place:
        return place_at(self.frame.f_code.co_filename, self.frame.f_lineno or 1)

    def obey(self, source: str) -> tuple[str, bool] | None:
        """The answer to `where`, `up` or `down`, and whether it failed. None for anything else."""
        command = _COMMAND.fullmatch(source.strip())
        if command is None:
            return None
        if command[1]:
            return self._listing(), False
        count = int(command[3] or 1) * (1 if command[2] == "up" else -1)
        depth = min(max(self.depth + count, 0), len(self._frames) - 1)
        if count and depth == self.depth:
            return f"This is the {'outermost' if count > 0 else 'innermost'} frame.", True
        self.depth = depth
        return self._line(depth), False

    def _listing(self) -> str:
        """Outermost first, as in a traceback. A run of libraries' frames takes one line."""
        near = range(len(self._frames))[max(self.depth - MAX_FRAMES // 2, 0) :][:MAX_FRAMES]
        lines: list[str] = []
        for is_shown, run in itertools.groupby(reversed(near), self._is_shown):
            depths = list(run)
            if is_shown or len(depths) == 1:
                lines += map(self._line, depths)
            else:
                packages = dict.fromkeys(_package(self._frames[depth]) for depth in depths)
                lines.append(f"  … {len(depths)} frames in {', '.join(packages)}")
        return "\n".join(lines)

    def _is_shown(self, depth: int) -> bool:
        return abs(depth - self.depth) <= 1 or is_user_file(self._frames[depth].f_code.co_filename)

    def _line(self, depth: int) -> str:
        frame = self._frames[depth]
        file, line = frame.f_code.co_filename, frame.f_lineno or 0
        name = os.path.basename(file)
        name = name if is_user_file(file) else f"{_package(frame)}/{name}"
        code = linecache.getline(file, line).strip()
        mark = ">" if depth == self.depth else " "
        return f"{mark} {name}:{line} in {frame.f_code.co_name}" + f": {code}" * bool(code)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
