"""The hosts of a cluster, from flags, a file or a SLURM allocation, and how each is reached."""

import os
import re
import shlex
import socket
import sys
from collections import Counter
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from meshwright import UsageError
from meshwright.accelerators.topologies import Topology
from meshwright.options import Options, PlanPath, validate
from meshwright.plan_files import read_values
from meshwright_cluster.host_lists import expand_counts, expand_hosts
from meshwright_cluster.ray.settings import Slice
from meshwright_cluster.slurm.following import slurm

#: What Ray takes as a label's value.
LABEL = r"^[A-Za-z0-9]([A-Za-z0-9_.-]{0,38}[A-Za-z0-9])?$"
_NODE = "-P", "-m", f"{__package__}.node"
_SSH_KEYS = ("user", "ssh_port", "identity", "known_hosts")


class Host(Options):
    """An entry in the list of hosts of `meshwright cluster up`."""

    host: str | None = Field(None, min_length=1)
    """Its name for SSH. If absent, this machine."""
    user: str | None = Field(None, min_length=1)
    """The user who logs in. If absent, SSH's own choice."""
    ssh_port: int | None = Field(None, gt=0, lt=2**16)
    """Its SSH server's port. If absent, SSH's own choice."""
    identity: PlanPath | None = None
    """A private key for SSH. If absent, SSH's own."""
    known_hosts: PlanPath | None = None
    """A file of host keys, instead of SSH's own. A host whose key is not known is refused."""
    python: str | None = Field(None, min_length=1)
    """Its Python, with Meshwright and Ray; a relative path starts at its home. If absent, this one's path."""
    address: str | None = Field(None, min_length=1)
    """Its IP address for Ray. If absent, where SSH reached it."""
    cpus: int | None = Field(None, ge=0)
    """The CPUs that it offers, whatever it has. If absent, all."""
    gpus: int | None = Field(None, ge=0)
    """How many GPUs Ray must find there."""
    tpu: str | None = None
    """The kind of its slice, such as `v5e:4x4`. List a slice's hosts by worker id."""
    slice: str | None = Field(None, pattern=LABEL)
    """The name of its slice. Hosts without one fill slices in order."""
    resources: dict[str, PositiveFloat] = {}  # noqa: RUF012 - pydantic copies it
    """Further Ray resources that it offers, by name."""

    @field_validator("host", "user", "address", "slice", mode="before")
    @classmethod
    def _refuse_numbers(cls, value: Any) -> Any:
        if isinstance(value, int | float):  # YAML reads 10.10 as 10.1.
            raise ValueError("it should be text, in quotes")
        return value

    @field_validator("tpu")
    @classmethod
    def _check_topology(cls, name: str | None) -> str | None:
        return name if name is None else str(Topology.parse(name))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.slice and not self.tpu:
            raise ValueError(f"The slice {self.slice} needs its kind. Give tpu, such as v5e:4x4.")
        if self.host is None and (given := [key for key in _SSH_KEYS if getattr(self, key)]):
            raise ValueError(f"{given[0]} is for SSH, and no host is named. Name one, or remove it.")
        return self

    def __str__(self) -> str:
        return self.host or "this host"

    def expected(self) -> dict[str, float]:
        wanted = {"CPU": self.cpus, "GPU": self.gpus, "TPU": self.tpu and Slice(self.tpu).chips_each}
        return self.resources | {key: float(amount) for key, amount in wanted.items() if amount}

    def command(self, verb: str, *, over_ssh: bool) -> list[str]:
        """What runs the node's program there."""
        program = [self.python or sys.executable, *_NODE, verb]
        if self.host is None or not over_ssh:
            return program
        options = {"BatchMode": "yes", "StrictHostKeyChecking": "yes", "ConnectTimeout": "20"}
        for key, path in (("IdentityFile", self.identity), ("UserKnownHostsFile", self.known_hosts)):
            if path is not None:  # ssh splits such a value at spaces, and expands %.
                options[key] = '"' + re.sub(r'(["\\])', r"\\\1", str(path)).replace("%", "%%") + '"'
        flags = [f"-o{key}={value}" for key, value in options.items()]
        flags += [word for flag, x in (("-l", self.user), ("-p", self.ssh_port)) if x for word in (flag, str(x))]
        return ["ssh", "-T", *flags, "--", self.host, shlex.join(program)]

    def step(self) -> list[str]:
        """What runs a node for as long as the allocation lasts."""
        shape = "--nodes=1", "--ntasks=1", f"--nodelist={self.host}", f"--cpus-per-task={max(1, self.cpus or 1)}"
        return ["srun", "--overlap", "--export=ALL", "--cpu-bind=none", *shape, *self.command("serve", over_ssh=False)]


def from_file(path: Path, defaults: dict[str, Any]) -> list[Host]:
    entries = read_values(path, "list of hosts")
    if isinstance(entries, dict) and entries.keys() == {"hosts"}:
        entries = entries["hosts"]
    if not isinstance(entries, list) or not entries:
        raise UsageError(f"{path} should be a list of hosts, with lines such as `- host: node1`.")
    hosts = []
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict | str):
            raise UsageError(f"{path}, entry {number}: {entry!r} is no host. Write a name in quotes, or keys.")
        if isinstance(entry, dict) and entry.get("host", "") is None:
            raise UsageError(f"{path}, entry {number}: host is empty. Name one, or for this machine remove the key.")
        try:
            hosts.append(make_host(defaults | ({"host": entry} if isinstance(entry, str) else entry)))
        except UsageError as error:
            raise UsageError(f"{path}, entry {number}: {error}") from None
    return hosts


def from_allocation(defaults: dict[str, Any]) -> list[Host]:
    if "SLURM_JOB_NODELIST" not in os.environ:
        raise UsageError("--slurm works inside an allocation. Run it in a batch script, or under salloc.")
    if given := [key for key in (*_SSH_KEYS, "address") if key in defaults]:
        raise UsageError(f"--slurm reaches the nodes with srun. Remove --{given[0].replace('_', '-')}.")
    hosts = []
    names = expand_hosts(os.environ["SLURM_JOB_NODELIST"])
    for name, cpus in zip(names, expand_counts(os.environ["SLURM_JOB_CPUS_PER_NODE"]), strict=True):
        found = re.search(r"NodeAddr=(\S+)", slurm("scontrol", "show", "node", name).stdout)
        try:
            address = socket.gethostbyname(found[1] if found else name)
        except OSError as error:
            raise UsageError(f"The node {name} has no address here ({error}). List the hosts in a file.") from None
        hosts.append(make_host({"host": name, "address": address, "cpus": cpus} | defaults))
    return hosts


def make_host(values: dict[str, Any]) -> Host:
    try:
        return validate(Host, values, "")
    except UsageError as error:
        raise UsageError(str(error).replace("The plan has no key", "A host has no key")) from None


def tpu_variables(cluster: str, hosts: list[Host]) -> list[dict[str, str]]:
    """A slice's hosts are listed in the order of their worker ids. Those with no `slice` fill one after another."""
    unnamed = Counter[str]()
    counts = Counter[str]()
    kinds = dict[str, Slice]()
    found = list[dict[str, str]]()
    for host in hosts:
        if host.tpu is None:
            found.append({})
            continue
        kind = Slice(host.tpu)
        name = host.slice or f"{cluster}-{kind.pod_type}-{unnamed[kind.pod_type] // kind.hosts}"
        unnamed[kind.pod_type] += host.slice is None
        if kinds.setdefault(name, kind).pod_type != kind.pod_type:
            raise UsageError(f"The hosts of the slice {name} name different kinds of TPU. Give them the same.")
        found.append(kind.variables(name, counts[name]))
        counts[name] += 1
    for name, kind in kinds.items():
        if counts[name] != kind.hosts:
            raise UsageError(
                f"A {kind.pod_type} has {kind.hosts} host(s), and {counts[name]} are listed for {name}. List each once."
            )
    return found
