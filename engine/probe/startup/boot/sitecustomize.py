"""Starts the probe in each Python process of a watched run. Its folder is first on PYTHONPATH.

A script may start any Python at all, so this file keeps to syntax that they all accept.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401

MAX_LOG_BYTES = 2**20


class _Process:
    """Leaves word for the runner in the run's folder, which another machine does not have."""

    def __init__(self, settings):
        # type: (dict) -> None
        self._log = os.path.join(os.path.dirname(settings["socket"]), "boots")

    def tell(self, torch="", problem=""):
        # type: (str, str) -> None
        import json

        line = json.dumps([os.getpid(), sys.executable, torch, problem]) + "\n"
        try:
            with open(self._log, "ab") as log:
                if problem or log.tell() < MAX_LOG_BYTES:
                    log.write(line.encode())
        except (IOError, OSError):  # noqa: UP024
            pass

    def find_spec(self, name, path=None, target=None):
        # type: (str, object, object) -> None
        """As an import hook in a Python that is too old, which matters only if it uses torch."""
        if name == "torch":
            version = ".".join(map(str, sys.version_info[:2]))
            self.tell(problem="it is Python " + version + ", and we need 3.10 or later")

    find_module = find_spec


def _start(boot):
    # type: (str) -> None
    import json

    settings = json.loads(os.environ["TORCH_TUI_SETTINGS"])
    process = _Process(settings)
    process.tell()
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.meta_path.insert(0, process)
        return
    try:
        _load_bootstrap(boot).start(settings, process.tell)
    except Exception as error:
        process.tell(problem="the probe could not start (" + repr(error)[:300] + ")")


def _load_bootstrap(boot):
    # type: (str) -> Any
    import importlib.util

    alias = "_torch_tui_engine"  # a user's own `engine` must win the plain name
    init = os.path.normpath(os.path.join(boot, "..", "..", "..", "__init__.py"))
    spec = importlib.util.spec_from_file_location(alias, init)
    assert spec and spec.loader
    sys.modules[alias] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[alias])
    return importlib.import_module(alias + ".probe.startup.bootstrap")


def _run_hidden_sitecustomize():
    # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_boot = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _boot]
try:
    if os.environ.get("TORCH_TUI_SETTINGS"):
        _start(_boot)
finally:
    _run_hidden_sitecustomize()
