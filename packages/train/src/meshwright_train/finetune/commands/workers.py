"""Runs a command's work in every process of the run: here, in an executor's workers, or under a launcher."""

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
from meshwright.files.facts import remembering_facts
from meshwright.installing import needs_package
from meshwright.modules import backend
from meshwright.runtime.heartbeats import is_supervised
from meshwright.world import World, detect
from meshwright_layers.hf.torchless import transformers_without_torch
from meshwright_train.finetune.allocator import keep_freed_memory, return_freed_memory
from meshwright_train.finetune.commands import quieten_libraries
from meshwright_train.finetune.data import streams
from meshwright_train.finetune.data.options import is_template
from meshwright_train.finetune.data.templates import read_template
from meshwright_train.finetune.engine import global_settings
from meshwright_train.finetune.other_models import download_models
from meshwright_train.finetune.sources import open_reader, origins_of
from meshwright_train.finetune.user_functions import is_function

#: What a command does in each process: `work(plan, run, *arguments)`. Its result must be JSON values.
Work = Callable[..., dict[str, Any]]
# By a data file's path: its key in [data], and its digest if it could be read.
_Digests = dict[str, tuple[str, str | None]]
# By a stream's path: its copy, or None if rank 0 has to make one.
_StreamCopies = dict[Path, streams.Copy | None]

_SECONDS_BEFORE_WAIT_MESSAGE = 30.0
_MARKER_TEXT = b"Meshwright removes this file when its workers have ended.\n"
_log = logging.getLogger("meshwright.train")

dry_run_flag = click.option("--dry-run", is_flag=True, help="Print the script that SLURM would get, and do nothing.")


def on_workers(
    work: Work, plan: Plan, *data_keys: str, dry_run: bool = False, arguments: tuple[Any, ...] = ()
) -> dict[str, Any] | None:
    """Call `work(plan, run, *arguments)` in every process, inside a started run.

    Args:
        work: What each process does.
        plan: Its executor starts the processes, unless a launcher such as torchrun has.
        *data_keys: The data that the work reads: "train", "eval", both or neither.
        dry_run: Print the executor's script, and start nothing.
        arguments: More arguments for `work`.

    Returns:
        Rank 0's result. None after a dry run, and in the other processes of a launcher.
    """
    quieten_libraries()
    plan = plan.replace({"framework": plan.choose_framework()})
    executor = plan.section("executor")
    world = detect()
    is_launched = world is not None and world.size > 1 and world.is_launched
    is_remote = executor is not None and executor.is_remote and not is_launched
    piped = _piped_sources(plan, data_keys)
    if not is_launched:
        plan = _with_piped_template(plan)

    digests: _Digests = {}
    if is_remote:
        _refuse_piped_sources(piped, executor.name)
        digests = _data_digests(plan, data_keys)
        if getattr(executor, "offline", False):
            if not dry_run:
                download_models(plan)
            plan = plan.replace({"model.offline": True, "model.token": None})
    if dry_run:
        _print_script(executor, plan, work, digests, arguments)
        return None

    with ExitStack() as stack:
        marker = None
        if is_remote and "train" in data_keys and isinstance(plan.out, Path):
            marker = stack.enter_context(_marker_beside(plan.out))
        copies: _StreamCopies = dict.fromkeys(piped)
        if not is_launched:
            for path in piped:
                copies[path] = stack.enter_context(streams.copied(streams.chunks_of(path)))
        results = launch(_in_worker, plan, work, digests, marker, copies, *arguments)
        return next(filter(None, results), None)


def _print_script(executor: Any, plan: Plan, work: Work, digests: _Digests, arguments: tuple[Any, ...]) -> None:
    if click.get_current_context().params["as_json"]:
        raise UsageError("--dry-run prints a script, and no JSON. Remove --json.")
    if executor is None:
        raise UsageError(needs_package("--dry-run", "cluster"))
    click.echo(executor.script(_in_worker, plan, work, digests, None, {}, *arguments), nl=False)


def _in_worker(
    plan: Plan, work: Work, digests: _Digests, marker: str | None, copies: _StreamCopies, *arguments: Any
) -> dict[str, Any] | None:
    with ExitStack() as stack:
        world = detect()
        if world is not None and (world.size > 1 or is_supervised()):
            quieten_libraries()
            stack.enter_context(logging_to_stderr(logging.ERROR if world.rank else logging.INFO))
            stack.enter_context(_stdout_to_stderr())
        _check_data_digests(digests, world.rank if world else 0)
        stack.enter_context(remembering_facts())
        # A user's function may want transformers' PyTorch models.
        if plan.framework == "jax" and not any(map(is_function, plan.metrics.names)):
            stack.enter_context(transformers_without_torch())
        stack.enter_context(global_settings(plan))
        # With a cache for each host, some would compile while others wait for them.
        if plan.framework == "jax" and (world is None or world.size == 1):
            from meshwright_train.finetune.compile_cache.jax import keeping_programs

            stack.enter_context(keeping_programs())
        with _logging_a_long_wait(world):
            run = stack.enter_context(start(plan))
        if backend(run.framework).kind_of(run.device) == "cpu":
            if getattr(plan.section("sharding"), "offload_folder", None) is None:
                keep_freed_memory(run.framework)
            else:
                return_freed_memory()
        if run.size > 1:  # On TPUs, JAX numbers the processes itself.
            logging.getLogger("meshwright").setLevel(logging.ERROR if run.rank else logging.INFO)
        if marker is not None and is_supervised() and not Path(marker).exists():
            _log.warning(
                "The workers see another %s than the command does. Unless all hosts share it, a lost one takes "
                "the run with it. Give --out as a URL, or on a shared disk.",
                plan.out,
            )
        stack.enter_context(_serving_streams(copies, run))
        result = work(plan, run, *arguments)
        return None if run.rank else result


def _piped_sources(plan: Plan, data_keys: tuple[str, ...]) -> dict[Path, str]:
    """The streams among the data, such as standard input, each with its key in [data]."""
    origins = origins_of(plan, data_keys).values()
    keys = {source.path: key for key in origins for source in plan.data.sources(key)}
    return {path: key for path, key in keys.items() if isinstance(path, Path) and streams.is_stream(path)}


def _refuse_piped_sources(piped: dict[Path, str], executor_name: str) -> None:
    if piped:
        path, key = next(iter(piped.items()))
        raise UsageError(
            f"{path} is a stream that only this process can read, and the workers of {executor_name} run "
            f"elsewhere. Save it to a file or a URL, and give that as data.{key}."
        )


def _with_piped_template(plan: Plan) -> Plan:
    """A stream can be read only once, and only here, so the plan takes the chat template's text."""
    setting = plan.data.chat_template
    if setting is None or is_template(setting) or not streams.is_stream(Path(setting)):
        return plan
    return plan.replace({"data.chat_template": read_template(plan)})


@contextmanager
def _serving_streams(copies: _StreamCopies, run: Run) -> Iterator[None]:
    """Under a launcher no parent has made the copies, so rank 0 reads for all."""
    with ExitStack() as stack:
        served = {}
        for path, copy in copies.items():
            served[path] = copy or stack.enter_context(streams.copied(streams.broadcast_chunks(path, run)))
        with streams.serving(served):
            yield


@contextmanager
def _logging_a_long_wait(world: World | None) -> Iterator[None]:
    """A launcher's variables may promise processes that were never started."""
    if world is None or world.size == 1 or is_supervised():
        yield
        return
    message = (
        "Rank %d still waits for the others of the %d processes that the launcher's variables name. "
        "Each must run this command, and reach %s."
    )
    timer = threading.Timer(_SECONDS_BEFORE_WAIT_MESSAGE, _log.error, (message, world.rank, world.size, world.address))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def _marker_beside(out: Path) -> Iterator[str]:
    """Gives the path of a marker file, by which workers can tell that they see this host's folder."""
    marker = out.parent / f".{out.name}.seen"
    with suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        with marker.open("xb") as file:
            file.write(_MARKER_TEXT)
    try:
        yield str(marker)
    finally:
        with suppress(OSError):
            if marker.read_bytes() == _MARKER_TEXT:  # Otherwise it is the user's.
                marker.unlink()


def _data_digests(plan: Plan, data_keys: tuple[str, ...]) -> _Digests:
    """Of the data files on this host. At a URL, all hosts read the same file anyway."""
    digests: _Digests = {}
    for key in origins_of(plan, data_keys).values():
        for source in plan.data.sources(key):
            if isinstance(source.path, Path):
                with suppress(UsageError):  # It may be on the workers' hosts alone.
                    files = open_reader(plan, key, source).files
                    digests |= {file.name: (key, _file_digest(file.name)) for file in files}
    return digests


def _file_digest(path: str) -> str | None:
    with suppress(OSError), Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None


def _check_data_digests(digests: _Digests, rank: int) -> None:
    for path, (key, expected) in digests.items():
        if expected is None:
            continue
        actual = _file_digest(path)
        if actual != expected:
            fault = f"Worker {rank}'s {path} differs from the one here" if actual else f"Worker {rank} has no {path}"
            raise UsageError(f"{fault}. Give every host the same file, or set data.{key} to a URL.")


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """gloo and NCCL greet on standard output, which is kept for the result."""
    sys.stdout.flush()
    real_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(real_stdout, 1)
        os.close(real_stdout)
