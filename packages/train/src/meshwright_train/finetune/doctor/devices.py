"""Checks the devices that a framework finds, and an all-reduce among them."""

from collections.abc import Iterator

import numpy as np

from meshwright import Plan, launch, modules, start
from meshwright.accelerators import cpu, unused_gpu_warning
from meshwright.registry import registry
from meshwright_train.finetune.doctor import amx
from meshwright_train.finetune.doctor.check import Check


def checks(framework: str) -> Iterator[Check]:
    """Each device with its free memory, any GPU that the framework misses, and `collective` if there are several."""
    backend = modules.backend(framework)
    devices = backend.local_devices()
    lines = [f"{backend.name_of(device)}, with {backend.free_bytes(device) / 1e9:.1f} GB free" for device in devices]
    if gpu_warning := unused_gpu_warning(framework, backend.kind_of(devices[0])):
        lines.append(gpu_warning)
    yield Check(f"{framework} devices", "warning" if gpu_warning else "ok", "\n".join(lines))
    if backend.kind_of(devices[0]) == "cpu" and cpu.has_amx():
        yield amx.check(framework)
    if len(devices) > 1:
        yield collective(framework, len(devices))


def collective(framework: str, devices: int) -> Check:
    """Check that a mean over so many devices is right."""
    name = f"{framework} collective"
    if not {"mesh", "executor"} <= set(registry().names("sections")):
        return Check(name, "warning", "Several devices need the packages meshwright-sharding and meshwright-cluster.")
    # JAX drives all of a host's devices from one process.
    workers = devices if framework == "torch" else 1
    plan = Plan(framework=framework, mesh=f"dp:{devices}", executor={"workers": workers})
    means = launch(_mean_of_ranks, plan, devices)
    expected = (devices - 1) / 2
    if np.allclose(means, expected):
        return Check(name, "ok", f"A mean over {devices} devices is right.")
    advice = "Check the links between them. With NCCL, try NCCL_P2P_DISABLE=1."
    return Check(name, "failed", f"A mean over {devices} devices gave {means}, and not {expected}. {advice}")


def _mean_of_ranks(plan: Plan, devices: int) -> float:
    with start(plan) as run:
        ranks = run.shard_batch(np.arange(devices, dtype=np.float32))
        return float(run.mean(ranks))
