"""TensorBoard, MLflow, and Weights & Biases. A resumed run goes on in the same run of each.

A service's outage never ends a run, and a run that was deleted there is followed by a new one.
"""

import itertools
import logging
import os
import re
import secrets
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from typing import Any, Literal

from meshwright import UsageError
from meshwright.installing import require
from meshwright.options import Names, locate
from meshwright_train.extensions.base import Reader
from meshwright_train.remote_sync import Mirror, told
from meshwright_train.triggers import When
from meshwright_train.values import Values

_SECONDS_BETWEEN_BATCHES = 5.0
_LARGEST_BATCH = 1000
# Seconds that a run waits for a service: at its start and before a snapshot, and at its end.
_PATIENCE = 10.0
_LAST_PATIENCE = 60.0
_OUR_NAME = "meshwright"
_log = logging.getLogger("meshwright.train")


@dataclass(eq=False, kw_only=True)
class _Tracker(Reader):
    keys: Names | None = None
    trigger: When = 1

    def numbers(self, values: Values) -> dict[str, float]:
        return {key: float(x) for key, x in self.chosen(values).items() if isinstance(x, int | float)}


@dataclass(eq=False)
class TensorBoard(_Tracker):
    """Writes scalars into `folder`. TensorBoard hides the steps that a resume takes again."""

    name = "tensorboard"
    folder: str = "tensorboard"

    def __post_init__(self) -> None:
        require("tensorboard")

    def initialize(self, manager: Any) -> None:
        super().initialize(manager)
        self._events = import_module("tensorboard.compat.proto.event_pb2")
        writers = import_module("tensorboard.summary.writer.event_file_writer")
        self._writer = writers.EventFileWriter(str(manager.place(self.folder, local=True)), 1000, 5)
        self._add(manager.written_steps + 1, session_log={"status": self._events.SessionLog.START})

    def read(self, values: Values) -> None:
        scalars = [{"tag": key, "simple_value": x} for key, x in self.numbers(values).items()]
        self._add(values.step, summary={"value": scalars})

    def flush(self, manager: Any) -> None:
        super().flush(manager)
        self._writer.flush()

    def finalize(self, manager: Any) -> None:
        try:
            self.flush(manager)
        finally:
            self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=step, **content))


class _Remembered(_Tracker):
    """The service's name for this run is in the snapshot."""

    run_id: str | None = None
    has_failed = False

    def on_error(self, manager: Any, error: BaseException) -> None:
        self.has_failed = True

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id = state["run_id"]


@dataclass(eq=False)
class MLflow(_Remembered):
    """Logs metrics in the background. What an outage holds up is sent when it is over.

    Args:
        experiment: by default MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID, or else "meshwright".
        uri: by default MLFLOW_TRACKING_URI, or else the SQLite file mlflow.db in `out`.
        run_name: of a new run. With MLFLOW_RUN_ID, that run is taken instead.
        keys: the names that are logged. By default, all numbers.
        trigger: the steps that are logged.
    """

    name = "mlflow"
    experiment: str | None = None
    _: KW_ONLY
    uri: str | None = None
    run_name: str | None = None

    def __post_init__(self) -> None:
        require("mlflow")

    def initialize(self, manager: Any) -> None:
        super().initialize(manager)
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        if not (uri := self.uri or os.environ.get("MLFLOW_TRACKING_URI")):
            (file := manager.place("mlflow.db", local=True)).parent.mkdir(parents=True, exist_ok=True)
            uri = f"sqlite:///{file}"
        self._client = import_module("mlflow").MlflowClient(uri)
        self._metric = import_module("mlflow.entities").Metric
        self._error = import_module("mlflow.exceptions").MlflowException
        self._unsent: deque[Any] = deque()
        self._resumed_id = self.run_id
        self.run_id = self.run_id or os.environ.get("MLFLOW_RUN_ID") or None
        self._logged: int | None = None
        self._status: str | None = None
        self._mirror = Mirror("MLflow's metrics", self._send, _SECONDS_BETWEEN_BATCHES)
        self._is_prompt = True
        self._wait()
        if (error := self._mirror.error) is not None and self._is_refusal(error):
            self._mirror.close(0)
            raise UsageError(f"MLflow refuses this run ({told(error)}). Check its URI, experiment and credentials.")

    def read(self, values: Values) -> None:
        now = int(1000 * time.time())
        for key, x in (self.numbers(values) | {"step": values.step}).items():
            self._unsent.append(self._metric(re.sub(r"[^\w./ -]", "_", key), x, now, values.step))
        self._mirror.changed()

    def flush(self, manager: Any) -> None:
        super().flush(manager)
        if self._is_prompt:
            self._wait()

    def finalize(self, manager: Any) -> None:
        super().flush(manager)
        self._status = "FAILED" if self.has_failed else "FINISHED"
        if not self._mirror.close(_PATIENCE if self.has_failed else _LAST_PATIENCE):
            lacking = f"the steps from {self._unsent[0].step}" if self._unsent else "the run's end"
            _log.warning("MLflow cannot be reached, so it lacks %s.", lacking)

    def _wait(self) -> None:
        """Only once in an outage."""
        self._is_prompt = False
        if not self._mirror.flush(_PATIENCE) and self._mirror.error is None:
            _log.warning("MLflow does not answer. The run goes on, and its metrics are sent when it does.")

    def _send(self) -> None:
        """In the background."""
        status = self._status
        if self._logged is None:
            self._logged = self._open()
        while batch := [self._unsent[i] for i in range(min(len(self._unsent), _LARGEST_BATCH))]:
            self._send_batch(batch)
        if status is not None:
            self._client.set_terminated(self.run_id, status)
        self._is_prompt = True

    def _send_batch(self, batch: list[Any]) -> None:
        try:
            # MLflow forgets nothing, so a step that is taken again would show twice.
            self._client.log_batch(self.run_id, [metric for metric in batch if metric.step > self._logged])
        except self._error as error:
            if not self._is_refusal(error):
                raise
            if self._live_run() is None:
                self._logged = self._open()
                return
            _log.warning("MLflow refuses steps %d to %d: %s.", batch[0].step, batch[-1].step, told(error))
        for _ in batch:
            self._unsent.popleft()

    def _open(self) -> int:
        """Go on in the run, or begin one. Returns the last of our steps that it has."""
        if (run := self._live_run()) is not None:
            self._client.update_run(self.run_id, "RUNNING")
            return int(run.data.metrics.get("step", 0)) if self.run_id == self._resumed_id else 0
        former = self.run_id
        self.run_id = self._client.create_run(self._experiment_id(), run_name=self.run_name).info.run_id
        if former is not None:
            _log.warning("MLflow no longer has the run %s, so this one goes on as %s.", former, self.run_id)
        return 0

    def _live_run(self) -> Any:
        """None if there is none yet, or it has been deleted."""
        if self.run_id is None:
            return None
        try:
            run = self._client.get_run(self.run_id)
        except self._error as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _experiment_id(self) -> str:
        """A deleted experiment keeps its name and takes no runs, so a number is added to it."""
        wanted = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not wanted and (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            wanted = self._client.get_experiment(number).name
        name = wanted = wanted or _OUR_NAME
        for count in itertools.count(2):
            known = self._client.get_experiment_by_name(name)
            if known is None or known.lifecycle_stage == "active":
                break
            name = f"{wanted}-{count}"
        if name != wanted:
            _log.warning("MLflow's experiment %s is deleted, so this run is in %s.", wanted, name)
        return str(known.experiment_id if known else self._client.create_experiment(name))

    def _is_refusal(self, error: Exception) -> bool:
        """As against an outage, or a race with another run to make the experiment, which pass."""
        if not isinstance(error, self._error) or error.error_code == "RESOURCE_ALREADY_EXISTS":
            return False
        return error.get_http_status_code() in (400, 401, 403, 404)


@dataclass(eq=False)
class WandB(_Remembered):
    """Logs to Weights & Biases. If it cannot be reached at the start, the run is logged offline, for `wandb sync`.

    Args:
        project: by default its own setting, such as WANDB_PROJECT, or else "meshwright".
        entity, run_name, mode: by default its own settings.
        folder: of its files. By default WANDB_DIR, or else `out`.
        keys: the names that are logged. By default, all numbers.
        trigger: the steps that are logged.
    """

    name = "wandb"
    project: str | None = None
    _: KW_ONLY
    entity: str | None = None
    run_name: str | None = None
    mode: Literal["online", "offline"] | None = None
    folder: str | None = None

    def __post_init__(self) -> None:
        require("wandb")

    def initialize(self, manager: Any) -> None:
        super().initialize(manager)
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = import_module("wandb")
        usual = str(locate(os.environ["WANDB_DIR"])) if os.environ.get("WANDB_DIR") else "."
        self._folder = manager.place(self.folder or usual, local=True)
        self._folder.mkdir(parents=True, exist_ok=True)
        self.run_id = self.run_id or self._wandb.setup().settings.run_id or _new_id()
        self._run = self._open()
        self._next = self._run.step
        self._is_lost = False

    def read(self, values: Values) -> None:
        if values.step >= self._next and not self._is_lost:
            with self._surviving():
                self._run.log(self.numbers(values), step=values.step, commit=True)

    def finalize(self, manager: Any) -> None:
        try:
            self.flush(manager)
        finally:
            with self._surviving():
                self._run.finish(int(self.has_failed))

    def _open(self) -> Any:
        """W&B's process holds on to an id that has failed, so a run that is logged offline instead has its own."""
        try:
            return self._init(self.run_id, self.mode)
        except self._wandb.errors.AuthenticationError:
            raise
        except self._wandb.errors.CommError as error:
            cause = told(error)
            is_deleted = re.search(r"deleted|HTTP 4(09|10)", str(error)) is not None
        if is_deleted:
            former = self.run_id
            self.run_id = _new_id()
            _log.warning("W&B no longer has the run %s, so this one goes on as %s.", former, self.run_id)
            with suppress(self._wandb.errors.CommError):
                return self._init(self.run_id, self.mode)
        run = self._init(_new_id(), "offline")
        message = "W&B does not take this run (%s), so it is logged offline. `wandb sync %s` sends it."
        _log.warning(message, cause, run.settings.sync_dir)
        return run

    def _init(self, run_id: str | None, mode: str | None) -> Any:
        own = self._wandb.setup().settings
        return self._wandb.init(
            project=self.project or own.project or _OUR_NAME,
            entity=self.entity,
            name=self.run_name,
            id=run_id,
            dir=self._folder,
            mode=mode,
            resume=None if (mode or own.mode) == "offline" else "allow",
            reinit="create_new",
            settings=self._wandb.Settings(
                console=os.environ.get("WANDB_CONSOLE", "off"), finish_timeout=own.finish_timeout or _LAST_PATIENCE
            ),
        )

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Its own process waits out an outage, so that process has died.
            if not self._is_lost:
                _log.warning("W&B has failed, and gets no more of this run: %s.", told(error))
            self._is_lost = True


def _new_id() -> str:
    return secrets.token_hex(6)
