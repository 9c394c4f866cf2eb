"""Host memory: how much this process has used, and how much more it could allocate."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

__all__ = ["peak_resident_bytes"]


class _CgroupFiles(NamedTuple):
    mount: str
    limit: str
    usage: str
    #: The line of memory.stat that counts the file pages that can be dropped.
    droppable: str


# Linux's cgroups v2 and v1, by the controllers that /proc/self/cgroup names.
_CGROUPS = {
    "": _CgroupFiles("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": _CgroupFiles(
        "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
    ),
}


def free_bytes(root: Path = Path("/")) -> int:
    """Free host memory, within the limits of a container, of a scheduler's job and of `ulimit`."""
    available = int(psutil.virtual_memory().available)
    return max(0, min([available, *_free_in_cgroups(root), *_free_in_rlimits()]))


def _free_in_rlimits() -> Iterator[int]:
    if not psutil.LINUX:
        return
    process = psutil.Process()
    memory = process.memory_info()
    for resource, used in ((psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data)):
        soft_limit, _ = process.rlimit(resource)
        if soft_limit != psutil.RLIM_INFINITY:
            yield soft_limit - used


def _free_in_cgroups(root: Path) -> Iterator[int]:
    """The free bytes of this process's cgroup, and of each of its ancestors that has a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in _CGROUPS:
            continue
        files = _CGROUPS[controllers]
        innermost = Path(path.lstrip("/"))
        for cgroup in (innermost, *innermost.parents):
            folder = root / files.mount / cgroup
            limit = _read(folder / files.limit).strip()
            if limit.isdigit():
                match = re.search(rf"^{files.droppable} (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
                droppable = int(match[1]) if match else 0
                used = int(_read(folder / files.usage) or 0)
                yield int(limit) - used + droppable


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8")
    except OSError:
        return ""


def peak_resident_bytes() -> int:
    """Peak resident memory (RSS) of this process, in bytes."""
    import resource  # Not every system has it.

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
