"""Under overlays, a rename that would have worked can fail as one between file systems does."""

import errno
import os
from collections.abc import Callable
from typing import Any

from .stand_ins import replace_everywhere


def move_across_overlays() -> None:
    replace_everywhere({real: _or_copy(real) for real in (os.rename, os.replace)})


def _or_copy(rename: Callable[..., None]) -> Callable[..., None]:
    def move(src: Any, dst: Any, **folders: Any) -> None:
        try:
            rename(src, dst, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or folders:
                raise
            import shutil

            is_folder = os.path.isdir(src) and not os.path.islink(src)
            if os.path.lexists(dst):
                (os.rmdir if is_folder else os.unlink)(dst)
            if is_folder:
                shutil.copytree(src, dst, symlinks=True)
                shutil.rmtree(src)
            else:
                shutil.copy2(src, dst, follow_symlinks=False)
                os.unlink(src)

    return move
