"""A training run that can be held at any step, and what looks for the processes that it leaves."""

import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from commands import assert_same_log, flags, log_of

STEPS = 16
SETTINGS = {"precision__name": "32-true", "data__seq_len": 64, "data__batch_size": 3, "optimizer__eps": 1e-4}
SETTINGS |= {"train__steps": STEPS, "checkpoint__every": 3, "checkpoint__background": "false"}
# Each worker waits before a step for as long as a file of its number exists, and says so.
GATES = """
import os
if "RANK" in os.environ:
    import pathlib, time
    from meshwright_train.finetune.stepping import FineTuningStep

    def held(self, done, take=FineTuningStep.next_batch, here=pathlib.Path(__file__).parent):
        while (here / f"gate-{done + 1}").exists():
            (here / f"waiting-{done + 1}-{os.getpid()}").touch()
            time.sleep(0.05)
        return take(self, done)

    FineTuningStep.next_batch = held
"""
# A test runner in the background may have been told to ignore Ctrl-C.
INTERRUPTIBLE = "import signal; signal.signal(2, signal.default_int_handler)\n"


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come about"
        time.sleep(0.05)
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_gone(processes):
    assert processes
    until(lambda: not any(map(is_alive, processes)), 30)


def family(pid):
    return [parent := psutil.Process(pid), *parent.children(recursive=True)]


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Training:
    def __init__(self, folder, model, data, command):
        self.folder, self.model, self.data, self._command = folder, model, data, command
        self.out, self.gates, self.driver = folder / "out", folder / "gates", None
        self.gates.mkdir()
        (self.gates / "sitecustomize.py").write_text(GATES)

    def arguments(self, framework="torch", **settings):
        places = "--model", self.model, "--data", self.data, "--out", self.out
        return ["train", *map(str, places), "--framework", framework, "--json", *flags(**SETTINGS | settings)]

    def start(self, framework="torch", **settings):
        arguments = self.arguments(framework, executor__environment__PYTHONPATH=self.gates, **settings)
        with (self.folder / "errors").open("w") as errors, (self.folder / "printed").open("w") as printed:
            program = [sys.executable, "-c", INTERRUPTIBLE + "from meshwright.cli import main; main()"]
            self.driver = subprocess.Popen(
                [*program, *arguments], stdout=printed, stderr=errors, start_new_session=True
            )

    @property
    def said(self):
        return (self.folder / "errors").read_text()

    def hold(self, *steps):
        for step in steps:
            (self.gates / f"gate-{step}").touch()

    def release(self, step):
        (self.gates / f"gate-{step}").unlink()

    def wait_for(self, condition):
        return until(lambda: condition() or self._check_running())

    def workers_at(self, step, count):
        def waiting():
            pids = [int(path.name.rpartition("-")[2]) for path in self.gates.glob(f"waiting-{step}-*")]
            found = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
            return len(found) == count and sorted(found, key=lambda each: each.environ()["RANK"])

        return self.wait_for(waiting)

    def assert_ends_as_if_alone(self, log=None):
        """The oracle is one process of PyTorch, which nothing disturbs."""
        assert self.driver is None or self.driver.wait(180) == 0, self.said
        alone = self.folder / "alone"
        self._command("train", "--model", self.model, "--data", self.folder / "train.jsonl", "--out", alone, **SETTINGS)
        assert_same_log(log() if log else log_of(self.out), log_of(alone))

    def close(self):
        if self.driver is not None:
            print(self.said)
            self.driver.kill()
            self.driver.wait()

    def _check_running(self):
        assert self.driver.poll() is None, self.said
