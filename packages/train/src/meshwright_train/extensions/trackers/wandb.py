"""Logging to Weights & Biases."""

import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from meshwright.installing import require
from meshwright.options import locate
from meshwright_train.extensions.trackers.base import DEFAULT_PROJECT, FINAL_TIMEOUT, ServiceTracker
from meshwright_train.remote_sync import redacted_reason
from meshwright_train.values import Values

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager

_log = logging.getLogger("meshwright.train")


@dataclass(eq=False)
class WandB(ServiceTracker):
    """Logs to Weights & Biases. If it cannot be reached at the start, the run is logged offline, for `wandb sync`.

    Args:
        project: By default W&B's own setting, such as WANDB_PROJECT, or else "meshwright".
        entity: The user or the team. By default W&B's own setting.
        run_name: The name that it shows. By default W&B's own setting.
        mode: Whether it logs online or offline. By default W&B's own setting.
        folder: Where its files go. By default WANDB_DIR, or else `out`.
        keys: The names that are logged. By default, all numbers.
        trigger: The steps that are logged.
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

    def initialize(self, manager: "Manager") -> None:
        super().initialize(manager)
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = import_module("wandb")
        default_folder = str(locate(os.environ["WANDB_DIR"])) if os.environ.get("WANDB_DIR") else "."
        self._folder = manager.place(self.folder or default_folder, local=True)
        self._folder.mkdir(parents=True, exist_ok=True)
        self.run_id = self.run_id or self._wandb.setup().settings.run_id or _new_run_id()
        self._service_run = self._open_run()
        self._first_new_step = self._service_run.step
        self._has_crashed = False

    def read(self, values: Values) -> None:
        if values.step >= self._first_new_step and not self._has_crashed:
            with self._surviving_a_crash():
                self._service_run.log(self.numbers(values), step=values.step, commit=True)

    def finalize(self, manager: "Manager") -> None:
        try:
            self.flush(manager)
        finally:
            exit_code = 1 if self.has_failed else 0
            with self._surviving_a_crash():
                self._service_run.finish(exit_code)

    def _open_run(self) -> Any:
        """Go on in the run, or in a new one if it was deleted, or else offline."""
        try:
            return self._init_run(self.run_id, self.mode)
        except self._wandb.errors.AuthenticationError:
            raise
        except self._wandb.errors.CommError as error:
            cause = redacted_reason(error)
            is_deleted = re.search(r"deleted|HTTP 4(09|10)", str(error)) is not None
        if is_deleted:
            previous_id = self.run_id
            self.run_id = _new_run_id()
            _log.warning("W&B no longer has the run %s, so this one goes on as %s.", previous_id, self.run_id)
            with suppress(self._wandb.errors.CommError):
                return self._init_run(self.run_id, self.mode)
        # W&B's process holds on to an id that has failed, so the offline run has its own.
        offline_run = self._init_run(_new_run_id(), "offline")
        message = "W&B does not take this run (%s), so it is logged offline. `wandb sync %s` sends it."
        _log.warning(message, cause, offline_run.settings.sync_dir)
        return offline_run

    def _init_run(self, run_id: str | None, mode: str | None) -> Any:
        defaults = self._wandb.setup().settings
        is_offline = (mode or defaults.mode) == "offline"
        settings = self._wandb.Settings(
            console=os.environ.get("WANDB_CONSOLE", "off"), finish_timeout=defaults.finish_timeout or FINAL_TIMEOUT
        )
        return self._wandb.init(
            project=self.project or defaults.project or DEFAULT_PROJECT,
            entity=self.entity,
            name=self.run_name,
            id=run_id,
            dir=self._folder,
            mode=mode,
            resume=None if is_offline else "allow",
            reinit="create_new",
            settings=settings,
        )

    @contextmanager
    def _surviving_a_crash(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # W&B's own process waits out an outage, so that process has died.
            if not self._has_crashed:
                _log.warning("W&B has failed, and gets no more of this run: %s.", redacted_reason(error))
            self._has_crashed = True


def _new_run_id() -> str:
    return secrets.token_hex(6)
