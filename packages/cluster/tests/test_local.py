"""Functions are defined inside the tests, so that they travel by value, as a notebook's do."""

import os
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

import meshwright as mw
from meshwright.descriptions import Section
from meshwright.options import Options
from meshwright.testing import installed

PLAN = mw.Plan(executor={"workers": 3})
# Each worker starts a child, ignores SIGTERM if told to, and then waits as in a collective.
SCRIPT = """
import os, signal, subprocess, sys, time
import meshwright as mw

def work(plan):
    child = subprocess.Popen(["sleep", "600"])
    signal.signal(signal.SIGTERM, signal.SIG_IGN if "stubborn" in sys.argv else signal.SIG_DFL)
    os.write(1, f"{os.getpid()} {child.pid}\\n".encode())
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
mw.launch(work, mw.Plan(executor={"workers": 2}))
"""


def assert_gone(pids):
    deadline = time.monotonic() + 20
    for pid in pids:
        try:
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"process {pid} is still alive"
                time.sleep(0.05)
        except psutil.NoSuchProcess:
            continue


def test_results_come_by_rank():
    offset = 10

    def work(plan, scale):
        time.sleep(0.1 * (2 - int(os.environ["RANK"])))
        return offset + scale * int(os.environ["RANK"]), os.environ["WORLD_SIZE"], plan.executor.workers

    assert mw.launch(work, PLAN, 2) == [(10, "3", 3), (12, "3", 3), (14, "3", 3)]
    assert mw.launch(lambda plan: os.getpid(), mw.Plan()) == [os.getpid()]


def test_the_first_error_arrives_with_its_traceback_and_stops_the_rest(tmp_path):
    def work(plan):
        rank = int(os.environ["RANK"])
        (tmp_path / str(os.getpid())).touch()
        while len(list(tmp_path.iterdir())) < 3:
            time.sleep(0.01)
        time.sleep([0.15, 0, 600][rank])
        raise [ConnectionError("a peer is gone"), KeyError("the cause")][rank]

    with pytest.raises(KeyError, match="the cause") as raised:
        mw.launch(work, PLAN)
    assert "Raised in worker 1" in raised.value.__notes__[0]
    assert "in work" in raised.value.__notes__[0]
    assert not any(psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir())


@pytest.mark.parametrize(("ending", "words"), [("kill", "Worker 1 was ended by SIGKILL"), ("exit", "status 3")])
def test_a_worker_that_dies_is_named(ending, words):
    def work(plan):
        if os.environ["RANK"] != "1":
            time.sleep(600)
        if ending == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        os._exit(3)

    with pytest.raises(mw.MeshwrightError, match=words):
        mw.launch(work, PLAN)


def test_what_cannot_travel_is_explained():
    def work(plan):
        raise ValueError(threading.Lock())

    with pytest.raises(mw.UsageError, match="cannot be sent to the workers"):
        mw.launch(print, PLAN, threading.Lock())
    with pytest.raises(RuntimeError, match="ValueError: <unlocked"):
        mw.launch(work, PLAN)


def test_a_worker_that_lacks_a_plugin_says_which():
    hooks = SimpleNamespace(MESHWRIGHT_API=1, meshwright_sections=mw.hookimpl(lambda: [Section("garden", Options)]))
    with installed(hooks, "gardening"), pytest.raises(mw.UsageError, match="lacks the plugin gardening"):
        mw.launch(print, PLAN.replace({"garden": {}}))


def test_workers_that_handle_a_signal_get_it_and_time_to_finish(tmp_path):
    def work(plan, driver):
        heard = []
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda number, frame: heard.append(number))
        (tmp_path / str(os.getpid())).touch()
        while len(list(tmp_path.iterdir())) < 3:
            time.sleep(0.01)
        if os.environ["RANK"] == "0":
            os.kill(driver, signal.SIGUSR1)
            os.kill(driver, signal.SIGTERM)
        time.sleep(6)  # More than one that ignores it is given.
        return set(heard)

    assert mw.launch(work, PLAN, os.getpid()) == [{signal.SIGUSR1, signal.SIGTERM}] * 3
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_start_alone_points_to_launch():
    with pytest.raises(mw.UsageError, match=r"meshwright\.launch"):
        mw.start(PLAN)


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        (signal.SIGINT, "willing"),
        (signal.SIGINT, "stubborn"),
        (signal.SIGTERM, "willing"),
        (signal.SIGKILL, "stubborn"),
    ],
)
def test_no_process_outlives_the_driver(ending, kind):
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, kind], stdout=subprocess.PIPE, start_new_session=True
    ) as driver:
        try:
            pids = [int(pid) for _ in range(2) for pid in driver.stdout.readline().split()]
            os.killpg(driver.pid, ending)  # As a terminal sends Ctrl-C.
            assert driver.wait(30) != 0
        finally:
            driver.kill()
    assert len(pids) == 4
    assert_gone(pids)
