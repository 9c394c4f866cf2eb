"""The variables under which Ray runs. It imports no Ray, which reads some of them when it is imported."""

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
SLICE, POD_TYPE = "ray.io/tpu-slice-name", "ray.io/tpu-pod-type"
_OUTER = "MESHWRIGHT_OUTSIDE_RAY"
# Ray's sockets lie deep in its folder, and a socket's path has at most 103 bytes.
_LONGEST_TEMPORARY = 12


class Slice:
    """A TPU slice in Ray's terms.

    >>> kind = Slice("v5p:2x2x2")
    >>> kind.hosts, kind.chips_each, kind.pod_type
    (2, 4, 'v5p-16')
    """

    def __init__(self, name: str) -> None:
        topology = Topology.parse(name)
        chips = topology.devices
        is_flat = len(topology.shape) == 2
        self.version = topology.generation.replace("v5e", "v5litepod")
        self.shape = str(topology).partition(":")[2]
        self.chips_each = chips if chips <= (8 if is_flat else 4) else 4
        self.hosts = chips // self.chips_each
        self.pod_type = f"{self.version}-{chips if is_flat else 2 * chips}"

    def variables(self, name: str, worker: int) -> dict[str, str]:
        """Ray labels a node by these, and without them asks the cloud's metadata server."""
        return {
            "TPU_ACCELERATOR_TYPE": self.pod_type,
            "TPU_TOPOLOGY": self.shape,
            "TPU_NAME": name,
            "TPU_WORKER_ID": str(worker),
        }


@contextmanager
def scratch_folder() -> Iterator[Path]:
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY else "/tmp"
    with tempfile.TemporaryDirectory(prefix="mw-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def client_variables(address: str, token: str | None) -> dict[str, str]:
    variables = {"RAY_USAGE_STATS_ENABLED": "0"}
    if token is not None:
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    if _is_loopback(address.removeprefix("ray://").rpartition(":")[0]):
        # Otherwise Ray takes the address by which it would reach a public DNS server, and listens there.
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return variables


def node_variables(scratch: Path, address: str, token: str, tpu: Mapping[str, str]) -> dict[str, str]:
    """Under these a node reports nothing and asks no metadata server. Its workers get `outside_ray` instead."""
    # A head that finds this file in its home does not probe for a cloud.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    unknown_tpu = {key: x for key, x in Slice("v5e:1x1").variables("unnamed", 0).items() if key not in os.environ}
    own = {
        "HOME": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),
        # Even with reports switched off, a head posts that they are. Nothing can listen on port 0.
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0/",
        **no_proxy(os.environ, "127.0.0.1"),
        **(tpu or unknown_tpu),
    }
    return client_variables(address, token) | own | {_OUTER: json.dumps({key: os.environ.get(key) for key in own})}


def private_variables(scratch: Path, tpu: str | None) -> dict[str, str]:
    kind = Slice(tpu).variables("private", 0) if tpu else {}
    # Ray would start an idle Python for each core, and serve metrics.
    lean = dict.fromkeys(
        ("RAY_enable_worker_prestart", "RAY_prestart_worker_first_driver", "RAY_enable_metrics_collection"), "0"
    )
    return lean | node_variables(scratch, "127.0.0.1:0", secrets.token_hex(32), kind)


def outside_ray() -> dict[str, str]:
    """This actor's variables, without those that were only meant for its node."""
    environ = {**os.environ, **json.loads(os.environ.get(_OUTER, "{}"))}
    return {key: value for key, value in environ.items() if value is not None and key != _OUTER}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
