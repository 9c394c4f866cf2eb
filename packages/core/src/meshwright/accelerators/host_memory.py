"""How much more memory this process could take on its host."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

__all__ = ["peak_resident_bytes"]

# By version of Linux's control groups: their folder, the files of the limit and of the use, and the count of file
# pages that can be dropped.
_VERSIONS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(root: Path = Path("/")) -> int:
    """The limits of a container, of a scheduler's job and of `ulimit` count."""
    return max(0, min([int(psutil.virtual_memory().available), *_room_in_groups(root), *_room_in_limits()]))


def _room_in_limits() -> Iterator[int]:
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            limit = process.rlimit(kind)[0]
            if limit != psutil.RLIM_INFINITY:
                yield limit - taken


def _room_in_groups(root: Path) -> Iterator[int]:
    """Of this process's group, and of each group around it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in _VERSIONS:
            continue
        mount, limit_file, use_file, droppable = _VERSIONS[controllers]
        own = Path(path.lstrip("/"))
        for folder in (root / mount / group for group in (own, *own.parents)):
            limit = _read(folder / limit_file).strip()
            if limit.isdigit():
                cached = re.search(rf"^{droppable} (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
                yield int(limit) - int(_read(folder / use_file) or 0) + (int(cached[1]) if cached else 0)


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8")
    except OSError:
        return ""


def peak_resident_bytes() -> int:
    """The most memory that this process has held."""
    import resource  # Not every system has it.

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
