"""SLURM's short forms for lists of hosts and of task counts."""

import itertools
import re

from meshwright import UsageError


def expand_hosts(text: str) -> list[str]:
    """
    >>> expand_hosts("a,n[01-02,07]")
    ['a', 'n01', 'n02', 'n07']
    """
    name = r"(?:[^,\[\]]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"
    if not re.fullmatch(rf"{name}(,{name})*", text):
        raise UsageError(
            f"SLURM's list of hosts, {text!r}, cannot be read. Set MASTER_ADDR, RANK and WORLD_SIZE instead."
        )
    hosts = []
    for item in re.findall(name, text):
        parts = [_numbers(part) if i % 2 else [part] for i, part in enumerate(re.split(r"[\[\]]", item))]
        hosts += ["".join(combination) for combination in itertools.product(*parts)]
    return hosts


def expand_counts(text: str) -> list[int]:
    """
    >>> expand_counts("2(x3),1")
    [2, 2, 2, 1]
    """
    counts = []
    for item in text.split(","):
        if not (match := re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", item)):
            raise UsageError(
                f"SLURM's task counts, {text!r}, cannot be read. Set MASTER_ADDR, RANK and WORLD_SIZE instead."
            )
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _numbers(ranges: str) -> list[str]:
    bounds = [item.split("-") for item in ranges.split(",")]
    return [str(i).zfill(len(pair[0])) for pair in bounds for i in range(int(pair[0]), int(pair[-1]) + 1)]
