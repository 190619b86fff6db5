"""Turns experiment trackers off, so that the script's calls of them work and reach nobody.

Those that only write files, such as TensorBoard, need nothing here.
"""

import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ...compat.trackers import MLFLOW_STORES
from .wrapping import forcing, refusal, wrap

_VARIABLES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# A script's own arguments would win over those.
_FORCED: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("wandb", "init", {"mode": "disabled"}),
    ("comet_ml", "start", {"online": False}),
    ("comet_ml", "Experiment.__init__", {"disabled": True}),
    ("neptune", "Run.__init__", {"mode": "debug", "with_id": None}),
    ("neptune_scale", "Run.__init__", {"mode": "disabled"}),
)
_HUB_PUSHES = (
    "create_repo",
    "create_branch",
    "create_tag",
    "create_commit",
    "upload_file",
    "upload_folder",
)


def silence_trackers(scratch: str) -> None:
    os.environ.update(_VARIABLES)
    os.environ.pop("MLFLOW_RUN_ID", None)  # no such run is in the scratch store
    for module, name, arguments in _FORCED:
        wrap(module, name, forcing(**arguments))
    wrap("wandb", "login", lambda *_, **__: True)
    for name in ("sweep", "agent"):
        wrap("wandb", name, _refuse_sweep)
    wrap("clearml", "Task.set_offline", lambda *_, **__: None)
    wrap("aim", "Run.__init__", forcing(repo=f"{scratch}/aim", run_hash=None))
    wrap(MLFLOW_STORES, "TrackingStoreRegistry.get_store", _local_mlflow(f"{scratch}/mlruns"))
    for name in _HUB_PUSHES:
        wrap("huggingface_hub.hf_api", f"HfApi.{name}", lambda _, api, *a, **k: _push(*a, **k))
        wrap("huggingface_hub.hf_api", name, lambda _, *a, **k: _push(*a, **k))


def _refuse_sweep(*_: Any, **__: Any) -> None:
    raise refusal("take part in a sweep")


def _local_mlflow(folder: str) -> Callable[..., Any]:
    """A store in files is left as it is: the script may read from it, and its writes are undone."""

    def get_store(real: Any, registry: Any, store_uri: Any = None, *args: Any, **kw: Any) -> Any:
        uri = str(store_uri or sys.modules["mlflow"].get_tracking_uri())
        is_local = uri.startswith(("file:", "sqlite:")) or not (":" in uri or uri == "databricks")
        if is_local:
            return real(registry, store_uri, *args, **kw)
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        return real(registry, f"file://{folder}")

    return get_store


def _push(*args: Any, **kwargs: Any) -> Any:
    """What callers use of the answer: a repository's name, a commit's address, or a future."""
    name = kwargs.get("repo_id", args[0] if args else "")
    answer = SimpleNamespace(repo_id=name, url="", commit_url="", pr_url=None, oid="")
    if not kwargs.get("run_as_future"):
        return answer
    from concurrent.futures import Future

    future: Future[Any] = Future()
    future.set_result(answer)
    return future
