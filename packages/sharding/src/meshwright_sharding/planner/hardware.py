"""What the planner knows of each kind of device, from its maker's data sheet."""

import os
from dataclasses import dataclass, replace

from meshwright import UsageError
from meshwright.accelerators import cpu
from meshwright.errors import suggest


@dataclass(frozen=True)
class Hardware:
    """One kind of device. Its rate and its links only rank settings.

    Attributes:
        kind: "cuda", "tpu" or "cpu".
        memory: Bytes, with a GB as 10^9. Devices have 7% more, which is left to the runtime and to fragmentation.
        rate: Dense bf16 FLOP/s.
        fast_link: One device's bytes/s to the devices of its host or slice.
        slow_link: Its bytes/s to the others.
        linked: The number of devices in a host or slice.
    """

    name: str
    kind: str
    memory: float
    rate: float
    fast_link: float
    slow_link: float
    linked: int
    has_bf16: bool = True


_KNOWN = (
    Hardware("b200", "cuda", 180e9, 2250e12, 900e9, 50e9, 8),
    Hardware("h200", "cuda", 141e9, 989e12, 450e9, 50e9, 8),
    Hardware("h100", "cuda", 80e9, 989e12, 450e9, 50e9, 8),
    Hardware("a100", "cuda", 80e9, 312e12, 300e9, 25e9, 8),
    Hardware("a100-40", "cuda", 40e9, 312e12, 300e9, 25e9, 8),
    Hardware("l40s", "cuda", 48e9, 362e12, 25e9, 3e9, 8),
    Hardware("l4", "cuda", 24e9, 121e12, 25e9, 3e9, 8),
    Hardware("rtx5090", "cuda", 32e9, 209e12, 50e9, 1e9, 8),
    Hardware("rtx4090", "cuda", 24e9, 165e12, 25e9, 1e9, 8),
    Hardware("rtx3090", "cuda", 24e9, 71e12, 25e9, 1e9, 8),
    Hardware("t4", "cuda", 16e9, 65e12, 12e9, 1e9, 4, has_bf16=False),
    Hardware("v4", "tpu", 32e9, 275e12, 270e9, 6e9, 4096),
    Hardware("v5e", "tpu", 16e9, 197e12, 180e9, 3e9, 256),
    Hardware("v5p", "tpu", 95e9, 459e12, 540e9, 6e9, 6144),
    Hardware("v6e", "tpu", 32e9, 918e12, 360e9, 12e9, 256),
)


def find_hardware(name: str, devices: int, memory: float | None = None) -> Hardware:
    """Look hardware up by name, where "cpu" is this machine, shared by the devices. `memory` overrides the bytes."""
    known = {hardware.name: hardware for hardware in (*_KNOWN, _this_machine(devices))}
    if name.lower() not in known:
        raise UsageError(f"There is no hardware {name!r}. {suggest(name, known)} Or name a like one, with --memory.")
    hardware = known[name.lower()]
    return hardware if memory is None else replace(hardware, memory=memory)


def _this_machine(devices: int) -> Hardware:
    ram = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 16e9
    return Hardware(
        name="cpu",
        kind="cpu",
        memory=ram / devices,
        rate=4e11 * (os.cpu_count() or 1) / devices,
        fast_link=1e9,
        slow_link=1e9,
        linked=devices,
        has_bf16=cpu.has_bf16(),
    )
