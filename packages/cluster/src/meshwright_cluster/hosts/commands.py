"""`meshwright cluster up`, `down` and `status`."""

import json
import re
from pathlib import Path
from typing import Any

import click

from meshwright import MeshwrightError, UsageError
from meshwright.cli.plan_flags import json_flag
from meshwright_cluster.errors import ResourceError
from meshwright_cluster.hosts import inventory
from meshwright_cluster.hosts.cluster import Cluster


def _check_name(context: click.Context, parameter: click.Parameter, name: str) -> str:
    if not re.fullmatch(inventory.LABEL_PATTERN, name) or name in ("auto", "local"):
        raise UsageError(
            f"A cluster cannot be named {name!r}. Use up to 40 letters, digits and dashes, but not auto or local."
        )
    return name


_name_flag = click.option(
    "--name", default="default", show_default=True, callback=_check_name, help="The cluster's name."
)
_dry_run_flag = click.option("--dry-run", is_flag=True, help="Print the commands, and run none.")


@click.command()
@click.argument("file", metavar="[HOSTS.yaml]", required=False, type=Path)
@click.option(
    "--host",
    "names",
    multiple=True,
    help="A host's name for SSH; repeat it for each. The first is the head node. Default: this machine alone.",
)
@click.option("--slurm", is_flag=True, help="Take the nodes of the SLURM allocation that this runs in.")
@_name_flag
@click.option("--port", type=click.IntRange(1, 65535), default=6379, show_default=True, help="The head node's port.")
@click.option(
    "--wait", type=click.FloatRange(0), default=120, show_default=True, help="Seconds for the nodes to arrive."
)
@click.option("--user", help="The user name for SSH.")
@click.option("--ssh-port", type=int, help="The port of the hosts' SSH servers.")
@click.option("--identity", metavar="FILE", help="A private key for SSH.")
@click.option("--known-hosts", metavar="FILE", help="A file of SSH host keys. Default: SSH's own files.")
@click.option("--python", metavar="PATH", help="The hosts' Python, with Meshwright and Ray. Default: this one's path.")
@click.option(
    "--address", metavar="IP", help="A single host's IP address for Ray. Default: where SSH reaches it, or loopback."
)
@click.option("--cpus", type=int, help="The CPUs that each host offers. Default: all.")
@click.option("--gpus", type=int, help="The GPUs that each host must have.")
@click.option(
    "--tpu", metavar="TOPOLOGY", help="The hosts make up TPU slices of this topology, such as v5e:4x4, in their order."
)
@click.option("--slice", metavar="NAME", help="The label of a single TPU slice.")
@_dry_run_flag
@json_flag
def up(
    file: Path | None,
    names: tuple[str, ...],
    slurm: bool,
    name: str,
    port: int,
    wait: float,
    dry_run: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Start a Ray cluster, with token authentication, and check that every host's resources arrive.

    The flags from --user on are keys of the file's entries too, and are their defaults.
    """
    sources = [source for source in (file, names, slurm) if source]
    if len(sources) > 1:
        raise UsageError("The hosts come from a file, from --host or from --slurm. Give only one of those.")
    if flags["address"] is not None and len(names) > 1:
        raise UsageError("--address is one host's. List several hosts in a file, each with its address.")
    defaults = {key: value for key, value in flags.items() if value is not None}
    if file is not None:
        hosts = inventory.from_file(file, defaults)
    elif slurm:
        hosts = inventory.from_allocation(defaults)
    else:
        hosts = [inventory.make_host(defaults | {"host": host}) for host in names or [None]]
    cluster = Cluster(name, hosts, in_allocation=slurm)
    if dry_run:
        _print_commands(cluster.dry_run_lines("start", port, wait), as_json)
        return
    _print_nodes(cluster, cluster.up(port, wait), as_json)
    if not as_json:
        click.echo(f"On any of its hosts, train with: --set executor.name=ray --set executor.address={name}")


@click.command()
@_name_flag
@click.option("--forget", is_flag=True, help="Drop the cluster's record even if a host cannot be reached.")
@_dry_run_flag
def down(name: str, forget: bool, dry_run: bool) -> None:
    """Stop a Ray cluster: the processes that `up` started, and no others."""
    cluster = Cluster.load(name)
    if dry_run:
        _print_commands(cluster.dry_run_lines("stop"), as_json=False)
        return
    try:
        cluster.down()
    except MeshwrightError as error:
        if not forget:
            raise MeshwrightError(f"{error}\nTry again, or if that host is gone for good, add --forget.") from None
        click.echo(f"Warning: {error}", err=True)
        cluster.forget()
    click.echo(f"The cluster {name} is down.")


@click.command()
@_name_flag
@json_flag
def status(name: str, as_json: bool) -> None:
    """Show each host's resources. The exit status is 1 if any is missing."""
    cluster = Cluster.load(name)
    if cluster.head is None:
        raise MeshwrightError(f"The cluster {name} has not started. If `up` is not at work, take it down.")
    rows = cluster.status()
    _print_nodes(cluster, rows, as_json)
    if count := sum(row["problem"] is not None for row in rows):
        raise ResourceError(f"{count} of {len(rows)} hosts are not as expected.")


def _print_commands(lines: list[str], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps([line for line in lines if not line.startswith("#")]))
    else:
        click.echo("\n".join(lines))


def _print_nodes(cluster: Cluster, rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps({"name": cluster.name, "address": cluster.head, "nodes": rows}))
        return
    click.echo(f"The cluster {cluster.name} is at {cluster.head}")
    for row in rows:
        resources = [f"{amount:g} {name}" for name, amount in row["resources"].items()]
        tpu_slice = f"slice {row['slice']}" if row["slice"] else None
        details = filter(None, [row["address"], *resources, tpu_slice, row["problem"]])
        click.echo(f"  {row['host']}: {', '.join(details)}")
