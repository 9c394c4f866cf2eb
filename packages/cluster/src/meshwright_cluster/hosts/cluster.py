"""A Ray cluster, as the host that started it knows it. It sends requests to `node.py` on each host."""

import json
import logging
import secrets
import shlex
import subprocess
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from meshwright import MeshwrightError, UsageError
from meshwright.errors import listing
from meshwright_cluster import records
from meshwright_cluster.errors import ResourceError
from meshwright_cluster.hosts.inventory import Host, make_host, tpu_variables
from meshwright_cluster.hosts.node import INDEX_LABEL, ray_arguments
from meshwright_cluster.ray.settings import SLICE_LABEL

_log = logging.getLogger("meshwright.cluster")
# sshd, as on a jump host, begins to refuse at ten unfinished logins.
_MAX_PARALLEL_LOGINS = 8
# The time between two checks for nodes that have ended.
_POLL_SECONDS = 5.0
# The time that a host gets to answer, beyond what it was asked to wait.
_REPLY_TIMEOUT_SECONDS = 90.0


@dataclass
class Cluster:
    """A cluster. Its fields are the keys of its record.

    Attributes:
        name: The user's name for it.
        hosts: The first is the head.
        in_allocation: Whether the hosts are reached with srun, and not with ssh.
        head: The head's address and port, once it has started.
        id: Tells this cluster from others of its name.
        token: Ray's authentication token.
    """

    name: str
    hosts: list[Host]
    in_allocation: bool = False
    head: str | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    token: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)

    @classmethod
    def load(cls, name: str) -> "Cluster":
        values = records.read(_record_file(name))
        if values is None:
            known = ", ".join(file.parent.name for file in records.clusters_folder().glob("*/cluster.json"))
            advice = f"Use --name with {known}." if known else "See `meshwright cluster up`."
            raise UsageError(f"No cluster named {name} was started from here. {advice}")
        hosts = [make_host(entry) for entry in values.pop("hosts")]
        return cls(hosts=hosts, **values)

    def up(self, port: int, timeout_seconds: float) -> list[dict[str, Any]]:
        """Start Ray on all hosts, or else on none. Return their `status`."""
        requests = self._start_requests(port, timeout_seconds)
        if _record_file(self.name).exists():
            raise UsageError(f"The cluster {self.name} is up already. Take it down, or choose another --name.")
        self._save()
        # The hosts after the head that have been asked to start, and all that have.
        asked: list[int] = []
        running: set[int] = set()

        def start(index: int) -> str:
            head: str = self._call(index, "start", requests[index] | {"head": self.head})["head"]
            running.add(index)
            return head

        try:
            self.head = start(0)
            self._save()
            asked = list(range(1, len(self.hosts)))
            _on_each_host(asked, start)
            return self._await_nodes(timeout_seconds)
        except BaseException:
            self._roll_back(asked, running)
            raise

    def down(self) -> None:
        """Stop Ray, the head last. If a host cannot be reached, the record stays for another try."""
        try:
            _on_each_host(range(1, len(self.hosts)), lambda index: self._call(index, "stop"))
        finally:
            self._call(0, "stop")
        self.forget()

    def forget(self) -> None:
        records.remove(_record_file(self.name))

    def status(self, timeout_seconds: float = 0) -> list[dict[str, Any]]:
        """A row for each host. The head waits that long for all of them to be alive."""
        request = {"head": self.head, "token": self.token, "count": len(self.hosts), "seconds": timeout_seconds}
        nodes = self._call(0, "survey", request)["nodes"]
        node_by_index = {node["Labels"].get(INDEX_LABEL): node for node in nodes}
        return [_status_row(host, node_by_index.get(str(index))) for index, host in enumerate(self.hosts)]

    def dry_run_lines(self, verb: str, port: int = 0, timeout_seconds: float = 0) -> list[str]:
        """Each command with its input, but for the token. A comment says what a start runs on the host."""
        lines = []
        for index, host in enumerate(self.hosts):
            request = self._request(index, {})
            if verb == "start":
                request |= self._start_requests(port, timeout_seconds)[index]
                request |= {"token": "TOKEN", "head": "HEAD" if index > 0 else None}
                ray_command = shlex.join(["ray", *ray_arguments(request | {"address": host.address or "ADDRESS"})])
                on_one_line = json.dumps(ray_command, ensure_ascii=False)[1:-1]
                lines.append(f"# {json.dumps(str(host))}: {on_one_line}")
            lines.append(f"{shlex.join(self._command(index, verb))} <<< {shlex.quote(json.dumps(request))}")
        return lines

    def _save(self) -> None:
        hosts = [host.model_dump(mode="json") for host in self.hosts]
        records.write(_record_file(self.name), vars(self) | {"hosts": hosts})

    def _await_nodes(self, timeout_seconds: float) -> list[dict[str, Any]]:
        deadline = time.monotonic() + timeout_seconds
        while True:
            rows = self.status(min(_POLL_SECONDS, timeout_seconds))
            absent = [index for index, row in enumerate(rows) if not row["alive"]]
            if not absent or time.monotonic() > deadline:
                break
            _on_each_host(absent, lambda index: self._call(index, "check"))
        if problems := [f"{row['host']}: {row['problem']}" for row in rows if row["problem"]]:
            raise ResourceError(
                "\n".join(["Not all that was expected arrived, so the cluster is not kept.", *problems])
            )
        return rows

    def _roll_back(self, asked: list[int], running: set[int]) -> None:
        """Stop the hosts that were asked to start, and then the head."""

        def stop(index: int) -> None:
            self._call(index, "stop")
            running.discard(index)

        for indices in (asked, [0]):
            with suppress(MeshwrightError):
                _on_each_host(indices, stop)
        if running:
            names = listing(str(self.hosts[index]) for index in sorted(running))
            _log.warning("Ray still runs on %s. Run `meshwright cluster down --name %s`.", names, self.name)
        else:
            self.forget()

    def _start_requests(self, port: int, timeout_seconds: float) -> list[dict[str, Any]]:
        head = self.hosts[0]
        if head.host is None and head.address is None and any(host.host for host in self.hosts):
            raise UsageError("The other hosts must reach this one, which is the head. Give it an address.")
        return [
            {
                "token": self.token,
                "head": None,
                "port": port,
                "seconds": timeout_seconds,
                "address": host.address,
                "over_ssh": host.host is not None and not self.in_allocation,
                "step": host.srun_command() if self.in_allocation else None,
                "resources": host.offered_resources(),
                "tpu": tpu,
            }
            for host, tpu in zip(self.hosts, tpu_variables(self.name, self.hosts), strict=True)
        ]

    def _command(self, index: int, verb: str) -> list[str]:
        return self.hosts[index].node_command(verb, over_ssh=not self.in_allocation)

    def _request(self, index: int, arguments: dict[str, Any]) -> dict[str, Any]:
        return {"name": self.name, "id": self.id, "place": index} | arguments

    def _call(self, index: int, verb: str, arguments: dict[str, Any] | None = None) -> dict[str, Any]:
        """Run a verb of `node.py` on a host. The request goes by stdin, so that no process list shows the token."""
        host = self.hosts[index]
        command = self._command(index, verb)
        request = self._request(index, arguments or {})
        try:
            completed = subprocess.run(
                command,
                input=json.dumps(request),
                capture_output=True,
                text=True,
                errors="replace",
                timeout=request.get("seconds", 0) + _REPLY_TIMEOUT_SECONDS,
            )
        except OSError as error:
            raise UsageError(
                f"{command[0]} cannot be run here: {error.strerror}. Install it, or check its path."
            ) from None
        except subprocess.TimeoutExpired:
            raise MeshwrightError(f"{host} does not answer. Check that it is up.") from None
        reply = _last_json_object(completed.stdout)
        if reply is None:
            raise MeshwrightError(f"{host}: {_diagnose(completed)}\n{completed.stderr.strip()[-2000:]}")
        if "error" in reply:
            error_type = UsageError if reply["is_mistake"] else MeshwrightError
            raise error_type(f"{host}: {reply['error']}")
        return reply


def _record_file(name: str) -> Path:
    return records.clusters_folder() / name / "cluster.json"


def _status_row(host: Host, node: dict[str, Any] | None) -> dict[str, Any]:
    """Compare a host's entry with its live node in Ray, if it has one."""
    is_alive = node is not None
    if node is None:
        node = {"NodeManagerAddress": None, "Resources": {}, "Labels": {}}
    shown = ("CPU", "GPU", "TPU", *host.resources)
    resources = {name: amount for name, amount in sorted(node["Resources"].items()) if name in shown}
    return {
        "host": str(host),
        "address": node["NodeManagerAddress"],
        "alive": is_alive,
        "resources": resources,
        "slice": node["Labels"].get(SLICE_LABEL),
        "problem": _describe_shortfall(host, resources) if is_alive else "it is not in the cluster",
    }


def _describe_shortfall(host: Host, resources: dict[str, float]) -> str | None:
    shortfalls = [
        f"{resources.get(name, 0):g} of {expected:g} {name}"
        for name, expected in host.expected_resources().items()
        if resources.get(name, 0) < expected
    ]
    return f"it has {', '.join(shortfalls)}" if shortfalls else None


def _last_json_object(output: str) -> dict[str, Any] | None:
    for line in reversed(output.splitlines()):
        with suppress(ValueError):
            value = json.loads(line)
            if isinstance(value, dict):
                return value
    return None


def _diagnose(completed: subprocess.CompletedProcess[str]) -> str:
    """Say why a host gave no reply."""
    if "Host key verification failed" in completed.stderr:
        return "its host key is unknown or has changed. Verify it by logging in with ssh once, or give --known-hosts."
    if completed.returncode == 255:
        return "ssh cannot log in. Check the name, and that a key lets you in without a password."
    return "Meshwright does not run there. Install it with Ray, and name that environment's Python with --python."


def _on_each_host(indices: Iterable[int], work: Callable[[int], Any]) -> None:
    """Do the work for several hosts in parallel. All are tried, and all their errors are reported."""
    with ThreadPoolExecutor(_MAX_PARALLEL_LOGINS) as threads:
        futures = [threads.submit(work, index) for index in indices]
        errors = list(filter(None, (future.exception() for future in futures)))
    for error in errors:
        if len(errors) == 1 or not isinstance(error, MeshwrightError):
            raise error
    if errors:
        raise MeshwrightError("\n".join(map(str, errors)))
