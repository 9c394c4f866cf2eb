"""What `meshwright plan` has found, as tables for people."""

from collections import Counter
from typing import Any

from rich.console import Console
from rich.table import Table

_SHOWN = 10


def print_forecast(found: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True, width=160)
    settings = found["settings"]
    memory = found["bytes_per_device"]
    console.print(
        f"{found['model']} on {found['framework']}, {found['devices']} x {found['hardware']}, mesh {settings['mesh']}"
    )
    console.print(
        f"{found['batch_size']} rows of {found['seq_len']} tokens in a step, {settings['data.micro_batch_size']} on a "
        f"device at a time, remat {settings['model.remat']}\n"
    )
    splits = [
        (
            item["name"],
            item["count"],
            " x ".join(map(str, item["shape"])),
            item["dtype"],
            item["split"],
            _size(item["bytes_per_device"]),
        )
        for item in found["parameters"]
    ]
    console.print(_table(["Parameter", "count>", "shape", "dtype", "split", "per device>"], splits))
    for name, note in {
        item["name"].rpartition(".")[0].partition(".lora_")[0]: item["note"]
        for item in found["parameters"]
        if item["note"]
    }.items():
        console.print(f"{name} is {note}.")
    kinds = [*memory.items(), *[("offloaded to the host", found["offloaded_bytes"])] * bool(found["offloaded_bytes"])]
    console.print("", _table(["Memory", "per device>"], [(kind, _size(count)) for kind, count in kinds]))
    if found["traffic_bytes"]:
        console.print(
            "",
            _table(
                ["Traffic", "sent per device and step>"],
                [(axis, _size(n)) for axis, n in found["traffic_bytes"].items()],
            ),
        )
    if candidates := found.get("candidates"):
        rows = [
            (
                *item["settings"].values(),
                _size(item["bytes_per_device"]["total"]),
                f"{item['seconds'] / candidates[0]['seconds']:.2f}",
            )
            for item in candidates[:_SHOWN]
        ]
        console.print(f"\n{len(candidates)} setting(s) fit. The fastest, by estimate:")
        console.print(_table(["mesh", "zero>", "micro-batch>", "remat", "memory>", "time>"], rows))
    if found["batch_size"] < found["batch_shards"]:
        console.print(
            f"\nOnly {found['batch_size']} of {found['batch_shards']} batch shards get a row. Raise data.batch_size."
        )
    verdict = (
        "It fits"
        if found["fits"]
        else "Nothing fits. The smallest needs"
        if candidates is not None
        else "It does not fit"
    )
    console.print(f"\n{verdict}: {_size(memory['total'])} of {_size(found['memory_bytes'])}.")
    if candidates:
        console.print("To use it: " + " ".join(f"--set {key}={value}" for key, value in settings.items()))
    elif not found["fits"]:
        console.print(
            "Try --search."
            if candidates is None
            else "Use more devices, a shorter data.seq_len, or [lora] and [quant]."
        )
    if compiled := found.get("compiled"):
        console.print("", _compiled(compiled, memory["total"]), sep="\n")


def _compiled(compiled: dict[str, Any], planned: int) -> str:
    if not compiled["fits"]:
        return f"The compiler finds that it does not fit: {compiled['problem']}"
    peak = compiled["bytes_per_device"]
    kinds = Counter(f"{each['kind']} in {each['dtype']}" for each in compiled["between_slices"])
    crossing = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    return (
        f"The compiler needs {_size(peak['total'])}: {_size(peak['state'])} of state and {_size(peak['temporaries'])} "
        f"of temporaries. The planner's {_size(planned)} is {planned / peak['total']:.2f} x that.\n"
        f"Kernels in the step: {', '.join(compiled['kernels']) or 'none'}."
        + f"\nTransfers between slices in its code: {crossing}."
        * bool(kinds)
    )


def _table(headings: list[str], rows: list[Any]) -> Table:
    """A heading that ends in > is of numbers."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading.rstrip(">"), justify="right" if heading.endswith(">") else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(str, row))
    return table


def _size(count: float) -> str:
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if count >= pair[0]), (1e3, "kB"))
    return f"{count / unit:,.1f} {name}"
