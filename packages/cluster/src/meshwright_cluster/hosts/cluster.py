"""A cluster as the host that started it knows it."""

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
from meshwright_cluster.hosts.node import PLACE, ray_arguments
from meshwright_cluster.ray.settings import SLICE

_log = logging.getLogger("meshwright.cluster")
# sshd, as on a jump host, begins to refuse at ten unfinished logins.
_AT_ONCE = 8
# Seconds: between two looks for nodes that have ended, and that a host gets beyond what it was asked to wait.
_LOOK = 5.0
_ANSWERING = 90.0


@dataclass
class Cluster:
    """The first host is the head. `id` tells this cluster from others of its name."""

    name: str
    hosts: list[Host]
    in_allocation: bool = False
    head: str | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    token: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)

    @classmethod
    def load(cls, name: str) -> "Cluster":
        if (values := records.read(records.folder_of(name) / "cluster.json")) is None:
            known = ", ".join(file.parent.name for file in records.folder_of("").glob("*/cluster.json"))
            raise UsageError(
                f"No cluster named {name} was started from here. "
                + (f"Use --name with {known}." if known else "See `meshwright cluster up`.")
            )
        return cls(hosts=list(map(make_host, values.pop("hosts"))), **values)

    def up(self, port: int, seconds: float) -> list[dict[str, Any]]:
        """All of it, or else nothing. Returns `survey`'s rows."""
        nodes = self._nodes(port, seconds)
        if self._file.exists():
            raise UsageError(f"The cluster {self.name} is up already. Take it down, or choose another --name.")
        self._save()
        asked = [0]
        running = set[int]()

        def start(place: int) -> str:
            head: str = self._ask(place, "start", nodes[place] | {"head": self.head})["head"]
            running.add(place)
            return head

        def stop(place: int) -> None:
            self._ask(place, "stop")
            running.discard(place)

        try:
            self.head = start(0)
            self._save()
            asked = list(range(len(nodes)))
            _each(asked[1:], start)
            deadline = time.monotonic() + seconds
            while True:
                rows = self.survey(min(_LOOK, seconds))
                if not (late := [i for i, row in enumerate(rows) if not row["alive"]]) or time.monotonic() > deadline:
                    break
                _each(late, lambda place: self._ask(place, "check"))
            if problems := [f"{row['host']}: {row['problem']}" for row in rows if row["problem"]]:
                raise ResourceError(
                    "\n".join(["Not all that was expected arrived, so the cluster is not kept.", *problems])
                )
        except BaseException:
            for places in (asked[1:], asked[:1]):
                with suppress(MeshwrightError):
                    _each(places, stop)
            if running:
                left = listing(str(self.hosts[place]) for place in sorted(running))
                _log.warning("Ray still runs on %s. Run `meshwright cluster down --name %s`.", left, self.name)
            else:
                self.forget()
            raise
        return rows

    def down(self) -> None:
        """A host that cannot be reached stays on record, for another try."""
        try:
            _each(range(1, len(self.hosts)), lambda place: self._ask(place, "stop"))
        finally:
            self._ask(0, "stop")
        self.forget()

    def forget(self) -> None:
        records.remove(self._file)

    def survey(self, seconds: float = 0) -> list[dict[str, Any]]:
        """A row for each host."""
        request = {"head": self.head, "token": self.token, "count": len(self.hosts), "seconds": seconds}
        found = {node["Labels"].get(PLACE): node for node in self._ask(0, "survey", request)["nodes"]}
        rows = []
        for place, host in enumerate(self.hosts):
            node = found.get(str(place), {"NodeManagerAddress": None, "Resources": {}, "Labels": {}})
            has = {
                key: x for key, x in sorted(node["Resources"].items()) if key in ("CPU", "GPU", "TPU", *host.resources)
            }
            lacking = [
                f"{has.get(key, 0):g} of {x:g} {key}" for key, x in host.expected().items() if has.get(key, 0) < x
            ]
            problem = f"it has {', '.join(lacking)}" if lacking else None
            rows.append(
                {
                    "host": str(host),
                    "address": node["NodeManagerAddress"],
                    "alive": str(place) in found,
                    "resources": has,
                    "slice": node["Labels"].get(SLICE),
                    "problem": problem if str(place) in found else "it is not in the cluster",
                }
            )
        return rows

    def commands(self, verb: str, port: int = 0, seconds: float = 0) -> list[str]:
        """For a dry run: each command, with its input but for the token, and what it runs on the host."""
        lines = []
        for place, host in enumerate(self.hosts):
            request = self._request(
                place, self._nodes(port, seconds)[place] | {"token": "TOKEN"} if verb == "start" else {}
            )
            if verb == "start":
                request["head"] = "HEAD" if place else None
                ray = ["ray", *ray_arguments(request | {"address": host.address or "ADDRESS"})]
                lines.append(f"# {json.dumps(str(host))}: {json.dumps(shlex.join(ray), ensure_ascii=False)[1:-1]}")
            lines.append(f"{shlex.join(self._command(place, verb))} <<< {shlex.quote(json.dumps(request))}")
        return lines

    @property
    def _file(self) -> Path:
        return records.folder_of(self.name) / "cluster.json"

    def _save(self) -> None:
        records.write(self._file, vars(self) | {"hosts": [host.model_dump(mode="json") for host in self.hosts]})

    def _nodes(self, port: int, seconds: float) -> list[dict[str, Any]]:
        if self.hosts[0].host is None and self.hosts[0].address is None and any(host.host for host in self.hosts):
            raise UsageError("The other hosts must reach this one, which is the head. Give it an address.")
        shared = {"token": self.token, "head": None, "port": port, "seconds": seconds}
        return [
            shared
            | {
                "address": host.address,
                "over_ssh": host.host is not None and not self.in_allocation,
                "step": host.step() if self.in_allocation else None,
                "resources": host.resources | ({} if host.cpus is None else {"CPU": host.cpus}),
                "tpu": tpu,
            }
            for host, tpu in zip(self.hosts, tpu_variables(self.name, self.hosts), strict=True)
        ]

    def _command(self, place: int, verb: str) -> list[str]:
        return self.hosts[place].command(verb, over_ssh=not self.in_allocation)

    def _request(self, place: int, more: dict[str, Any]) -> dict[str, Any]:
        return {"name": self.name, "id": self.id, "place": place} | more

    def _ask(self, place: int, verb: str, more: dict[str, Any] | None = None) -> dict[str, Any]:
        """The request goes by standard input, so that no list of processes shows the token."""
        host = self.hosts[place]
        command = self._command(place, verb)
        request = self._request(place, more or {})
        try:
            done = subprocess.run(
                command,
                input=json.dumps(request),
                capture_output=True,
                text=True,
                errors="replace",
                timeout=request.get("seconds", 0) + _ANSWERING,
            )
        except OSError as error:
            raise UsageError(
                f"{command[0]} cannot be run here: {error.strerror}. Install it, or check its path."
            ) from None
        except subprocess.TimeoutExpired:
            raise MeshwrightError(f"{host} does not answer. Check that it is up.") from None
        for line in reversed(done.stdout.splitlines()):
            with suppress(ValueError):
                if isinstance(answer := json.loads(line), dict):
                    break
        else:
            raise MeshwrightError(f"{host}: {_remedy(done)}\n{done.stderr.strip()[-2000:]}")
        if "error" in answer:
            raise (UsageError if answer["is_mistake"] else MeshwrightError)(f"{host}: {answer['error']}")
        return answer


def _remedy(done: subprocess.CompletedProcess[str]) -> str:
    if "Host key verification failed" in done.stderr:
        return "its host key is unknown or has changed. Verify it by logging in with ssh once, or give --known-hosts."
    if done.returncode == 255:
        return "ssh cannot log in. Check the name, and that a key lets you in without a password."
    return "Meshwright does not run there. Install it with Ray, and name that environment's Python with --python."


def _each(places: Iterable[int], work: Callable[[int], Any]) -> None:
    """All are tried, and all their errors told."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        errors = [error for future in [pool.submit(work, place) for place in places] if (error := future.exception())]
    for error in errors:
        if len(errors) == 1 or not isinstance(error, MeshwrightError):
            raise error
    if errors:
        raise MeshwrightError("\n".join(map(str, errors)))
