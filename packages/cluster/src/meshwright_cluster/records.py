"""What `cluster up` has started, on the host that ran it and on each node. Only the user can read it."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshwright import MeshwrightError


def folder_of(name: str) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "meshwright", "clusters", name)


def write(file: Path, values: dict[str, Any]) -> None:
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    scratch = file.with_suffix(".tmp")
    with open(scratch, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        json.dump(values, stream, indent=1)
    scratch.replace(file)


def read(file: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise MeshwrightError(
            f"{file} cannot be read ({error}). Stop that cluster by hand, and remove the file."
        ) from None


def remove(file: Path) -> None:
    """With its log, and with the folder if it was the last."""
    for each in (file, file.with_suffix(".log")):
        each.unlink(missing_ok=True)
    with suppress(OSError):
        file.parent.rmdir()


def find_cluster(address: str) -> tuple[str, str | None]:
    """The address and token of a cluster that has a node here, given its name or address. Others stay as they are."""
    for file in sorted(folder_of("").glob("*/node-*.json")):
        if (node := read(file)) is not None and address in (file.parent.name, node["head"]):
            return node["head"], node["token"]
    return address, None
