"""Where a tracker keeps what a replay has to stand in for."""

MLFLOW_STORES = "mlflow.tracking._tracking_service.registry"
