"""The world: a process's rank among the others, as the launcher that started them tells it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from meshwright.errors import UsageError
from meshwright.registry import registry

__all__ = ["World", "detect", "endpoint", "number"]


@dataclass(frozen=True)
class World:
    """A process's rank among a run's processes, and where they meet. By default it is alone.

    Attributes:
        rank: This process's rank, from 0.
        size: The world size: the number of processes.
        local_rank: Its rank among those on its host.
        local_size: The number of processes on its host.
        address: The host at which the processes meet, as in MASTER_ADDR.
        port: The port there.
        rendezvous: A file at which torch's processes meet instead.
        delegated: Whether only the framework can find the others, as on a TPU VM that keeps them in its metadata.
        is_launched: False where the variables only describe the hosts, so that no other process need have been
            started.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = "127.0.0.1"
    port: int = 29500
    rendezvous: str | None = None
    delegated: bool = False
    is_launched: bool = field(default=True, compare=False)

    def __post_init__(self) -> None:
        if not (0 <= self.rank < self.size and 0 <= self.local_rank < self.local_size <= self.size):
            raise UsageError(
                f"The environment makes this process rank {self.rank} of {self.size}, and {self.local_rank} of "
                f"{self.local_size} on its host, which cannot be. Check the launcher's variables."
            )


def detect() -> World | None:
    """Detect the launcher: the `World` of the first launch environment that recognises this process, or None."""
    for entry in sorted(registry().entries("launch_environments"), key=lambda entry: -entry.description.priority):
        world: World | None = registry().unique("launch_environments", entry).load()(os.environ)
        if world is not None:
            return world
    return None


def endpoint(host: str, port: int) -> str:
    """Format a host and a port as "host:port".

    Args:
        host: A name or an address. An IPv6 address gets brackets.
        port: The port.
    """
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def number(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    """Read an integer from a launcher's environment variable, or raise a `UsageError`.

    Args:
        environ: The environment.
        name: The variable's name.
        default: The value if it is not set. With None, it must be set.
    """
    if name not in environ and default is not None:
        return default
    try:
        return int(environ[name])
    except (KeyError, ValueError):
        given = repr(environ[name]) if name in environ else "not set"
        raise UsageError(f"The launcher's variable {name} should be a whole number, and is {given}. Set it.") from None


def from_torchrun(environ: Mapping[str, str]) -> World | None:
    """RANK, WORLD_SIZE and MASTER_ADDR, which torchrun, our executors and many others set."""
    if "RANK" not in environ or "WORLD_SIZE" not in environ:
        return None
    size = number(environ, "WORLD_SIZE")
    local_rank = number(environ, "LOCAL_RANK", 0)
    if size > 1 and not environ.get("MASTER_ADDR"):
        raise UsageError(f"WORLD_SIZE is {size}, but MASTER_ADDR is not set. Set it to the host of rank 0.")
    # A launcher that numbers a host's processes without counting them is taken to have one host.
    local_size = number(environ, "LOCAL_WORLD_SIZE", size if "LOCAL_RANK" in environ else 1)
    address = environ.get("MASTER_ADDR", World.address)
    port = number(environ, "MASTER_PORT", World.port)
    rank = number(environ, "RANK")
    return World(rank, size, local_rank, local_size, address, port, environ.get("MESHWRIGHT_RENDEZVOUS"))
