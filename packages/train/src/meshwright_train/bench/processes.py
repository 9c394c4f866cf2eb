"""Runs each contender of a benchmark in a process of its own."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click

from meshwright import MeshwrightError, UsageError
from meshwright_train.finetune.commands import quieten_libraries

_WORKER = "import sys, meshwright_train.bench.worker as worker; worker.main(sys.argv[1])"


@contextmanager
def set_up(model: str, frameworks: tuple[str, ...], **settings: Any) -> Iterator[dict[str, Any]]:
    """The work for `in_fresh_process`: these settings, the tokens, and what is known of the model and the machine."""
    quieten_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        work = {"model": model, "frameworks": frameworks, "data": None, "rows": 1, "steps": 1} | settings
        work |= {"scratch": scratch, "tokens": str(Path(scratch, "tokens.npy"))}
        work |= in_fresh_process("setup", work)
        if work.get("profile") and not work["has_gpu"]:
            raise UsageError("--profile lists a GPU's kernels, and PyTorch finds no GPU here. Remove it.")
        yield work


def circumstances(work: dict[str, Any], *peers: str) -> dict[str, Any]:
    """What every report begins with."""
    libraries = ["torch", "transformers", *peers, *{"jax"}.intersection(work["frameworks"])]
    versions = {name: version(name) for name in libraries}
    return {key: work[key] for key in ("model", "dtype", "hardware")} | {"versions": versions}


def in_fresh_process(role: str, work: dict[str, Any]) -> dict[str, Any]:
    with _Process(work | {"role": role}) as process:
        process.wait()
        return process.finish()


def race(contenders: Mapping[str, dict[str, Any]], take_turns: bool, load_together: bool) -> dict[str, dict[str, Any]]:
    """What each found, by its label. Only one is timed at a time, and its work names its role."""
    settings = {"load_together": load_together, "shares_device": take_turns}
    with ExitStack() as stack:
        processes = {}
        for label, work in contenders.items():
            click.echo(f"Running {label.strip()}", err=True)
            processes[label] = process = stack.enter_context(_Process(work | settings))
            if not load_together:
                process.wait()
            if not (take_turns or load_together):
                process.finish()
        if load_together:
            for process in processes.values():
                process.wait()
        while take_turns and (waiting := [it for it in processes.values() if it.is_waiting]):
            for process in waiting:
                process.go_on()
        return {label: process.finish() for label, process in processes.items()}


class _Process:
    """A worker, which waits after each of its turns. Entering starts the first."""

    def __init__(self, work: dict[str, Any]) -> None:
        folder = Path(tempfile.mkdtemp(dir=work["scratch"]))
        self._work = work
        self._answer = folder / "answer.json"
        self._log = folder / "log"
        self.is_waiting = False

    def __enter__(self) -> "_Process":
        # The set-up has fetched the model, so no timed process waits for the network. But on a GPU, transformers
        # fetches kernels from the Hub.
        role = self._work["role"]
        needs_hub = role == "setup" or (role == "peer" and self._work["has_gpu"])
        offline = {} if needs_hub else {"HF_HUB_OFFLINE": "1"}
        # JAX would take three quarters of a GPU at once, and leave the others too little.
        environment = os.environ | offline | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        environment |= self._work.get("environment", {})
        self._channel, theirs = socket.socketpair()
        request = self._work | {"answer": str(self._answer), "channel": theirs.fileno(), "started": time.time()}
        command = [sys.executable, "-c", _WORKER, json.dumps(request)]
        with theirs, self._log.open("wb") as log:
            self._child = subprocess.Popen(command, env=environment, stdout=log, stderr=log, pass_fds=[theirs.fileno()])
        return self

    def __exit__(self, *error: object) -> None:
        self._child.kill()
        self._child.wait()
        self._channel.close()

    def go_on(self) -> None:
        with suppress(ConnectionError):  # Its status says why.
            self._channel.sendall(b".")
        self.wait()

    def finish(self) -> dict[str, Any]:
        while self.is_waiting:
            self.go_on()
        found: dict[str, Any] = json.loads(self._answer.read_text())
        return found

    def wait(self) -> None:
        """For the end of its turn."""
        self.is_waiting = False
        with suppress(ConnectionError):
            self.is_waiting = bool(self._channel.recv(1))
        if self.is_waiting:
            return
        if status := self._child.wait():
            log = self._log.read_text(errors="replace")[-3000:]
            raise MeshwrightError(f"The {self._work['role']} process failed with status {status}:\n{log}")
        if mistake := self.finish().get("mistake"):
            raise UsageError(mistake)
