"""`--tracker mlflow`. It uses MLflow's client, and so leaves a caller's own active run alone."""

import os
import re
import time
from collections.abc import Mapping
from typing import Any

from PIL import Image

from dtrain.runtime.logs import log
from dtrain.trackers.mirror import Service

_ID_TAG = "dtrain.id"
_IN_EVERY_REPORT = "epoch"
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_LONGEST_PARAMETER = 6000


class MLflow(Service):
    name = "mlflow"
    _client: Any
    _run_id: str  # MLflow's own

    def connect(self) -> int:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        experiment = self._experiment_id()
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{self.run.id}'", max_results=1)
        if found:
            tracked = found[0]
            client.update_run(tracked.info.run_id, status="RUNNING")
        else:
            tracked = client.create_run(experiment, tags={_ID_TAG: self.run.id}, run_name=self.run.folder.name)
        self._run_id = tracked.info.run_id
        log.info(f"MLflow: run {self._run_id} in {client.tracking_uri}")

        # MLflow refuses to change a parameter, so each keeps the value that it had first.
        new = {name: value for name, value in self.run.settings.items() if name not in tracked.data.params}
        parameters = [Param(name, str(value)[:_LONGEST_PARAMETER]) for name, value in new.items()]
        client.log_batch(self._run_id, params=parameters, synchronous=True)
        return self._last_step_of(_IN_EVERY_REPORT)

    def _experiment_id(self) -> str:
        """That of the experiment which MLflow's own variables name, or else of one called dtrain."""
        if os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return os.environ["MLFLOW_EXPERIMENT_ID"]
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "dtrain"
        experiment = self._client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self._client.create_experiment(name)

    def _last_step_of(self, key: str) -> int:
        return max((metric.step for metric in self._client.get_metric_history(self._run_id, key)), default=-1)

    def send_report(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        milliseconds = int(time.time() * 1000)
        metrics = [Metric(_key(tag), float(value), milliseconds, step) for tag, value in values.items()]
        self._client.log_batch(self._run_id, metrics, synchronous=True)

    def send_test_scores(self, values: Mapping[str, float], step: int) -> None:
        self.send_report(step, {tag: value for tag, value in values.items() if self._last_step_of(_key(tag)) < step})

    def send_picture(self, tag: str, picture: Image.Image, step: int) -> None:
        self._client.log_image(self._run_id, picture, artifact_file=f"{tag}-{step}.png")

    def disconnect(self, status: str) -> None:
        self._client.set_terminated(self._run_id, _STATUSES[status])


def _key(tag: str) -> str:
    """MLflow allows few characters in a metric's name, and a user's own may have any."""
    return re.sub(r"[^\w/. :-]", "_", tag)
