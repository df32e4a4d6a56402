"""The services that `--tracker` names."""

from collections.abc import Sequence

from dtrain.errors import require
from dtrain.trackers.mirror import Service
from dtrain.trackers.to_mlflow import MLflow
from dtrain.trackers.to_wandb import WeightsAndBiases

SERVICES: dict[str, type[Service]] = {service.name: service for service in (WeightsAndBiases, MLflow)}


def import_libraries(names: Sequence[str]) -> None:
    """Refuse a tracker that is not installed. No import is then under way in a thread when the loader forks."""
    for name in names:
        require(name, f"--tracker {name}")
