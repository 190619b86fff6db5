"""What Lightning and tqdm keep where. None of it is public, so all of it may be missing."""

from typing import Any

LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# Each is a module within the package, and a class in it.
LIGHTNING_CONNECTOR = ("trainer.connectors.logger_connector.logger_connector", "_LoggerConnector")
LIGHTNING_FIT_LOOP = ("loops.fit_loop", "_FitLoop")
TQDM_COUNT = "n"  # a local variable of its iterator. The attribute follows only when it is drawn.


def lightning_metrics(connector: Any) -> dict[str, Any]:
    """`trainer.callback_metrics`, without the property, which computes and may synchronise."""
    return dict(vars(connector).get("_callback_metrics", {}))
