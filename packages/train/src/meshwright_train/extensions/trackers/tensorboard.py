"""Logging to TensorBoard."""

import time
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from meshwright.installing import require
from meshwright_train.extensions.trackers.base import Tracker
from meshwright_train.values import Values

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager


@dataclass(eq=False)
class TensorBoard(Tracker):
    """Logs scalars for TensorBoard, which hides the steps that a resume takes again.

    Args:
        folder: Where the event files go, relative to the manager's `out`. It must be on a disk.
        keys: The names that are logged. By default, all numbers.
        trigger: The steps that are logged.
    """

    name = "tensorboard"
    folder: str = "tensorboard"

    def __post_init__(self) -> None:
        require("tensorboard")

    def initialize(self, manager: "Manager") -> None:
        super().initialize(manager)
        self._event_pb2 = import_module("tensorboard.compat.proto.event_pb2")
        writer_class = import_module("tensorboard.summary.writer.event_file_writer").EventFileWriter
        folder = manager.place(self.folder, local=True)
        self._writer = writer_class(str(folder), max_queue_size=1000, flush_secs=5)
        self._add_event(manager.written_steps + 1, session_log={"status": self._event_pb2.SessionLog.START})

    def read(self, values: Values) -> None:
        scalars = [{"tag": key, "simple_value": value} for key, value in self.numbers(values).items()]
        self._add_event(values.step, summary={"value": scalars})

    def flush(self, manager: "Manager") -> None:
        super().flush(manager)
        self._writer.flush()

    def finalize(self, manager: "Manager") -> None:
        try:
            self.flush(manager)
        finally:
            self._writer.close()

    def _add_event(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._event_pb2.Event(wall_time=time.time(), step=step, **content))
