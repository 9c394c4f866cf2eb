"""GPU profiles: where a step's time goes, by kernel."""

from collections import Counter
from collections.abc import Iterable
from typing import Any


def totals_by_kernel(events: Iterable[tuple[str, float]]) -> list[dict[str, Any]]:
    """From each launch's name and seconds, each kernel's launches and seconds, the longest first."""
    launches = Counter[str]()
    seconds: dict[str, float] = {}
    for name, duration in events:
        launches[name] += 1
        seconds[name] = seconds.get(name, 0.0) + duration
    ranked = sorted(seconds, key=lambda name: seconds[name], reverse=True)
    return [{"name": name, "launches": launches[name], "seconds": seconds[name]} for name in ranked]


def format_profile(kernels: list[dict[str, Any]], shown: int = 20) -> str:
    """The sum over what `totals_by_kernel` gave, and a line for each of the first `shown` kernels."""
    launches = sum(kernel["launches"] for kernel in kernels)
    seconds = sum(kernel["seconds"] for kernel in kernels)
    rows = [{"name": "all kernels", "launches": launches, "seconds": seconds}, *kernels[:shown]]
    return "\n".join(f"{row['seconds'] * 1000:9.2f} ms {row['launches']:6} x  {row['name'][:95]}" for row in rows)
