"""`meshwright checkpoint list` and `verify`."""

import json
from contextlib import suppress
from typing import Any

import click

from meshwright import UsageError
from meshwright.cli.plan_flags import json_flag
from meshwright.interfaces import Storage
from meshwright_checkpoint.errors import DamageError
from meshwright_checkpoint.folder import Listing, survey
from meshwright_checkpoint.reading import Saved
from meshwright_checkpoint.storage import open_storage, reaching


@click.command("list")
@click.argument("run_dir")
@json_flag
def list_steps(run_dir: str, as_json: bool) -> None:
    """Show the steps of a run, or of a checkpoint folder or URL. It checks their manifests and their files' sizes."""
    storage, listings = _find(run_dir)
    _print([_describe(storage, listing, reads=False) for listing in listings], storage, as_json)


@click.command()
@click.argument("run_dir")
@click.option("--step", type=click.IntRange(0), help="Only this step.")
@json_flag
def verify(run_dir: str, step: int | None, as_json: bool) -> None:
    """Check every byte of a run's steps against its checksum. The exit status is 1 if any step is damaged."""
    storage, listings = _find(run_dir)
    listings = [listing for listing in listings if step in (None, listing.step)]
    if all(listing.is_unfinished for listing in listings):
        wanted = "finished step" if step is None else f"step {step}"
        raise UsageError(f"{storage.location} has no {wanted}. `meshwright checkpoint list` shows what it has.")
    steps = [_describe(storage, listing, reads=True) for listing in listings]
    _print(steps, storage, as_json)
    if problems := [step["problem"] for step in steps if step["status"] == "damaged"]:
        raise DamageError(f"{len(problems)} of {len(steps)} steps are damaged: {'; '.join(problems)}.")


def _find(run_dir: str) -> tuple[Storage, list[Listing]]:
    """A run's folder keeps its checkpoints in checkpoints/, or says in its plan where."""
    storage = open_storage(run_dir)
    if listings := survey(storage):
        return storage, listings
    plan: Any = None
    with reaching(storage), suppress(FileNotFoundError, ValueError):
        plan = json.loads(storage.read("plan.json"))
    elsewhere = (plan.get("checkpoint") or {}).get("folder") if isinstance(plan, dict) else None
    inner = open_storage(elsewhere or f"{storage.location}/checkpoints")
    if not (listings := survey(inner)) and plan is None:
        raise UsageError(f"{storage.location} holds no checkpoints. Name a run's --out folder, or a store's.")
    return inner, listings


def _describe(storage: Storage, listing: Listing, *, reads: bool) -> dict[str, Any]:
    step: dict[str, Any] = {"step": listing.step, "status": "unfinished", "bytes": sum(listing.sizes.values())}
    if listing.is_unfinished:
        return step
    try:
        saved = Saved(storage, listing)
        found = saved.manifest
        step |= {"time": found.time, "processes": len(found.processes), "mesh": found.mesh, "metrics": found.metrics}
        if reads:
            saved.verify()
    except DamageError as error:
        return step | {"status": "damaged", "problem": str(error)}
    return step | {"status": "verified" if reads else "committed"}


def _print(steps: list[dict[str, Any]], storage: Storage, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(steps))
        return
    click.echo(storage.location if steps else f"{storage.location} has no steps yet.")
    for step in steps:
        mesh = ",".join(f"{axis}:{size}" for axis, size in (step.get("mesh") or {}).items())
        metrics = [f"{name} {value:.5g}" for name, value in step.get("metrics", {}).items()]
        facts = "  ".join(filter(None, [step.get("time"), mesh, *metrics, step.get("problem")]))
        printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in facts)
        click.echo(
            f"step {step['step']:<8} {step['status']:<10} {step['bytes'] / 1e6:>10,.1f} MB  {printable}".rstrip()
        )
