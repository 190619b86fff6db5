"""Sees the numbers that the script gives to its trainer, its logger or its progress bar."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ..compat.loggers import LIGHTNING_CONNECTOR, LIGHTNING_PACKAGES, lightning_metrics
from ..compat.patches import Observer, Patches, argument
from ..script.frames import is_user_file
from ..script.variables import is_a
from ..training.logbook import BAR
from ..training.state import LoopState
from . import plans
from .packages import observe_method

Values = Iterator[tuple[str, Any]]

MAX_NESTING = 4  # of dicts
# These pass on to other loggers, under other names, what has been seen at the trainer.
_RELAYS = {"transformers.integrations.integration_utils"} | {
    f"{package}.{module}"
    for package in LIGHTNING_PACKAGES
    for module in (LIGHTNING_CONNECTOR[0], "callbacks.progress.tqdm_progress")
}


def _items(values: Any, prefix: str = "", depth: int = MAX_NESTING) -> Values:
    """Nested dicts give dotted names, as in wandb."""
    if depth and is_a(values, dict):
        for key, value in list(dict.items(values)):
            if is_a(key, str | int):
                if is_a(value, dict):
                    yield from _items(value, f"{prefix}{key}.", depth - 1)
                else:
                    yield f"{prefix}{key}", value


def _one(name: Any, value: Any) -> Values:
    return _items({name: value} if is_a(name, str) else None)


def _trainer_logs(args: list[Any], kwargs: dict[str, Any]) -> Values:
    return _items(argument(args, kwargs, 4, "logs"))


def _scalar(args: list[Any], kwargs: dict[str, Any]) -> Values:
    return _one(argument(args, kwargs, 1, "tag"), argument(args, kwargs, 2, "scalar_value"))


def _scalars(args: list[Any], kwargs: dict[str, Any]) -> Values:
    tag = argument(args, kwargs, 1, "main_tag")
    values = argument(args, kwargs, 2, "tag_scalar_dict")
    return _items(values if is_a(tag, str) else None, f"{tag}/")


def _wandb_data(args: list[Any], kwargs: dict[str, Any]) -> Values:
    return _items(argument(args, kwargs, 1, "data"))


def _mlflow_metric(args: list[Any], kwargs: dict[str, Any]) -> Values:
    return _one(argument(args, kwargs, 2, "key"), argument(args, kwargs, 3, "value"))


def _mlflow_batch(args: list[Any], kwargs: dict[str, Any]) -> Values:
    metrics = argument(args, kwargs, 2, "metrics")
    for metric in metrics if type(metrics) in (list, tuple) else ():
        yield from _one(getattr(metric, "key", None), getattr(metric, "value", None))


def _postfix(args: list[Any], kwargs: dict[str, Any]) -> Values:
    """Scripts often format the numbers themselves, as in `f"{accuracy:.1f}%"`."""
    named = {name: kwargs[name] for name in kwargs if name not in ("ordered_dict", "refresh")}
    for name, value in (*_items(argument(args, kwargs, 1, "ordered_dict")), *_items(named)):
        if type(value) is str:
            with contextlib.suppress(ValueError):
                value = float(value.removesuffix("%"))
        yield name, value


# The source, the module, the class, the method, and what a call of it logs.
_LOGGERS = (
    ("trainer", "transformers.trainer_callback", "CallbackHandler", "on_log", _trainer_logs),
    ("tensorboard", "torch.utils.tensorboard.writer", "SummaryWriter", "add_scalar", _scalar),
    ("tensorboard", "torch.utils.tensorboard.writer", "SummaryWriter", "add_scalars", _scalars),
    ("tensorboard", "tensorboardX.writer", "SummaryWriter", "add_scalar", _scalar),
    ("tensorboard", "tensorboardX.writer", "SummaryWriter", "add_scalars", _scalars),
    ("wandb", "wandb.sdk.wandb_run", "Run", "log", _wandb_data),
    ("wandb", "wandb.sdk.lib.noop_run", "NoopRun", "log", _wandb_data),  # with mode="disabled"
    ("mlflow", "mlflow.tracking.client", "MlflowClient", "log_metric", _mlflow_metric),
    ("mlflow", "mlflow.tracking.client", "MlflowClient", "log_batch", _mlflow_batch),
    (BAR, "tqdm.std", "tqdm", "set_postfix", _postfix),
)


def install(patches: Patches, state: LoopState) -> None:
    def unless_relayed(args: list[Any], kwargs: dict[str, Any]) -> Any:
        return None if _is_relayed() else (args, kwargs)

    def logged(source: str, values: Callable[..., Values], call: Any, _: Any) -> None:
        """After the call, since Trainer's callbacks may add to what it logs."""
        args, kwargs = call
        state.logbook.write(source, values(args, kwargs), id(args[0]))

    for source, module, owner, method, values in _LOGGERS:
        observer = Observer(unless_relayed, functools.partial(logged, source, values))
        observe_method(patches, module, owner, method, observer)

    def before_reduction(args: list[Any], _: Any) -> tuple[Any, dict[str, Any]]:
        return args[0], lightning_metrics(args[0])

    def reduced(token: tuple[Any, dict[str, Any]], _: Any) -> None:
        state.logbook.write("lightning", _lightning_news(*token))

    # `self.log` itself gets one batch's share of an epoch's value, or a metric not yet computed.
    module, owner = LIGHTNING_CONNECTOR
    for package in LIGHTNING_PACKAGES:
        for method in ("on_batch_end", "on_epoch_end"):
            observer = Observer(before_reduction, reduced)
            observe_method(patches, f"{package}.{module}", owner, method, observer)
    plans.install(patches, state)


def _lightning_news(connector: Any, before: dict[str, Any]) -> Values:
    """A value that is logged both by step and by epoch is there twice, once with a suffix. The
    plain name goes to the steps' values, or in an evaluation, which has none, to the epochs'."""
    trainer, now = connector.trainer, lightning_metrics(connector)
    if trainer.sanity_checking:
        return
    for name, value in now.items():
        plain, _, suffix = name.rpartition("_")
        if now.get(plain) is value and suffix in ("step", "epoch"):
            is_copy = suffix == "step" or not trainer.training
        else:
            is_copy = trainer.training and now.get(f"{name}_epoch") is value
        if value is not before.get(name) and not is_copy:
            yield name, value


def _is_relayed() -> bool:
    """A callback of the user's own may log something new, so the search ends at the user's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        if frame.f_globals.get("__name__") in _RELAYS:
            return True
        frame = frame.f_back
    return False
