"""Parses SLURM's compressed lists of hosts and of task counts."""

import itertools
import re

from meshwright import UsageError

# Text with any number of bracketed ranges, such as `rack[1-2]node[01-04,07]`.
_HOST_PATTERN = r"(?:[^,\[\]]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"


def expand_hosts(text: str) -> list[str]:
    """Expand a node list, such as SLURM_JOB_NODELIST.

    >>> expand_hosts("a,n[01-02,07]")
    ['a', 'n01', 'n02', 'n07']
    """
    if not re.fullmatch(rf"{_HOST_PATTERN}(,{_HOST_PATTERN})*", text):
        raise UsageError(
            f"SLURM's list of hosts, {text!r}, cannot be read. Set MASTER_ADDR, RANK and WORLD_SIZE instead."
        )
    hosts = []
    for item in re.findall(_HOST_PATTERN, text):
        segments = re.split(r"[\[\]]", item)  # Plain text and ranges alternate.
        choices = [_expand_ranges(segment) if i % 2 else [segment] for i, segment in enumerate(segments)]
        hosts += ["".join(combination) for combination in itertools.product(*choices)]
    return hosts


def expand_counts(text: str) -> list[int]:
    """Expand a list of counts by node, such as SLURM_STEP_TASKS_PER_NODE.

    >>> expand_counts("2(x3),1")
    [2, 2, 2, 1]
    """
    counts = []
    for item in text.split(","):
        if not (match := re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", item)):
            raise UsageError(
                f"SLURM's task counts, {text!r}, cannot be read. Set MASTER_ADDR, RANK and WORLD_SIZE instead."
            )
        count, repeats = match.groups()
        counts += [int(count)] * int(repeats or 1)
    return counts


def _expand_ranges(ranges: str) -> list[str]:
    """Each number is padded with zeros to the width of its range's first."""
    numbers = []
    for item in ranges.split(","):
        first, _, last = item.partition("-")
        numbers += [str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1)]
    return numbers
