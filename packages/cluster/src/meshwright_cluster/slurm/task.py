"""A task of srun, which keeps one worker. Its one argument is the supervisor's port."""

import os
import signal
import socket
import sys
import threading
from contextlib import closing, suppress
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from meshwright_cluster.workers.agent import WorkerAgent, host_defaults, stop

KEY = "MESHWRIGHT_SUPERVISOR_KEY"


def main() -> None:
    key = os.environ.pop(KEY).encode()
    sending = threading.Lock()
    caller = socket.create_connection((os.environ["SLURM_LAUNCH_NODE_IPADDR"], int(sys.argv[1])))
    address = caller.getsockname()[0]
    supervisor = Connection(caller.detach())
    answer_challenge(supervisor, key)
    deliver_challenge(supervisor, key)

    def send(message: Any) -> None:
        with sending, suppress(OSError):
            supervisor.send(message)

    with closing(WorkerAgent(send, captures=True)) as keeper, suppress(EOFError, OSError):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, frame: keeper.tell(number))
        site = keeper.site(os.environ["SLURMD_NODENAME"], address)
        send((int(os.environ["SLURM_PROCID"]), site))
        while True:
            match supervisor.recv():
                case "start", assignment, environ:
                    keeper.start(assignment, {**host_defaults(site), **os.environ, **environ})
                case "tell", order:
                    keeper.tell(order)
                case ("answer",):
                    if lost := keeper.answer():
                        send(lost)
                    send(None)
                case "stop", grace, gently:
                    return stop([keeper], grace, gently=gently)


if __name__ == "__main__":
    main()
