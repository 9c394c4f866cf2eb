"""Runs each variant of a benchmark in a new process of its own, which is `worker.main`."""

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
from typing import Any, Self

import click

from meshwright import MeshwrightError, UsageError
from meshwright_train.finetune.commands import quieten_libraries

#: What a worker is to do, as JSON values:
#: - "role": `SETUP`, `GAUGE`, `BASELINE`, or the framework on which Meshwright runs.
#: - "model", "rows", "seq_len", "steps", "nf4" and "lora", and optionally "remat" and "packed": the workload.
#: - "documents", optionally: whether "data" is a dataset. A baseline then has the "form" in which it takes a step's.
#: - "untimed_in_a_turn" and "timed_in_a_turn": how many training steps a turn takes, after the first.
#: - "new_tokens", if generation is timed, and not training.
#: - "pairs", if DPO is timed: how many, or None for all.
#: - "samples", if GRPO is timed: how many answers each prompt gets.
#: - "prompts", if answering a file is timed: how many.
#: - "environment", optionally: more variables for its process.
Config = dict[str, Any]
#: The role that fetches the model, tokenizes the text and describes the machine, before anything is timed.
SETUP = "setup"
#: The role that measures the rate of a large matmul, once in each of its turns.
GAUGE = "gauge"
#: The role that runs other libraries. Errors show this name.
BASELINE = "peer"

#: The environment in which glibc keeps the memory that a step frees.
TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**34)}

_DEFAULTS: Config = {"data": None, "rows": 1, "steps": 1, "untimed_in_a_turn": 0, "timed_in_a_turn": 1}
_WORKER = "import sys, meshwright_train.bench.worker as worker; worker.main(sys.argv[1])"


@contextmanager
def prepared_config(model: str, frameworks: tuple[str, ...], **settings: Any) -> Iterator[Config]:
    """Gives what all variants share: these settings, a file of tokens, and what is known of the model and machine."""
    quieten_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        config = {"model": model, "frameworks": frameworks} | _DEFAULTS | settings
        config |= {"scratch": scratch, "tokens_file": str(Path(scratch, "tokens.npy"))}
        config |= run_in_subprocess(SETUP, config)
        if config.get("profile") and not config["has_gpu"]:
            raise UsageError("--profile lists a GPU's kernels, and PyTorch finds no GPU here. Remove it.")
        yield config


def report_header(config: Config, *baseline_libraries: str) -> dict[str, Any]:
    """What every report begins with: the model, the dtype, the hardware and the libraries' versions."""
    libraries = ["torch", "transformers", *baseline_libraries]
    if "jax" in config["frameworks"]:
        libraries.append("jax")
    versions = {library: version(library) for library in libraries}
    return {key: config[key] for key in ("model", "dtype", "hardware")} | {"versions": versions}


def run_in_subprocess(role: str, config: Config) -> dict[str, Any]:
    """Run one worker to its end, and return its result."""
    with _Worker(config | {"role": role}) as worker:
        worker.await_end_of_turn()
        return worker.finish()


def run_variants(
    variants: Mapping[str, Config], take_turns: bool, load_together: bool, *, gauged: bool = False
) -> dict[str, dict[str, Any]]:
    """Each variant's result, by its name. Only one is timed at a time.

    Args:
        variants: By name, a config with its role.
        take_turns: Keep all alive, and give each a turn in rotation. Otherwise each runs to its end.
        load_together: Start all at once. Otherwise each starts when the one before it has had its first turn.
        gauged: Measure the rate of a large matmul after each turn. A result then has those as "product_rates".
    """
    settings = {"load_together": load_together, "shares_device": take_turns}
    with ExitStack() as stack:
        gauge = None
        if gauged:
            gauge = stack.enter_context(_Worker(next(iter(variants.values())) | settings | {"role": GAUGE}))
            gauge.await_end_of_turn()
        workers = {}
        for name, config in variants.items():
            click.echo(f"Running {name.strip()}", err=True)
            worker = stack.enter_context(_Worker(config | settings, gauge))
            workers[name] = worker
            if not load_together:
                worker.await_end_of_turn()
                if not take_turns:
                    worker.finish()
        if load_together:
            for worker in workers.values():
                worker.await_end_of_turn()
        if take_turns:
            while paused := [worker for worker in workers.values() if worker.is_paused]:
                for worker in paused:
                    worker.take_turn()
        return {name: worker.finish() for name, worker in workers.items()}


class _Worker:
    """A worker's process, which pauses after each of its turns. Entering starts the first."""

    def __init__(self, config: Config, gauge: "_Worker | None" = None) -> None:
        folder = Path(tempfile.mkdtemp(dir=config["scratch"]))
        self._config = config
        self._gauge = gauge
        self._product_rates: list[float] = []
        self._result_file = folder / "result.json"
        self._log_file = folder / "log"
        self.is_paused = False

    def __enter__(self) -> Self:
        environment = self._environment()
        self._channel, child_channel = socket.socketpair()
        config = self._config | {
            "result_file": str(self._result_file),
            "channel": child_channel.fileno(),
            "start_time": time.time(),
        }
        command = [sys.executable, "-c", _WORKER, json.dumps(config)]
        with child_channel, self._log_file.open("wb") as log:
            self._process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, pass_fds=[child_channel.fileno()]
            )
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def take_turn(self) -> None:
        """Let it go on, and wait until it pauses again or ends."""
        with suppress(ConnectionError):  # Its status says why.
            self._channel.sendall(b".")
        self.await_end_of_turn()

    def finish(self) -> dict[str, Any]:
        """Let it take all its remaining turns, and return its result."""
        while self.is_paused:
            self.take_turn()
        result = self.latest_result()
        return result | {"product_rates": self._product_rates} if self._gauge else result

    def latest_result(self) -> dict[str, Any]:
        result: dict[str, Any] = json.loads(self._result_file.read_text())
        return result

    def await_end_of_turn(self) -> None:
        """Wait until it pauses or ends. If it has failed, raise its error."""
        self.is_paused = False
        with suppress(ConnectionError):
            self.is_paused = bool(self._channel.recv(1))
        if self.is_paused:
            if self._gauge:
                self._gauge.take_turn()
                self._product_rates.append(self._gauge.latest_result()["product_rate"])
            return
        if status := self._process.wait():
            log = self._log_file.read_text(errors="replace")[-3000:]
            raise MeshwrightError(f"The {self._config['role']} process failed with status {status}:\n{log}")
        if message := self.finish().get("usage_error"):
            raise UsageError(message)

    def _environment(self) -> dict[str, str]:
        environment = dict(os.environ)
        # The set-up has fetched the model, so no timed process waits for the network. But on a GPU, transformers
        # fetches kernels from the Hub.
        role = self._config["role"]
        needs_hub = role == SETUP or (role == BASELINE and self._config["has_gpu"])
        if not needs_hub:
            environment["HF_HUB_OFFLINE"] = "1"
        environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
        # JAX would take three quarters of a GPU at once, and leave the others too little.
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        environment.update(self._config.get("environment", {}))
        return environment
