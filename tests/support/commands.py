"""For tests that start the command, and read what it leaves."""

import json
import sys

import pytest

COMMAND = [sys.executable, "-m", "meshwright"]


def log_of(out):
    return [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]


def assert_same_log(found, wanted, tolerance=1e-4):
    assert len(found) == len(wanted) > 1
    for line, other in zip(found, wanted, strict=True):
        assert line.keys() == other.keys()
        for key in line.keys() - {"seconds"}:
            exact = not isinstance(other[key], float)
            assert line[key] == (other[key] if exact else pytest.approx(other[key], rel=tolerance)), key


def flags(**settings):
    return [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]


def torchrun(processes, meeting):
    """Python's arguments. Meeting at files keeps every process from looking its host's name up."""
    rendezvous = "--rdzv-backend=c10d", f"--rdzv-endpoint={meeting}-agents", "--rdzv-conf=store_type=file"
    return "-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--local-addr=127.0.0.1", *rendezvous


def torchrun_environment(meeting):
    return {
        "MESHWRIGHT_RENDEZVOUS": str(meeting),
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
