"""Kernel benchmarks, for `bench kernels`: kernels are checked, and timed beside baselines and the device's roofline."""

import json
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Any, NamedTuple

import click

from meshwright.errors import MeshwrightError, summary
from meshwright.testing.cases import KernelCase, kernel_cases
from meshwright.testing.kernels import check_kernel

__all__ = ["Workload", "check_ops", "print_report", "print_times", "time_workloads"]

Work = Callable[[], Any]


class Workload(NamedTuple):
    """One piece of work to time.

    Attributes:
        name: Its label in the report.
        ours: Does the work with our kernel.
        baselines: By name, other ways to do the same work, to compare with.
        operations: The fewest floating-point operations that it needs.
        bytes: The fewest bytes that it must read and write.
    """

    name: str
    ours: Work
    baselines: dict[str, Work]
    operations: float = 0
    bytes: float = 0


def check_ops(
    ops: Sequence[str], kernel: str, framework: str, serves: Callable[[KernelCase], bool] | None = None
) -> dict[str, Any]:
    """Check a kernel in bf16 on the shared cases of several ops, and go on after a failure.

    Args:
        ops: The ops' names.
        kernel: The kernel's name.
        framework: "torch" or "jax".
        serves: Says which cases to run. By default, all.

    Returns:
        For the report, the number of cases that were `checked`, and a line for each of the `failures`.
    """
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


def time_workloads(
    workloads: Iterable[Workload], ceilings: dict[str, float], seconds: Callable[[Work], float], rounds: int = 1
) -> dict[str, Any]:
    """Time our kernel and its baselines on each workload.

    Args:
        workloads: What to time.
        ceilings: The device's roofline: the most `operations` and `bytes` in a second.
        seconds: Times one piece of work.
        rounds: How often each is timed, in turns. Times and ratios are the medians of the rounds'.

    Returns:
        For the report, the `ceilings`, the `results`, and `notes` on baselines that did not run.
    """
    results = []
    notes = []
    for workload in workloads:
        click.echo(f"Timing {workload.name}", err=True)
        times: list[float] = []
        speedups: dict[str, list[float]] = {name: [] for name in workload.baselines}
        for _ in range(rounds):
            times.append(seconds(workload.ours))
            for name in list(speedups):
                try:
                    speedups[name].append(seconds(workload.baselines[name]) / times[-1])
                except (RuntimeError, ValueError) as error:
                    notes.append(f"{name} did not run {workload.name} ({summary(error)}).")
                    del speedups[name]
        ours = median(times)
        ratios = {name: median(values) for name, values in speedups.items()}
        roofline = max(workload.operations / ceilings["operations"], workload.bytes / ceilings["bytes"])
        results.append({"name": workload.name, "seconds": ours, "share_of_ceiling": roofline / ours, "ratios": ratios})
    return {"ceilings": ceilings, "results": results, "notes": notes}


def print_times(report: dict[str, Any]) -> None:
    """Print a benchmark's times as a table.

    Args:
        report: The results of `check_ops` and `time_workloads`, with the `device`'s name and perhaps a `dtype`.
    """
    gigaflops = report["ceilings"]["operations"] / 1e9
    gigabytes = report["ceilings"]["bytes"] / 1e9
    dtype = report.get("dtype", "bf16")
    click.echo(f"{report['device']}: {gigaflops:,.0f} GFLOP/s in {dtype}, memory at {gigabytes:,.0f} GB/s")
    click.echo(f"{report['checked']} cases equal the reference.\n")
    click.echo(f"{'':<52}{'µs':>9}{'ceiling':>9}  speed over the peers'")
    for row in report["results"]:
        speedups = ", ".join(f"{ratio:.2f} x {name}" for name, ratio in row["ratios"].items())
        click.echo(f"{row['name']:<52}{1e6 * row['seconds']:9,.1f}{row['share_of_ceiling']:9.0%}  {speedups}")
    for note in report["notes"]:
        click.echo(note)


def print_report(report: dict[str, Any], as_json: bool, print_text: Callable[[dict[str, Any]], None]) -> None:
    """Print a benchmark's whole report, and then raise its failures as an error.

    Args:
        report: JSON values, with the libraries' `versions` and the `failures`.
        as_json: Print it as one JSON value.
        print_text: Prints it otherwise, as `print_times` does.
    """
    if as_json:
        click.echo(json.dumps(report))
    else:
        click.echo(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
        print_text(report)
    if report["failures"]:
        raise MeshwrightError("\n".join(["These failed:", *report["failures"]]))
