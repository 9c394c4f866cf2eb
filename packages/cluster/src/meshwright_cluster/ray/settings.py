"""The environment variables under which Ray runs. This module imports no Ray, which reads some of them at import."""

import ipaddress
import json
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from meshwright.accelerators.topologies import Topology
from meshwright_cluster.workers.agent import no_proxy

#: The labels that Ray gives a node of a TPU slice.
SLICE_LABEL = "ray.io/tpu-slice-name"
POD_TYPE_LABEL = "ray.io/tpu-pod-type"
# It holds, as JSON, the values that `node_variables` has overridden.
_ORIGINALS_VARIABLE = "MESHWRIGHT_OUTSIDE_RAY"
# Ray's sockets lie deep in its folder, and a socket's path has at most 103 bytes.
_MAX_TEMP_DIR_LENGTH = 12


class Slice:
    """A TPU slice in Ray's terms.

    >>> tpu_slice = Slice("v5p:2x2x2")
    >>> tpu_slice.hosts, tpu_slice.chips_per_host, tpu_slice.pod_type
    (2, 4, 'v5p-16')
    """

    def __init__(self, name: str) -> None:
        topology = Topology.parse(name)
        chips = topology.devices
        is_2d = len(topology.shape) == 2
        self.version = topology.generation.replace("v5e", "v5litepod")
        self.shape = str(topology).partition(":")[2]
        max_chips_on_one_host = 8 if is_2d else 4
        self.chips_per_host = chips if chips <= max_chips_on_one_host else 4
        self.hosts = chips // self.chips_per_host
        cores = chips if is_2d else 2 * chips
        self.pod_type = f"{self.version}-{cores}"

    def variables(self, name: str, worker_id: int) -> dict[str, str]:
        """The variables by which Ray labels a node. Without them it asks the cloud's metadata server."""
        return {
            "TPU_ACCELERATOR_TYPE": self.pod_type,
            "TPU_TOPOLOGY": self.shape,
            "TPU_NAME": name,
            "TPU_WORKER_ID": str(worker_id),
        }


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder for Ray, with a short path."""
    parent = None if len(tempfile.gettempdir()) <= _MAX_TEMP_DIR_LENGTH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="mw-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def client_variables(address: str, token: str | None) -> dict[str, str]:
    """The variables for a process that connects to Ray."""
    variables = {"RAY_USAGE_STATS_ENABLED": "0"}
    if token is not None:
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    host, _, _ = address.removeprefix("ray://").rpartition(":")
    if _is_loopback(host):
        # Otherwise Ray takes the address by which it would reach a public DNS server, and listens there.
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return variables


def node_variables(scratch: Path, address: str, token: str, tpu: Mapping[str, str]) -> dict[str, str]:
    """The variables under which a node reports nothing and asks no metadata server. Workers do not get them."""
    # A head that finds this file in its home does not probe for a cloud.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    if not tpu:
        placeholders = Slice("v5e:1x1").variables("unnamed", 0)
        tpu = {name: value for name, value in placeholders.items() if name not in os.environ}
    overrides = {
        "HOME": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),
        # Even with reports switched off, a head posts that they are. Nothing can listen on port 0.
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0/",
        **no_proxy(os.environ, "127.0.0.1"),
        **tpu,
    }
    originals = {name: os.environ.get(name) for name in overrides}
    return client_variables(address, token) | overrides | {_ORIGINALS_VARIABLE: json.dumps(originals)}


def private_variables(scratch: Path, tpu: str | None) -> dict[str, str]:
    """The variables for a client that starts a private Ray on this machine."""
    tpu_variables = Slice(tpu).variables("private", 0) if tpu else {}
    # Ray would start an idle Python for each core, and serve metrics.
    switched_off = {
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_metrics_collection": "0",
    }
    return switched_off | node_variables(scratch, "127.0.0.1:0", secrets.token_hex(32), tpu_variables)


def environ_outside_ray() -> dict[str, str]:
    """This actor's environment, with the overrides that were only meant for its node undone."""
    originals = json.loads(os.environ.get(_ORIGINALS_VARIABLE, "{}"))
    environ = {**os.environ, **originals}
    return {name: value for name, value in environ.items() if value is not None and name != _ORIGINALS_VARIABLE}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
