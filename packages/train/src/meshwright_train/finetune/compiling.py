"""Compiles the training step for TPUs that are not there."""

import math
import re
from importlib import import_module
from typing import Any

from meshwright import Plan
from meshwright.accelerators.topologies import Topology
from meshwright.errors import summary
from meshwright_layers import Pretrained
from meshwright_train.finetune.engine import Engine, global_settings

_KERNEL = re.compile(r'custom_call_target="tpu_custom_call".*?op_name="[^"]*?(\w+)\W*/pallas_call')
_TRANSFER = re.compile(r'= \((\w+)\[([\d,]*)\].* send\(.*_xla_megascale_transfer_type="(\w+)"')


def _programs(plan: Plan, topology: Topology) -> dict[str, tuple[Any, int]]:
    """The step's programs, each with the bytes that a device holds beside its arguments. The plan is complete."""
    devices = import_module("meshwright.accelerators.topologies.jax").devices_of(topology)
    with global_settings(plan), plan.mesh.start_abstract(plan, devices):
        pretrained = Pretrained(plan)
        engine: Any = Engine.create(pretrained.model, pretrained.plan)
        programs: dict[str, tuple[Any, int]] = engine.compile_ahead()
    return programs


def report(plan: Plan, topology: Topology) -> dict[str, Any]:
    """The compiler's account of a device's peak memory, the kernels, and the transfers between slices."""
    try:
        programs = _programs(plan, topology)
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"fits": False, "problem": summary(error).partition("RESOURCE_EXHAUSTED: ")[2]}
    peaks = []
    for program, beside in programs.values():
        found = program.memory_analysis()
        state = beside + found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
        temporaries = found.temp_size_in_bytes + found.generated_code_size_in_bytes
        peaks.append({"state": state, "temporaries": temporaries, "total": state + temporaries})
    text = "\n".join(program.as_text() for program, _ in programs.values())
    transfers = [
        {"kind": kind.lower(), "dtype": dtype, "elements": math.prod(map(int, re.findall(r"\d+", shape)))}
        for dtype, shape, kind in _TRANSFER.findall(text)
    ]
    return {
        "fits": True,
        "bytes_per_device": max(peaks, key=lambda peak: peak["total"]),
        "kernels": sorted(set(_KERNEL.findall(text))),
        "between_slices": transfers,
    }
