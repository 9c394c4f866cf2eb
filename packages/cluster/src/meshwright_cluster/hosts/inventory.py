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
from meshwright_cluster.slurm.programs import run_slurm

#: What Ray takes as a label's value.
LABEL_PATTERN = r"^[A-Za-z0-9]([A-Za-z0-9_.-]{0,38}[A-Za-z0-9])?$"
_SSH_KEYS = ("user", "ssh_port", "identity", "known_hosts")


class Host(Options):
    """An entry in the list of hosts of `meshwright cluster up`."""

    host: str | None = Field(None, min_length=1)
    """The host's name for SSH. If absent, this machine."""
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
    """The topology of its TPU slice, such as `v5e:4x4`. List a slice's hosts by worker id."""
    slice: str | None = Field(None, pattern=LABEL_PATTERN)
    """The name of its TPU slice. Hosts without one fill slices in order."""
    resources: dict[str, PositiveFloat] = {}  # noqa: RUF012 - pydantic copies it
    """Custom Ray resources that it offers, by name."""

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
        ssh_keys = [key for key in _SSH_KEYS if getattr(self, key)]
        if self.host is None and ssh_keys:
            raise ValueError(f"{ssh_keys[0]} is for SSH, and no host is named. Name one, or remove it.")
        return self

    def __str__(self) -> str:
        return self.host or "this host"

    def offered_resources(self) -> dict[str, float]:
        """What its node is told to offer, beside what Ray detects."""
        resources = dict(self.resources)
        if self.cpus is not None:
            resources["CPU"] = self.cpus
        return resources

    def expected_resources(self) -> dict[str, float]:
        """What its node must have once it has started."""
        tpu_chips = Slice(self.tpu).chips_per_host if self.tpu else None
        devices = {"CPU": self.cpus, "GPU": self.gpus, "TPU": tpu_chips}
        return self.resources | {name: float(amount) for name, amount in devices.items() if amount}

    def node_command(self, verb: str, *, over_ssh: bool) -> list[str]:
        """The command that runs a verb of `node.py` on this host."""
        command = [self.python or sys.executable, "-P", "-m", f"{__package__}.node", verb]
        if self.host is None or not over_ssh:
            return command
        return ["ssh", "-T", *self._ssh_flags(), "--", self.host, shlex.join(command)]

    def srun_command(self) -> list[str]:
        """The command that runs this host's node as a job step, for as long as the allocation lasts."""
        resources = ["--nodes=1", "--ntasks=1", f"--nodelist={self.host}", f"--cpus-per-task={self.cpus or 1}"]
        serve = self.node_command("serve", over_ssh=False)
        return ["srun", "--overlap", "--export=ALL", "--cpu-bind=none", *resources, *serve]

    def _ssh_flags(self) -> list[str]:
        flags = ["-oBatchMode=yes", "-oStrictHostKeyChecking=yes", "-oConnectTimeout=20"]
        if self.identity is not None:
            flags.append(f"-oIdentityFile={_quote_for_ssh(self.identity)}")
        if self.known_hosts is not None:
            flags.append(f"-oUserKnownHostsFile={_quote_for_ssh(self.known_hosts)}")
        if self.user:
            flags += ["-l", self.user]
        if self.ssh_port:
            flags += ["-p", str(self.ssh_port)]
        return flags


def from_file(path: Path, defaults: dict[str, Any]) -> list[Host]:
    """The hosts that a file lists. `defaults` has values for the keys that an entry lacks."""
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
        values = {"host": entry} if isinstance(entry, str) else entry
        try:
            hosts.append(make_host(defaults | values))
        except UsageError as error:
            raise UsageError(f"{path}, entry {number}: {error}") from None
    return hosts


def from_allocation(defaults: dict[str, Any]) -> list[Host]:
    """The nodes of the SLURM allocation that this process runs in."""
    if "SLURM_JOB_NODELIST" not in os.environ:
        raise UsageError("--slurm works inside an allocation. Run it in a batch script, or under salloc.")
    if conflicting := [key for key in (*_SSH_KEYS, "address") if key in defaults]:
        raise UsageError(f"--slurm reaches the nodes with srun. Remove --{conflicting[0].replace('_', '-')}.")
    hosts = []
    names = expand_hosts(os.environ["SLURM_JOB_NODELIST"])
    for name, cpus in zip(names, expand_counts(os.environ["SLURM_JOB_CPUS_PER_NODE"]), strict=True):
        hosts.append(make_host({"host": name, "address": _slurm_node_address(name), "cpus": cpus} | defaults))
    return hosts


def make_host(values: dict[str, Any]) -> Host:
    try:
        return validate(Host, values, "")
    except UsageError as error:
        raise UsageError(str(error).replace("The plan has no key", "A host has no key")) from None


def tpu_variables(cluster_name: str, hosts: list[Host]) -> list[dict[str, str]]:
    """For each host, the variables that tell Ray its TPU slice and worker id.

    A slice's hosts are listed in the order of their worker ids. Those with no `slice` fill one after another.
    """
    unnamed_hosts_by_pod_type = Counter[str]()
    hosts_by_slice = Counter[str]()
    slices: dict[str, Slice] = {}
    variables: list[dict[str, str]] = []
    for host in hosts:
        if host.tpu is None:
            variables.append({})
            continue
        tpu_slice = Slice(host.tpu)
        name = host.slice
        if name is None:
            slice_number = unnamed_hosts_by_pod_type[tpu_slice.pod_type] // tpu_slice.hosts
            name = f"{cluster_name}-{tpu_slice.pod_type}-{slice_number}"
            unnamed_hosts_by_pod_type[tpu_slice.pod_type] += 1
        if slices.setdefault(name, tpu_slice).pod_type != tpu_slice.pod_type:
            raise UsageError(f"The hosts of the slice {name} name different kinds of TPU. Give them the same.")
        variables.append(tpu_slice.variables(name, worker_id=hosts_by_slice[name]))
        hosts_by_slice[name] += 1
    for name, tpu_slice in slices.items():
        if hosts_by_slice[name] != tpu_slice.hosts:
            raise UsageError(
                f"A {tpu_slice.pod_type} has {tpu_slice.hosts} host(s), and {hosts_by_slice[name]} are listed for "
                f"{name}. List each once."
            )
    return variables


def _quote_for_ssh(path: Path) -> str:
    """ssh splits an option's value at spaces, and expands %."""
    escaped = re.sub(r'(["\\])', r"\\\1", str(path)).replace("%", "%%")
    return f'"{escaped}"'


def _slurm_node_address(name: str) -> str:
    match = re.search(r"NodeAddr=(\S+)", run_slurm("scontrol", "show", "node", name).stdout)
    try:
        return socket.gethostbyname(match[1] if match else name)
    except OSError as error:
        raise UsageError(f"The node {name} has no address here ({error}). List the hosts in a file.") from None
