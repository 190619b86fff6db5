"""Starts the probe in each Python process of a watched run. Its folder is first on PYTHONPATH.

A script may start any Python at all, so this file keeps to syntax that they all accept.
"""

import os
import sys


def _start_probe(boot):
    # type: (str) -> None
    import importlib.util

    alias = "_torch_tui_engine"  # a user's own `engine` must win the plain name
    init = os.path.normpath(os.path.join(boot, "..", "..", "..", "__init__.py"))
    spec = importlib.util.spec_from_file_location(alias, init)
    if spec and spec.loader:
        sys.modules[alias] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[alias])
        importlib.import_module(alias + ".probe.startup.bootstrap").start()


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
    if sys.version_info >= (3, 10):  # noqa: UP036
        _start_probe(_boot)
finally:
    _run_hidden_sitecustomize()
