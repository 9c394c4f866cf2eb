"""The program that starts and stops a Ray node on its own host.

Its argument is a verb: the name of a function here. It reads that function's request as JSON, and its last line is the
reply. A request's `place` is the host's index in the cluster's list, where 0 is the head.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from meshwright import MeshwrightError, UsageError
from meshwright.installing import require
from meshwright.world import World, endpoint
from meshwright_cluster import records
from meshwright_cluster.ray.settings import client_variables, node_variables, scratch_folder

#: The Ray label with a node's index in the list of hosts.
INDEX_LABEL = "meshwright/node"
# It is set in every process of one node. With it, a recorded process id cannot be mistaken after a reboot.
_MARKER_VARIABLE = "MESHWRIGHT_NODE"
_GRACE_SECONDS = 10.0
_CONNECT_TIMEOUT_SECONDS = 10.0


def ray_arguments(node: dict[str, Any]) -> list[str]:
    """The arguments of the `ray` command that runs this node."""
    if _is_head(node):
        flags = ["--head", f"--port={node['port']}", "--include-dashboard=false"]
    else:
        flags = [f"--address={node['head']}"]
    resources = dict(node["resources"])
    for name, flag in (("CPU", "--num-cpus"), ("GPU", "--num-gpus")):
        if name in resources:
            flags.append(f"{flag}={int(resources.pop(name))}")
    if resources:
        flags.append(f"--resources={json.dumps(resources)}")
    # Free ports, so that a host can have several nodes. Nothing large goes through Ray's own memory.
    flags += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    flags += [f"--node-ip-address={node['address']}", f"--labels={INDEX_LABEL}={node['place']}"]
    return ["start", "--block", "--disable-usage-stats", *flags]


def start(node: dict[str, Any]) -> dict[str, Any]:
    """Leave `serve` running in the background, and reply with the head's address. A head is waited for."""
    require("ray")
    record_file = _record_file(node)
    if _is_running(record_file):
        raise UsageError(f"It has a node of another cluster named {node['name']}. Choose another --name.")
    node["address"] = node["address"] or _own_address(node)
    node["head"] = node["head"] or endpoint(node["address"], node["port"])
    if _is_head(node) and _is_port_open(node["address"], node["port"]):
        raise UsageError(f"Its port {node['port']} is taken. Choose another --port.")
    server = _spawn_server(node, record_file)
    deadline = time.monotonic() + node["seconds"]
    while _is_head(node) and not _is_port_open(node["address"], node["port"]):
        if server.poll() is not None or time.monotonic() > deadline:
            raise MeshwrightError(f"Ray did not start there:\n{_log_tail(record_file)}")
        time.sleep(0.1)
    return {"head": node["head"]}


def serve(node: dict[str, Any]) -> dict[str, Any]:
    """Run Ray until it ends, or until a signal. SIGUSR1 is one that srun passes on."""
    stop_signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, frame: stop_signals.append(number))
    with scratch_folder() as scratch:
        ray_process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.ray_command", *ray_arguments(node), f"--temp-dir={scratch}"],
            env=os.environ | node_variables(scratch, node["head"], node["token"], node["tpu"]),
            stdin=subprocess.DEVNULL,
            process_group=0,  # Ray signals its whole group when it ends.
        )
        while ray_process.poll() is None and not stop_signals:
            time.sleep(0.2)
        descendants = psutil.Process().children(recursive=True)
        ray_process.terminate()
        _wait_then_kill(descendants, grace_seconds=2.0)
    return {}


def stop(node: dict[str, Any]) -> dict[str, Any]:
    """End the node that `start` left running, if it is this cluster's."""
    record_file = _record_file(node)
    record = records.read(record_file)
    if record is None or record["id"] != node["id"]:
        return {}
    processes = _node_processes(record)
    server = next((process for process in processes if process.pid == record["session"]), None)
    if server is not None:
        with suppress(psutil.Error):
            server.send_signal(signal.SIGUSR1)
    _wait_then_kill(processes, grace_seconds=0 if server is None else _GRACE_SECONDS)
    records.remove(record_file)
    return {}


def check(node: dict[str, Any]) -> dict[str, Any]:
    """Raise an error with the end of the node's log, if it no longer runs."""
    record_file = _record_file(node)
    if not _is_running(record_file):
        raise MeshwrightError(f"Ray has ended there:\n{_log_tail(record_file)}")
    return {}


def survey(node: dict[str, Any]) -> dict[str, Any]:
    """On the head: reply with the live nodes, as soon as there are `count`, or after `seconds`."""
    os.environ.update(client_variables(node["head"], node["token"]))
    # Only now, since Ray reads those variables when it is imported.
    from meshwright_cluster.ray.connecting import connect, live_nodes

    connect(node["head"], {}, 1)
    deadline = time.monotonic() + node["seconds"]
    nodes = live_nodes()
    while len(nodes) < node["count"] and time.monotonic() < deadline:
        time.sleep(0.1)
        nodes = live_nodes()
    return {"nodes": [{key: live[key] for key in ("NodeManagerAddress", "Resources", "Labels")} for live in nodes]}


def _is_head(node: dict[str, Any]) -> bool:
    return not node["place"]


def _record_file(node: dict[str, Any]) -> Path:
    return Path(records.clusters_folder(), node["name"], f"node-{node['place']}.json")


def _marker(node: dict[str, Any]) -> str:
    return f"{node['id']}-{node['place']}"


def _spawn_server(node: dict[str, Any], record_file: Path) -> subprocess.Popen[bytes]:
    """Run `serve` in a session of its own, and record which."""
    records.write(record_file, node)
    with record_file.with_suffix(".log").open("wb") as log:
        server = subprocess.Popen(
            node["step"] or [sys.executable, "-P", "-m", f"{__package__}.node", "serve"],
            env=os.environ | {_MARKER_VARIABLE: _marker(node)},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    records.write(record_file, node | {"session": server.pid})
    assert server.stdin is not None
    with server.stdin:
        server.stdin.write(json.dumps(node).encode())
    return server


def _is_running(record_file: Path) -> bool:
    record = records.read(record_file)
    return record is not None and bool(_node_processes(record))


def _node_processes(record: dict[str, Any]) -> list[psutil.Process]:
    """The processes of the session that `start` made, and their descendants."""
    processes = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_in_session = os.getsid(process.pid) == record.get("session")
            if is_in_session and process.environ().get(_MARKER_VARIABLE) == _marker(record):
                processes |= {process, *process.children(recursive=True)}
    return list(processes)


def _wait_then_kill(processes: list[psutil.Process], grace_seconds: float) -> None:
    """Wait for them, kill what is left, and wait again."""
    for seconds in (grace_seconds, _GRACE_SECONDS):
        processes = _await_exit(processes, seconds)
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


def _await_exit(processes: list[psutil.Process], timeout_seconds: float) -> list[psutil.Process]:
    """Return those that are still alive at the timeout."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        processes = [process for process in processes if _is_alive(process)]
        if not processes or time.monotonic() >= deadline:
            return processes
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _own_address(node: dict[str, Any]) -> str:
    """The address at which this host was reached, so that Ray need not find one by way of a DNS server."""
    ssh_connection = os.environ.get("SSH_CONNECTION", "").split()  # The client's address and port, then the server's.
    if node["over_ssh"] and len(ssh_connection) > 2:
        return ssh_connection[2]
    if node["head"] is None:
        return World.address
    host, _, port = node["head"].rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS) as connection:
        return str(connection.getsockname()[0])


def _is_port_open(address: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((address, port), 1):
        return True
    return False


def _log_tail(record_file: Path) -> str:
    with suppress(OSError):
        lines = record_file.with_suffix(".log").read_text(errors="replace").splitlines()
        return "\n".join(lines[-12:])
    return "It left no log."


if __name__ == "__main__":
    verbs = {"start": start, "serve": serve, "stop": stop, "check": check, "survey": survey}
    verb = verbs[sys.argv[1]]
    try:
        reply = verb(json.load(sys.stdin))
    except (MeshwrightError, OSError) as error:
        reply = {"error": str(error), "is_mistake": isinstance(error, UsageError)}
    print(f"\n{json.dumps(reply)}", flush=True)
