"""A process that has joined a group exits cleanly."""

import os
import subprocess
import sys

import pytest

# Gloo's thread holds the last reference to the tensors, and waits for a GIL that the main thread does not yield.
EXIT_AFTER_A_COLLECTIVE = """
import os, sys, time
import torch, torch.distributed as dist
from meshwright.runtime.process_group.torch import join
from meshwright.world import World

for _ in range(6):
    if not (child := os.fork()):
        join("cpu", World())
        kept_by_a_mesh = dist.group.WORLD
        sys.setswitchinterval(5)
        dist.all_gather([torch.empty(2**20)], torch.ones(2**20), async_op=True)
        end = time.monotonic() + 0.1
        while time.monotonic() < end:
            pass
        sys.exit()
    print(os.waitpid(child, 0)[1], flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It forks, and names Linux's loopback.")
def test_gloos_threads_do_not_abort_the_exit():
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", EXIT_AFTER_A_COLLECTIVE]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["0"] * 6, done.stderr
