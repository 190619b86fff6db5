"""Keeps a replayed script from changing the user's files, and from reporting to anyone.

`runner/guard.py` has asked the kernel for what it can give. Under an overlay, files need no more.
Otherwise Python's own calls are redirected, so that the script still works.
"""

import json
import os
import sys

_VARIABLE = "TORCH_TUI_PROTECTION"  # set by `runner/guard.py`


def protect() -> None:
    """For each Python process of a replay, before any of its own code."""
    if _VARIABLE not in os.environ:
        return
    try:
        from .trackers import silence_trackers
        from .uploads import refuse_uploads

        settings = json.loads(os.environ[_VARIABLE])
        silence_trackers(settings["scratch"])
        if not settings["uploads"]:
            refuse_uploads()
        if settings["way"] == "overlay":
            from .moves import move_across_overlays

            move_across_overlays()
        else:
            from .file_calls import redirect_file_calls
            from .native_writers import redirect_native_writers
            from .programs import redirect_programs
            from .shadow import Shadow

            shadow = Shadow(settings["scratch"], settings["shared"], settings["hidden"])
            redirect_programs(shadow, is_guarded=settings["way"] == "read-only")
            redirect_native_writers(shadow)
            redirect_file_calls(shadow)
    except BaseException as error:  # Python would print it, and run the script unprotected
        print(f"tui: cannot protect your files, so nothing is run: {error!r}", file=sys.stderr)
        os._exit(126)
