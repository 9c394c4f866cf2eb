"""The records of what `cluster up` has started, on the host that ran it and on each node."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshwright import MeshwrightError
from meshwright.files.atomic import atomic_file


def clusters_folder() -> Path:
    """It has a folder for each cluster, by name."""
    state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(state_home, "meshwright", "clusters")


def write(file: Path, values: dict[str, Any]) -> None:
    """Write a record atomically. It holds the cluster's token, so at no moment can another user read it."""
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    with atomic_file(file) as scratch:
        scratch.touch(0o600)
        scratch.write_text(json.dumps(values, indent=1))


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
    """Remove a record with its log, and its folder if nothing else is there."""
    file.unlink(missing_ok=True)
    file.with_suffix(".log").unlink(missing_ok=True)
    with suppress(OSError):
        file.parent.rmdir()


def find_cluster(name_or_address: str) -> tuple[str, str | None]:
    """The address and token of a cluster that has a node here. Any other address comes back with no token."""
    for file in sorted(clusters_folder().glob("*/node-*.json")):
        node = read(file)
        if node is not None and name_or_address in (file.parent.name, node["head"]):
            return node["head"], node["token"]
    return name_or_address, None
