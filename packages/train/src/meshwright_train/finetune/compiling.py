"""Ahead-of-time compilation of the training step, for a TPU topology that this machine does not have."""

import math
import re
from typing import TYPE_CHECKING, Any

from meshwright import Plan
from meshwright.accelerators.topologies import Topology
from meshwright.errors import summary
from meshwright.runtime.starting import MeshSection
from meshwright_layers import Pretrained
from meshwright_train.finetune.engine import Engine, global_settings

if TYPE_CHECKING:
    from meshwright_train.finetune.engine.jax.engine import Program

_KERNEL = re.compile(r'custom_call_target="tpu_custom_call".*?op_name="[^"]*?(\w+)\W*/pallas_call')
_TRANSFER = re.compile(r'= \((\w+)\[([\d,]*)\].* send\(.*_xla_megascale_transfer_type="(\w+)"')


def compiler_report(plan: Plan, topology: Topology) -> dict[str, Any]:
    """The compiler's account of a device's peak memory, the kernels, and the transfers between slices.

    Args:
        plan: A plan for JAX, with its sequence length and micro-batch size filled in.
        topology: The TPUs to compile for.
    """
    try:
        programs = _compile_step(plan, topology)
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"fits": False, "problem": summary(error).partition("RESOURCE_EXHAUSTED: ")[2]}
    peaks = [_peak_memory(program) for program in programs]
    hlo = "\n".join(program.compiled.as_text() for program in programs)
    return {
        "fits": True,
        "bytes_per_device": max(peaks, key=lambda peak: peak["total"]),
        "kernels": sorted(set(_KERNEL.findall(hlo))),
        "between_slices": _transfers_between_slices(hlo),
    }


def _compile_step(plan: Plan, topology: Topology) -> list["Program"]:
    from meshwright.accelerators.topologies.jax import devices_of
    from meshwright_train.finetune.engine.jax.engine import JaxEngine

    devices = devices_of(topology)
    mesh: MeshSection = plan.mesh
    with global_settings(plan), mesh.start_abstract(plan, devices):
        pretrained = Pretrained(plan)
        engine = Engine.create(pretrained.model, pretrained.plan)
        assert isinstance(engine, JaxEngine)
        return list(engine.compile_ahead().values())


def _peak_memory(program: "Program") -> dict[str, int]:
    memory = program.compiled.memory_analysis()
    arguments_and_outputs = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    state = program.other_state_bytes + arguments_and_outputs
    temporaries = memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    return {"state": state, "temporaries": temporaries, "total": state + temporaries}


def _transfers_between_slices(hlo: str) -> list[dict[str, Any]]:
    transfers = []
    for dtype, shape, collective in _TRANSFER.findall(hlo):
        sizes = map(int, re.findall(r"\d+", shape))
        transfers.append({"kind": collective.lower(), "dtype": dtype, "elements": math.prod(sizes)})
    return transfers
