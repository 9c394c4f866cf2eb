"""`meshwright plugins`: what is installed, and whether it can run here."""

import json
from typing import Any

import click

from meshwright.descriptions import Kernel
from meshwright.errors import PluginError, summary
from meshwright.registry import Entry, Plugin, registry


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON value, and nothing else.")
def plugins(as_json: bool) -> None:
    """List the installed plugins, what they provide, and why anything cannot run here."""
    described = [_describe(plugin) for plugin in registry().plugins]
    if as_json:
        click.echo(json.dumps(described, indent=2))
        return
    for plugin in described:
        _print_plugin(plugin)


def _print_plugin(plugin: dict[str, Any]) -> None:
    click.secho(f"{plugin['name']}  ({plugin['package']} {plugin['version']})", bold=True)
    if plugin["error"]:
        click.secho(f"  cannot run: {plugin['error']}", fg="red")
    # Items of one kind and status share a line, and so do the ops of one kernel.
    lines: dict[tuple[str, str, str | None], list[str]] = {}
    for item in plugin["provides"]:
        label = f"{item['name']} ({', '.join(item['frameworks'])}): " if "op" in item else ""
        lines.setdefault((item["kind"], label, item["reason"]), []).append(item.get("op", item["name"]))
    for (kind, label, reason), names in lines.items():
        status = click.style("no ", fg="red") if reason else click.style("ok ", fg="green")
        click.echo(f"  {status} {kind:<11} {label}{', '.join(names)}")
        if reason:
            click.echo(" " * 18 + reason)


def _describe(plugin: Plugin) -> dict[str, Any]:
    provides = []
    for kind, descriptions in plugin.provides.items():
        for description in descriptions:
            reason = _why_unavailable(kind, Entry(plugin, description))
            item = {"kind": kind, "name": description.name, "available": reason is None, "reason": reason}
            if isinstance(description, Kernel):
                item |= {"op": description.op, "frameworks": description.frameworks}
            provides.append(item)
    error = summary(plugin.error) if plugin.error else None
    return {
        "name": plugin.name,
        "package": plugin.package,
        "version": plugin.version,
        "error": error,
        "provides": provides,
    }


def _why_unavailable(kind: str, entry: Entry) -> str | None:
    try:
        reason: str | None = registry().unique(kind, entry).description.obstacle()
    except PluginError as clash:
        return str(clash)
    except Exception as error:
        return f"its own check failed: {summary(error)}"
    return reason
