"""Compiles the kernels for TPUs that are not there."""

from collections.abc import Sequence
from typing import Any

import click
import jax

from meshwright.accelerators.topologies import GENERATIONS, Topology
from meshwright.accelerators.topologies.jax import devices_of
from meshwright.errors import summary
from meshwright_kernels_tpu.bench.jax.programs import Sizes, programs


def compile_for(generation: str, function: Any, *arguments: Any) -> Any:
    """Compile for one chip of that generation. Only the arguments' shapes and dtypes count."""
    mesh = jax.sharding.Mesh(devices_of(Topology(generation, (1,) * GENERATIONS[generation])), ("chip",))
    replicated = jax.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated), arguments)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function).lower(*shapes).compile()


def compile_all(generations: Sequence[str], ops: Sequence[str]) -> dict[str, Any]:
    compiled = {generation: list[str]() for generation in generations}
    failures = []
    cases = [
        (program, dtype) for op in ops for dtype in ("bfloat16", "float32") for program in programs(op, Sizes(), dtype)
    ]
    for generation, names in compiled.items():
        for program, dtype in cases:
            name = f"{program.name}, {dtype}"
            click.echo(f"Compiling for {generation}: {name}", err=True)
            try:
                compile_for(generation, program.function(program.kernel), jax.eval_shape(program.arrays))
                names.append(name)
            except Exception as error:
                failures.append(f"{generation}, {name}: {summary(error)}")
    return {"compiled": compiled, "failures": failures}
