"""Prints the report of `meshwright plan` as tables."""

from collections import Counter
from typing import Any

from rich.console import Console
from rich.table import Table

_SHOWN_CANDIDATES = 10


def print_forecast(report: dict[str, Any]) -> None:
    """Print what `plan.forecast` has returned."""
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True, width=160)
    _print_heading(console, report)
    _print_parameters(console, report["parameters"])
    _print_memory_and_traffic(console, report)
    if report["idle_share"]:
        console.print(f"\nThe pipeline's devices wait for {report['idle_share']:.0%} of a step.")
    if candidates := report.get("candidates"):
        _print_candidates(console, candidates)
    if report["batch_size"] < report["batch_shards"]:
        console.print(
            f"\nOnly {report['batch_size']} of {report['batch_shards']} batch shards get a row. Raise data.batch_size."
        )
    _print_verdict(console, report)
    if compiled := report.get("compiled"):
        console.print("", _describe_compiled(compiled, report["bytes_per_device"]["total"]), sep="\n")


def _print_heading(console: Console, report: dict[str, Any]) -> None:
    settings = report["settings"]
    hardware = f"{report['devices']} x {report['hardware']}"
    console.print(f"{report['model']} on {report['framework']}, {hardware}, mesh {settings['mesh']}")
    console.print(
        f"{report['batch_size']} rows of {report['seq_len']} tokens in a step, {settings['data.micro_batch_size']} on "
        f"a device at a time, remat {settings['model.remat']}\n"
    )


def _print_parameters(console: Console, parameters: list[dict[str, Any]]) -> None:
    rows = []
    notes = {}
    for parameter in parameters:
        name = parameter["name"]
        shape = " x ".join(map(str, parameter["shape"]))
        size = _format_bytes(parameter["bytes_per_device"])
        rows.append((name, parameter["count"], shape, parameter["dtype"], parameter["split"], size))
        if parameter["note"]:
            module = name.rpartition(".")[0]
            layer = module.partition(".lora_")[0]
            notes[layer] = parameter["note"]
    console.print(_table(["Parameter", "count>", "shape", "dtype", "split", "per device>"], rows))
    for layer, note in notes.items():
        console.print(f"{layer} is {note}.")


def _print_memory_and_traffic(console: Console, report: dict[str, Any]) -> None:
    memory = [(use, _format_bytes(count)) for use, count in report["bytes_per_device"].items()]
    if report["offloaded_bytes"]:
        memory.append(("offloaded to the host", _format_bytes(report["offloaded_bytes"])))
    console.print("", _table(["Memory", "per device>"], memory))
    if traffic := [(axis, _format_bytes(count)) for axis, count in report["traffic_bytes"].items()]:
        console.print("", _table(["Traffic", "sent per device and step>"], traffic))


def _print_candidates(console: Console, candidates: list[dict[str, Any]]) -> None:
    rows = []
    for candidate in candidates[:_SHOWN_CANDIDATES]:
        memory = _format_bytes(candidate["bytes_per_device"]["total"])
        relative_time = candidate["seconds"] / candidates[0]["seconds"]
        rows.append((*candidate["settings"].values(), memory, f"{relative_time:.2f}"))
    console.print(f"\n{len(candidates)} setting(s) fit. The fastest, by estimate:")
    console.print(_table(["mesh", "zero>", "micro-batch>", "remat", "memory>", "time>"], rows))


def _print_verdict(console: Console, report: dict[str, Any]) -> None:
    candidates = report.get("candidates")  # None without --search.
    if report["fits"]:
        verdict = "It fits"
        advice = None
    elif candidates is None:
        verdict = "It does not fit"
        advice = "Try --search."
    else:
        verdict = "Nothing fits. The smallest needs"
        advice = "Use more devices, a shorter data.seq_len, or [lora] and [quant]."
    if candidates:
        advice = "To use it: " + " ".join(f"--set {key}={value}" for key, value in report["settings"].items())
    needed = _format_bytes(report["bytes_per_device"]["total"])
    console.print(f"\n{verdict}: {needed} of {_format_bytes(report['memory_bytes'])}.")
    if advice:
        console.print(advice)


def _describe_compiled(compiled: dict[str, Any], planned_bytes: int) -> str:
    if not compiled["fits"]:
        return f"The compiler finds that it does not fit: {compiled['problem']}"
    peak = compiled["bytes_per_device"]
    lines = [
        f"The compiler needs {_format_bytes(peak['total'])}: {_format_bytes(peak['state'])} of state and "
        f"{_format_bytes(peak['temporaries'])} of temporaries. "
        f"The planner's {_format_bytes(planned_bytes)} is {planned_bytes / peak['total']:.2f} x that.",
        f"Kernels in the step: {', '.join(compiled['kernels']) or 'none'}.",
    ]
    transfers = Counter(f"{transfer['kind']} in {transfer['dtype']}" for transfer in compiled["between_slices"])
    if transfers:
        counted = ", ".join(f"{count} x {transfer}" for transfer, count in transfers.items())
        lines.append(f"Transfers between slices in its code: {counted}.")
    return "\n".join(lines)


def _table(headings: list[str], rows: list[Any]) -> Table:
    """A column whose heading ends in > is aligned to the right."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading.rstrip(">"), justify="right" if heading.endswith(">") else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(str, row))
    return table


def _format_bytes(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:,.1f} GB"
    if count >= 1e6:
        return f"{count / 1e6:,.1f} MB"
    return f"{count / 1e3:,.1f} kB"
