"""Runs the cases of the scripts in workers/ in real processes, started as torchrun would start them."""

import ast
import json
import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from choosing import slow

WORKERS = Path(__file__).parent / "workers"
PROCESSES = {"torch": 4, "jax": 2}


def cases(framework):
    tree = ast.parse((WORKERS / f"in_{framework}.py").read_text())
    return [(framework, node.name) for node in tree.body if getattr(node, "name", "").startswith("case_")]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return cache(lambda framework: run(framework, tmp_path_factory.mktemp("ranks")))


def run(framework, folder):
    size = PROCESSES[framework]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(size)}
    world |= {"MESHWRIGHT_RENDEZVOUS": str(folder / "store"), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, WORKERS / f"in_{framework}.py", folder / f"{rank}.json"],
            env=os.environ | world | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(size)
    ]
    try:
        assert [process.wait(400) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


@pytest.mark.parametrize(("framework", "case"), cases("torch") + [slow(*each) for each in cases("jax")])
def test_case(failures, framework, case):
    for rank, found in enumerate(failures(framework)):
        assert found[case] is None, f"rank {rank}: {found[case]}"
