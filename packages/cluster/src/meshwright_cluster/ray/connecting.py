"""Connects this process to Ray, or says why it cannot."""

import logging
import signal
import socket
import time
from typing import Any

import ray

from meshwright import MeshwrightError, UsageError
from meshwright.errors import summary

# Ray itself would try for many minutes.
_CONNECT_TIMEOUT_SECONDS = 10.0


def connect(address: str, runtime_env: dict[str, Any], timeout_seconds: float, **options: Any) -> None:
    """Call `ray.init`, and keep this process's handler of SIGTERM."""
    if address not in ("local", "auto"):
        _await_open_port(address, min(timeout_seconds, _CONNECT_TIMEOUT_SECONDS))
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, runtime_env=runtime_env or None, log_to_driver=False, logging_level=logging.ERROR, **options)
    except ray.exceptions.AuthenticationError:
        raise UsageError(
            f"Ray at {address} has no token from here, or a wrong one. Run this on a host that `meshwright cluster up` "
            "started, or set RAY_AUTH_TOKEN, or for a cluster without one RAY_AUTH_MODE=disabled."
        ) from None
    except Exception as error:
        message = f"Ray cannot be used at {address} ({summary(error)})."
        if address != "local":
            message += " Run this on a host of the cluster, with the same versions of Ray and Python."
        raise MeshwrightError(message) from error
    finally:
        signal.signal(signal.SIGTERM, sigterm_handler)


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _await_open_port(address: str, timeout_seconds: float) -> None:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise UsageError(
            f"{address!r} is no address of Ray, and no cluster that `meshwright cluster up` started here. "
            'Give HOST:PORT or "auto".'
        )
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout_seconds).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise MeshwrightError(
                    f"Nothing answers at {address} ({summary(error)}). Check it, or see `meshwright cluster up`."
                ) from error
            time.sleep(0.2)
