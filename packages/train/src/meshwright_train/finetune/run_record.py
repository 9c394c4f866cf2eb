"""Finds a run's folder, and reads its record, run.json, which `run_folder` writes."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshwright_checkpoint.storage import open_storage, reaching

_NO_SUCH_FILE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def read_record(out: Path | str) -> dict[str, Any] | None:
    """A folder's run.json. None if it has none that is ours."""
    storage = open_storage(out)
    with reaching(storage), suppress(*_NO_SUCH_FILE, ValueError):
        record = json.loads(storage.read("run.json"))
        if isinstance(record, dict) and isinstance(record.get("identity"), dict):
            return record
    return None


def has_finished_model(out: Path, record: dict[str, Any]) -> bool:
    """Whether the run with this folder and this run.json has finished, and its model is still there."""
    return "result" in record and (out / "model").is_dir()


def default_out(model_name: str) -> Path:
    """The folder of a run whose plan names none."""
    return Path("runs") / Path(model_name).name
