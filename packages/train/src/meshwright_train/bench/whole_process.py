"""Times a new Python process from its start to its end, as its user waits for it."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from meshwright import MeshwrightError

_POLL_SECONDS = 0.02
# To list a process's children takes longer than to read their sizes.
_POLLS_PER_LISTING = 25


class Finished(NamedTuple):
    """A process that has ended well.

    Attributes:
        seconds: From its start to its end.
        peak_bytes: The largest sum of its resident size and its children's.
        seconds_to_marker: Until it had printed the marker. None if it never did.
        stdout: What it printed there.
    """

    seconds: float
    peak_bytes: int
    seconds_to_marker: float | None
    stdout: str


def run_python(
    arguments: list[str], scratch: Path, environment: Mapping[str, str] | None = None, marker: str | None = None
) -> Finished:
    """Run Python with these arguments, and with `scratch` as the cache of Meshwright and of `datasets`."""
    scratch.mkdir(parents=True, exist_ok=True)
    caches = {"MESHWRIGHT_CACHE": str(scratch), "HF_DATASETS_CACHE": str(scratch / "datasets")}
    variables = os.environ | caches | {"HF_UPDATE_DOWNLOAD_COUNTS": "0", **(environment or {})}
    stdout_file = scratch / "stdout"
    stderr_file = scratch / "stderr"
    peak_bytes = 0
    seconds_to_marker = None
    with stdout_file.open("wb") as stdout, stderr_file.open("wb") as stderr:
        start = time.perf_counter()
        with psutil.Popen([sys.executable, *arguments], env=variables, stdout=stdout, stderr=stderr) as process:
            polls = 0
            tree: list[Any] = [process]
            while process.poll() is None:
                with suppress(psutil.Error):
                    if polls % _POLLS_PER_LISTING == 0:
                        tree[1:] = process.children(recursive=True)
                    peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in tree))
                if marker and seconds_to_marker is None and marker.encode() in stderr_file.read_bytes():
                    seconds_to_marker = time.perf_counter() - start
                polls += 1
                time.sleep(_POLL_SECONDS)
        seconds = time.perf_counter() - start
    if process.returncode:
        log = stderr_file.read_text(encoding="utf-8", errors="replace")[-3000:]
        raise MeshwrightError(f"A process failed with status {process.returncode}:\n{log}")
    return Finished(seconds, peak_bytes, seconds_to_marker, stdout_file.read_text(encoding="utf-8", errors="replace"))
