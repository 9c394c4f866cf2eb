"""A task of srun, which is one worker's agent. Its one argument is the supervisor's port."""

import os
import signal
import socket
import sys
import threading
from contextlib import closing, suppress
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from meshwright_cluster.workers.agent import WorkerAgent, host_defaults, stop_workers

#: The variable with the secret by which a task and its supervisor know each other.
AUTH_KEY_VARIABLE = "MESHWRIGHT_SUPERVISOR_KEY"


def main() -> None:
    auth_key = os.environ.pop(AUTH_KEY_VARIABLE).encode()
    supervisor_socket = socket.create_connection((os.environ["SLURM_LAUNCH_NODE_IPADDR"], int(sys.argv[1])))
    local_address = supervisor_socket.getsockname()[0]
    supervisor = Connection(supervisor_socket.detach())
    answer_challenge(supervisor, auth_key)
    deliver_challenge(supervisor, auth_key)
    send_lock = threading.Lock()

    def send(message: Any) -> None:
        with send_lock, suppress(OSError):
            supervisor.send(message)

    with closing(WorkerAgent(send, capture_output=True)) as agent, suppress(EOFError, OSError):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, frame: agent.send(number))
        site = agent.prepare_site(os.environ["SLURMD_NODENAME"], local_address)
        send((int(os.environ["SLURM_PROCID"]), site))
        while True:
            match supervisor.recv():
                case "start", assignment, environ:
                    agent.start(assignment, {**host_defaults(site), **os.environ, **environ})
                case "order", order:
                    agent.send(order)
                case ("check_health",):
                    if lost := agent.check_health():
                        send(lost)
                    send(None)
                case "stop", grace_seconds, graceful:
                    stop_workers([agent], grace_seconds, graceful=graceful)
                    return


if __name__ == "__main__":
    main()
