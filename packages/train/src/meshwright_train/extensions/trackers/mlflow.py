"""Logging to MLflow."""

import itertools
import logging
import os
import re
import time
from collections import deque
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from meshwright import UsageError
from meshwright.installing import require
from meshwright_train.extensions.trackers.base import DEFAULT_PROJECT, FINAL_TIMEOUT, ServiceTracker
from meshwright_train.remote_sync import BackgroundSync, redacted_reason
from meshwright_train.values import Values

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager

_SECONDS_BETWEEN_BATCHES = 5.0
_MAX_BATCH_SIZE = 1000
# The seconds that a run waits for the service at its start, before a snapshot, and after an error.
_TIMEOUT = 10.0
_log = logging.getLogger("meshwright.train")


@dataclass(eq=False)
class MLflow(ServiceTracker):
    """Logs metrics to MLflow, in the background. What an outage holds up is sent when it is over.

    Args:
        experiment: By default MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID, or else "meshwright".
        uri: By default MLFLOW_TRACKING_URI, or else the SQLite file mlflow.db in `out`.
        run_name: That of a new run. With MLFLOW_RUN_ID, that run is taken instead.
        keys: The names that are logged. By default, all numbers.
        trigger: The steps that are logged.
    """

    name = "mlflow"
    experiment: str | None = None
    _: KW_ONLY
    uri: str | None = None
    run_name: str | None = None

    def __post_init__(self) -> None:
        require("mlflow")

    def initialize(self, manager: "Manager") -> None:
        super().initialize(manager)
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        uri = self._tracking_uri(manager)
        self._client = import_module("mlflow").MlflowClient(uri)
        self._metric_class = import_module("mlflow.entities").Metric
        self._error_class = import_module("mlflow.exceptions").MlflowException
        self._unsent: deque[Any] = deque()
        self._resumed_id = self.run_id
        self.run_id = self.run_id or os.environ.get("MLFLOW_RUN_ID") or None
        #: The last step that the service had when the run was opened. None until then.
        self._logged_step: int | None = None
        self._final_status: str | None = None
        self._sync = BackgroundSync("MLflow's metrics", self._send, _SECONDS_BETWEEN_BATCHES)
        self._wait_until_sent()
        error = self._sync.error
        if error is not None and self._is_refusal(error):
            self._sync.close(0)
            raise UsageError(
                f"MLflow refuses this run ({redacted_reason(error)}). Check its URI, experiment and credentials."
            )

    def read(self, values: Values) -> None:
        timestamp_ms = int(1000 * time.time())
        metrics = self.numbers(values) | {"step": values.step}
        for key, value in metrics.items():
            allowed_key = re.sub(r"[^\w./ -]", "_", key)
            self._unsent.append(self._metric_class(allowed_key, value, timestamp_ms, values.step))
        self._sync.notify()

    def flush(self, manager: "Manager") -> None:
        super().flush(manager)
        if self._is_responsive:
            self._wait_until_sent()

    def finalize(self, manager: "Manager") -> None:
        super().flush(manager)
        self._final_status = "FAILED" if self.has_failed else "FINISHED"
        if not self._sync.close(_TIMEOUT if self.has_failed else FINAL_TIMEOUT):
            missing = f"the steps from {self._unsent[0].step}" if self._unsent else "the run's end"
            _log.warning("MLflow cannot be reached, so it lacks %s.", missing)

    def _tracking_uri(self, manager: "Manager") -> str:
        if uri := self.uri or os.environ.get("MLFLOW_TRACKING_URI"):
            return uri
        database = manager.place("mlflow.db", local=True)
        database.parent.mkdir(parents=True, exist_ok=True)
        return f"sqlite:///{database}"

    def _wait_until_sent(self) -> None:
        """Only a send that succeeds makes the service count as responsive again, so an outage is waited for once."""
        self._is_responsive = False
        if not self._sync.flush(_TIMEOUT) and self._sync.error is None:
            _log.warning("MLflow does not answer. The run goes on, and its metrics are sent when it does.")

    def _send(self) -> None:
        """Send all that is waiting. It runs in the background, while `read` adds more."""
        final_status = self._final_status  # Read first: once it is set, no more metrics follow.
        if self._logged_step is None:
            self._logged_step = self._open_run()
        while self._unsent:
            size = min(len(self._unsent), _MAX_BATCH_SIZE)
            self._send_batch([self._unsent[index] for index in range(size)])
        if final_status is not None:
            self._client.set_terminated(self.run_id, final_status)
        self._is_responsive = True

    def _send_batch(self, batch: list[Any]) -> None:
        # MLflow forgets nothing, so a step that is taken again would show twice.
        new_metrics = [metric for metric in batch if metric.step > self._logged_step]
        try:
            self._client.log_batch(self.run_id, new_metrics)
        except self._error_class as error:
            if not self._is_refusal(error):
                raise
            if self._active_run() is None:
                self._logged_step = self._open_run()
                return
            _log.warning("MLflow refuses steps %d to %d: %s.", batch[0].step, batch[-1].step, redacted_reason(error))
        for _ in batch:
            self._unsent.popleft()

    def _open_run(self) -> int:
        """Go on in the service's run, or begin one. Returns the last of our steps that it has."""
        if (service_run := self._active_run()) is not None:
            self._client.update_run(self.run_id, "RUNNING")
            return int(service_run.data.metrics.get("step", 0)) if self.run_id == self._resumed_id else 0
        previous_id = self.run_id
        service_run = self._client.create_run(self._experiment_id(), run_name=self.run_name)
        self.run_id = service_run.info.run_id
        if previous_id is not None:
            _log.warning("MLflow no longer has the run %s, so this one goes on as %s.", previous_id, self.run_id)
        return 0

    def _active_run(self) -> Any:
        """The service's run. None if there is none yet, or it has been deleted."""
        if self.run_id is None:
            return None
        try:
            service_run = self._client.get_run(self.run_id)
        except self._error_class as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return service_run if service_run.info.lifecycle_stage == "active" else None

    def _experiment_name(self) -> str:
        name = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if not name and experiment_id:
            name = self._client.get_experiment(experiment_id).name
        return name or DEFAULT_PROJECT

    def _experiment_id(self) -> str:
        """Find or create the experiment. A deleted one keeps its name and takes no runs, so a number is added."""
        wanted_name = self._experiment_name()
        name = wanted_name
        for number in itertools.count(2):
            experiment = self._client.get_experiment_by_name(name)
            if experiment is None or experiment.lifecycle_stage == "active":
                break
            name = f"{wanted_name}-{number}"
        if name != wanted_name:
            _log.warning("MLflow's experiment %s is deleted, so this run is in %s.", wanted_name, name)
        return str(experiment.experiment_id if experiment else self._client.create_experiment(name))

    def _is_refusal(self, error: Exception) -> bool:
        """Whether it is permanent, unlike an outage, or a race with another run to create the experiment."""
        if not isinstance(error, self._error_class) or error.error_code == "RESOURCE_ALREADY_EXISTS":
            return False
        return error.get_http_status_code() in (400, 401, 403, 404)
