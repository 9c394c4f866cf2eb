"""The devices that a framework finds, and a collective among them."""

from collections.abc import Iterator

import numpy as np

from meshwright import Plan, launch, start
from meshwright.accelerators import missed_gpu
from meshwright.modules import backend
from meshwright.registry import registry
from meshwright_train.finetune.doctor.check import Check


def checks(framework: str) -> Iterator[Check]:
    half = backend(framework)
    devices = half.local_devices()
    lines = [f"{half.name_of(device)}, with {half.free_bytes(device) / 1e9:.1f} GB free" for device in devices]
    missed = missed_gpu(framework, half.kind_of(devices[0]))
    yield Check(f"{framework} devices", "warning" if missed else "ok", "\n".join([*lines, missed] if missed else lines))
    if len(devices) > 1:
        yield collective(framework, len(devices))


def collective(framework: str, devices: int) -> Check:
    name = f"{framework} collective"
    if not {"mesh", "executor"} <= set(registry().names("sections")):
        return Check(name, "warning", "Several devices need the packages meshwright-sharding and meshwright-cluster.")
    # JAX drives all of a host's devices from one process.
    plan = Plan(framework=framework, mesh=f"dp:{devices}", executor={"workers": devices if framework == "torch" else 1})
    means = launch(_mean_of_ranks, plan, devices)
    wanted = (devices - 1) / 2
    if np.allclose(means, wanted):
        return Check(name, "ok", f"A mean over {devices} devices is right.")
    advice = "Check the links between them. With NCCL, try NCCL_P2P_DISABLE=1."
    return Check(name, "failed", f"A mean over {devices} devices gave {means}, and not {wanted}. {advice}")


def _mean_of_ranks(plan: Plan, devices: int) -> float:
    with start(plan) as run:
        return float(run.mean(run.shard_batch(np.arange(devices, dtype=np.float32))))
