"""The program that starts and stops a node of Ray on its own host. It reads JSON, and its last line is JSON."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from meshwright import MeshwrightError, UsageError
from meshwright.installing import require
from meshwright.world import World, endpoint
from meshwright_cluster import records
from meshwright_cluster.ray.settings import client_variables, node_variables, scratch_folder

#: The label with a node's place in the list.
PLACE = "meshwright/node"
# In every process of one node. With it, a recorded process id cannot be mistaken after a reboot.
_MARK = "MESHWRIGHT_NODE"
_GRACE = 10.0


def ray_arguments(node: dict[str, Any]) -> list[str]:
    resources = dict(node["resources"])
    flags = (
        [f"--address={node['head']}"]
        if node["place"]
        else ["--head", f"--port={node['port']}", "--include-dashboard=false"]
    )
    flags += [f"--num-{key.lower()}s={int(resources.pop(key))}" for key in ("CPU", "GPU") if key in resources]
    flags += [f"--resources={json.dumps(resources)}"] * bool(resources)
    # Free ports, so that a host can have several nodes. Nothing large goes through Ray's own memory.
    flags += [f"--{name}-port=0" for name in ("min-worker", "max-worker", "dashboard-agent-listen")]
    flags += [f"--node-ip-address={node['address']}", f"--labels={PLACE}={node['place']}"]
    return ["start", "--block", "--disable-usage-stats", *flags]


def start(node: dict[str, Any]) -> dict[str, Any]:
    """Leaves `serve` running, and returns the head's address. A head is waited for."""
    require("ray")
    if (former := records.read(file := _record(node))) is not None and _processes(former):
        raise UsageError(f"It has a node of another cluster named {node['name']}. Choose another --name.")
    # The address at which this host was reached, so that Ray need not find one by way of a DNS server.
    reached = os.environ.get("SSH_CONNECTION", "").split()[2:3] if node["over_ssh"] else []
    node["address"] = node["address"] or next(iter(reached), None) or _address_towards(node["head"])
    node["head"] = node["head"] or endpoint(node["address"], node["port"])
    if not node["place"] and _is_open(node["address"], node["port"]):
        raise UsageError(f"Its port {node['port']} is taken. Choose another --port.")
    records.write(file, node)
    with file.with_suffix(".log").open("wb") as log:
        process = subprocess.Popen(
            node["step"] or [sys.executable, "-P", "-m", f"{__package__}.node", "serve"],
            env=os.environ | {_MARK: _mark(node)},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    records.write(file, node | {"session": process.pid})
    assert process.stdin is not None
    with process.stdin:
        process.stdin.write(json.dumps(node).encode())
    deadline = time.monotonic() + node["seconds"]
    while not node["place"] and not _is_open(node["address"], node["port"]):
        if process.poll() is not None or time.monotonic() > deadline:
            raise MeshwrightError(f"Ray did not start there:\n{_last_lines(file)}")
        time.sleep(0.1)
    return {"head": node["head"]}


def serve(node: dict[str, Any]) -> dict[str, Any]:
    """Until a signal, or until Ray ends. SIGUSR1 is one that srun passes on."""
    stops: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, frame: stops.append(number))
    with scratch_folder() as scratch:
        ray = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.ray_command", *ray_arguments(node), f"--temp-dir={scratch}"],
            env=os.environ | node_variables(scratch, node["head"], node["token"], node["tpu"]),
            stdin=subprocess.DEVNULL,
            process_group=0,  # Ray signals its whole group when it ends.
        )
        while ray.poll() is None and not stops:
            time.sleep(0.2)
        started = psutil.Process().children(recursive=True)
        ray.terminate()
        _end(started, 2.0)
    return {}


def stop(node: dict[str, Any]) -> dict[str, Any]:
    if (record := records.read(file := _record(node))) is None or record["id"] != node["id"]:
        return {}
    processes = _processes(record)
    for process in processes:
        with suppress(psutil.Error):
            if process.pid == record["session"]:
                process.send_signal(signal.SIGUSR1)
    _end(processes, _GRACE * any(process.pid == record["session"] for process in processes))
    records.remove(file)
    return {}


def check(node: dict[str, Any]) -> dict[str, Any]:
    if (record := records.read(file := _record(node))) is None or not _processes(record):
        raise MeshwrightError(f"Ray has ended there:\n{_last_lines(file)}")
    return {}


def survey(node: dict[str, Any]) -> dict[str, Any]:
    """On the head: the live nodes, as soon as there are `count`, or after `seconds`."""
    os.environ.update(client_variables(node["head"], node["token"]))
    import_module("meshwright_cluster.ray.connecting").connect(node["head"], {}, 1)
    ray = import_module("ray")
    deadline = time.monotonic() + node["seconds"]
    while len(nodes := [each for each in ray.nodes() if each["Alive"]]) < node["count"] and time.monotonic() < deadline:
        time.sleep(0.1)
    return {"nodes": [{key: each[key] for key in ("NodeManagerAddress", "Resources", "Labels")} for each in nodes]}


def _record(node: dict[str, Any]) -> Path:
    return records.folder_of(node["name"]) / f"node-{node['place']}.json"


def _mark(node: dict[str, Any]) -> str:
    return f"{node['id']}-{node['place']}"


def _processes(record: dict[str, Any]) -> list[psutil.Process]:
    """Those of the session that `start` made, and their descendants."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == record.get("session") and process.environ().get(_MARK) == _mark(record):
                found |= {process, *process.children(recursive=True)}
    return list(found)


def _end(processes: list[psutil.Process], grace: float) -> None:
    """Wait for them, kill what is left, and wait again."""
    for seconds in (grace, _GRACE):
        deadline = time.monotonic() + seconds
        while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _address_towards(head: str | None) -> str:
    if head is None:
        return World.address
    host, _, port = head.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port)), _GRACE) as connection:
        return str(connection.getsockname()[0])


def _is_open(address: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((address, port), 1):
        return True
    return False


def _last_lines(record: Path) -> str:
    with suppress(OSError):
        return "\n".join(record.with_suffix(".log").read_text(errors="replace").splitlines()[-12:])
    return "It left no log."


if __name__ == "__main__":
    verbs = {verb.__name__: verb for verb in (start, serve, stop, check, survey)}
    try:
        answer = verbs[sys.argv[1]](json.load(sys.stdin))
    except (MeshwrightError, OSError) as error:
        answer = {"error": str(error), "is_mistake": isinstance(error, UsageError)}
    print(f"\n{json.dumps(answer)}", flush=True)
