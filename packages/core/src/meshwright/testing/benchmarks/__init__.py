"""For `bench kernels`: kernels are checked, and timed beside their peers and the device's ceilings."""

import json
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Any, NamedTuple

import click

from meshwright.errors import MeshwrightError, summary
from meshwright.testing.cases import KernelCase, kernel_cases
from meshwright.testing.kernels import check_kernel

__all__ = ["Workload", "check_all", "print_times", "race", "show"]

Work = Callable[[], Any]


class Workload(NamedTuple):
    """`operations` and `bytes` are the least that it needs."""

    name: str
    ours: Work
    peers: dict[str, Work]
    operations: float = 0
    bytes: float = 0


def check_all(
    ops: Sequence[str], kernel: str, framework: str, serves: Callable[[KernelCase], bool] | None = None
) -> dict[str, Any]:
    checked = 0
    failures = []
    for op in ops:
        click.echo(f"Checking {op}", err=True)
        for case in filter(serves, kernel_cases(op)):
            try:
                check_kernel(case, kernel, framework, "bfloat16")
                checked += 1
            except Exception as error:
                failures.append(f"{case}: {summary(error)}")
    return {"checked": checked, "failures": failures}


def race(
    workloads: Iterable[Workload], ceilings: dict[str, float], seconds: Callable[[Work], float], rounds: int = 1
) -> dict[str, Any]:
    """`ceilings` has the most `operations` and `bytes` in a second. A ratio is the median of those of the rounds."""
    results = []
    notes = []
    for workload in workloads:
        click.echo(f"Timing {workload.name}", err=True)
        times = list[float]()
        found = {name: list[float]() for name in workload.peers}
        for _ in range(rounds):
            times.append(seconds(workload.ours))
            for name in list(found):
                try:
                    found[name].append(seconds(workload.peers[name]) / times[-1])
                except (RuntimeError, ValueError) as error:
                    notes.append(f"{name} did not run {workload.name} ({summary(error)}).")
                    del found[name]
        ours = median(times)
        ratios = {name: median(each) for name, each in found.items()}
        least = max(workload.operations / ceilings["operations"], workload.bytes / ceilings["bytes"])
        results.append({"name": workload.name, "seconds": ours, "share_of_ceiling": least / ours, "ratios": ratios})
    return {"ceilings": ceilings, "results": results, "notes": notes}


def print_times(report: dict[str, Any]) -> None:
    products = report["ceilings"]["operations"] / 1e9
    copies = report["ceilings"]["bytes"] / 1e9
    click.echo(
        f"{report['device']}: {products:,.0f} GFLOP/s in {report.get('dtype', 'bf16')}, memory at {copies:,.0f} GB/s"
    )
    click.echo(f"{report['checked']} cases equal the reference.\n")
    click.echo(f"{'':<52}{'µs':>9}{'ceiling':>9}  speed over the peers'")
    for row in report["results"]:
        peers = ", ".join(f"{ratio:.2f} x {name}" for name, ratio in row["ratios"].items())
        click.echo(f"{row['name']:<52}{1e6 * row['seconds']:9,.1f}{row['share_of_ceiling']:9.0%}  {peers}")
    for note in report["notes"]:
        click.echo(note)


def show(report: dict[str, Any], as_json: bool, print_it: Callable[[dict[str, Any]], None]) -> None:
    """The whole report first, and then its failures as an error."""
    if as_json:
        click.echo(json.dumps(report))
    else:
        click.echo(", ".join(map(" ".join, report["versions"].items())))
        print_it(report)
    if report["failures"]:
        raise MeshwrightError("\n".join(["These failed:", *report["failures"]]))
