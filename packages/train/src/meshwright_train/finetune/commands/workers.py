"""Runs a command's work in every process of the run."""

import hashlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from meshwright import Plan, Run, UsageError, launch, start
from meshwright.cli import logging_to_stderr
from meshwright.files.text import read_text
from meshwright.installing import needs_package
from meshwright.modules import backend
from meshwright.runtime.heartbeats import is_supervised
from meshwright.world import World, detect
from meshwright_layers import Pretrained
from meshwright_train.finetune.allocator import keep_freed_memory
from meshwright_train.finetune.commands import quieten_libraries
from meshwright_train.finetune.data import streams
from meshwright_train.finetune.data.options import is_template
from meshwright_train.finetune.engine import global_settings
from meshwright_train.finetune.job import origin_of, reader_of

Work = Callable[..., dict[str, Any]]
# Seconds after which a process says that it waits for the others.
_PATIENCE = 30.0
_SIGN = b"Meshwright removes this file when its workers have ended.\n"
_log = logging.getLogger("meshwright.train")

dry_run_flag = click.option("--dry-run", is_flag=True, help="Print the script that SLURM would get, and do nothing.")


def on_workers(
    work: Work, plan: Plan, *data_keys: str, dry_run: bool = False, arguments: tuple[Any, ...] = ()
) -> dict[str, Any] | None:
    """Rank 0's `work(plan, run, *arguments)`. None after a dry run, and in the other processes of a launcher."""
    quieten_libraries()
    plan, executor = plan.replace({"framework": plan.choose_framework()}), plan.section("executor")
    digests: dict[str, tuple[str, str | None]] = {}
    is_launched = (world := detect()) is not None and world.size > 1 and world.is_launched
    piped = _piped(plan, data_keys)
    if not is_launched:
        plan = _with_piped_template(plan)
    if is_remote := executor is not None and executor.is_remote and not is_launched:
        if piped:
            path, key = next(iter(piped.items()))
            raise UsageError(
                f"{path} is a stream that only this process can read, and the workers of {executor.name} run "
                f"elsewhere. Save it to a file or a URL, and give that as data.{key}."
            )
        digests = _digests(plan, data_keys)
        if getattr(executor, "offline", False):
            if not dry_run:
                Pretrained.download(plan)
            plan = plan.replace({"model.offline": True, "model.token": None})
    if not dry_run:
        with ExitStack() as stack:
            sign = stack.enter_context(_sign_beside(plan.out if "train" in data_keys and is_remote else None))
            copies = {
                path: None if is_launched else stack.enter_context(streams.copied(streams.chunks_of(path)))
                for path in piped
            }
            return next(filter(None, launch(_in_worker, plan, work, digests, sign, copies, *arguments)), None)
    if click.get_current_context().params["as_json"]:
        raise UsageError("--dry-run prints a script, and no JSON. Remove --json.")
    if executor is None:
        raise UsageError(needs_package("--dry-run", "cluster"))
    click.echo(executor.script(_in_worker, plan, work, digests, None, {}), nl=False)
    return None


def _in_worker(
    plan: Plan,
    work: Work,
    digests: dict[str, tuple[str, str | None]],
    sign: str | None,
    copies: dict[Path, streams.Copy | None],
    *arguments: Any,
) -> dict[str, Any] | None:
    with ExitStack() as stack:
        if (world := detect()) is not None and (world.size > 1 or is_supervised()):
            quieten_libraries()
            stack.enter_context(logging_to_stderr(logging.ERROR if world.rank else logging.INFO))
            stack.enter_context(_printing_to_stderr())
        _check_data(plan, digests, world.rank if world else 0)
        stack.enter_context(global_settings(plan))
        with _saying_who_is_awaited(world):
            run = stack.enter_context(start(plan))
        if backend(run.framework).kind_of(run.device) == "cpu":
            keep_freed_memory()
        if run.size > 1:  # On TPUs, JAX numbers the processes itself.
            logging.getLogger("meshwright").setLevel(logging.ERROR if run.rank else logging.INFO)
        if sign is not None and is_supervised() and not Path(sign).exists():
            message = "The workers see another %s than the command does. Unless all hosts share it, a lost one takes "
            _log.warning(message + "the run with it. Give --out as a URL, or on a shared disk.", plan.out)
        stack.enter_context(_serving(copies, run))
        result = work(plan, run, *arguments)
        return None if run.rank else result


def _piped(plan: Plan, data_keys: tuple[str, ...]) -> dict[Path, str]:
    """The streams among the data, each with its key in the plan."""
    keys = filter(None, (origin_of(plan, key) for key in data_keys))
    places = {source.path: key for key in keys for source in plan.data.sources(key)}
    return {place: key for place, key in places.items() if isinstance(place, Path) and streams.is_stream(place)}


def _with_piped_template(plan: Plan) -> Plan:
    """The plan can hold a template's text."""
    setting = plan.data.chat_template
    if setting is None or is_template(setting) or not streams.is_stream(Path(setting)):
        return plan
    if not is_template(text := read_text(Path(setting))):
        raise UsageError(f"data.chat_template names {setting}, which holds no Jinja template.")
    return plan.replace({"data.chat_template": text})


@contextmanager
def _serving(copies: dict[Path, streams.Copy | None], run: Run) -> Iterator[None]:
    """Under a launcher no parent has made the copies, so rank 0 reads for all."""
    with ExitStack() as stack:
        made = {
            path: copy or stack.enter_context(streams.copied(streams.first_ranks_chunks(path, run)))
            for path, copy in copies.items()
        }
        with streams.serving(made):
            yield


@contextmanager
def _saying_who_is_awaited(world: World | None) -> Iterator[None]:
    """A launcher's variables may promise processes that were never started."""
    if world is None or world.size == 1 or is_supervised():
        yield
        return
    message = (
        "Rank %d still waits for the others of the %d processes that the launcher's variables name. "
        "Each must run this command, and reach %s."
    )
    timer = threading.Timer(_PATIENCE, _log.error, (message, world.rank, world.size, world.address))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def _sign_beside(out: Path | str | None) -> Iterator[str | None]:
    """A file by which workers can tell that they see this host's folder."""
    if not isinstance(out, Path):
        yield None
        return
    sign = out.parent / f".{out.name}.seen"
    with suppress(OSError):
        sign.parent.mkdir(parents=True, exist_ok=True)
        with sign.open("xb") as file:
            file.write(_SIGN)
    try:
        yield str(sign)
    finally:
        with suppress(OSError):
            if sign.read_bytes() == _SIGN:
                sign.unlink()


def _digests(plan: Plan, data_keys: tuple[str, ...]) -> dict[str, tuple[str, str | None]]:
    """Each data file of this host, with its key in the plan. At a URL all read the same one."""
    found: dict[str, tuple[str, str | None]] = {}
    for key in filter(None, (origin_of(plan, key) for key in data_keys)):
        for source in plan.data.sources(key):
            if isinstance(source.path, Path):
                with suppress(UsageError):  # It may be on the workers' hosts alone.
                    found |= {file.name: (key, _digest(file.name)) for file in reader_of(plan, key, source).files}
    return found


def _digest(path: str) -> str | None:
    with suppress(OSError), Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None


def _check_data(plan: Plan, digests: dict[str, tuple[str, str | None]], rank: int) -> None:
    for path, (key, wanted) in digests.items():
        if wanted is not None and (found := _digest(path)) != wanted:
            fault = f"Worker {rank}'s {path} differs from the one here" if found else f"Worker {rank} has no {path}"
            raise UsageError(f"{fault}. Give every host the same file, or set data.{key} to a URL.")


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """gloo and NCCL greet on standard output, which is kept for the result."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
