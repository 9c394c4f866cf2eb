"""The engines for JAX."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import jax
from flax import nnx

from meshwright import Plan
from meshwright.interfaces import Policy
from meshwright.runtime.jax import JaxRun
from meshwright.runtime.run import active
from meshwright.world import detect
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.engine.jax.engine import JaxEngine
from meshwright_train.finetune.engine.jax.offloading import OffloadingJaxEngine
from meshwright_train.finetune.engine.tasks import Task


def create_engine(model: nnx.Module, plan: Plan, task: Task) -> Engine:
    run = active.run or JaxRun(plan)
    kind = OffloadingJaxEngine if getattr(plan.section("sharding"), "offloads", False) else JaxEngine
    return kind(model, plan, cast(JaxRun, run), task)


def global_settings(policy: Policy | None) -> AbstractContextManager[Any]:
    """Enable 64-bit types, if the precision has any.

    A process that is alone also runs a CPU's programs in its main thread, unless JAX has started. For any other thread,
    glibc maps a step's memory anew each time, and a tenth of a small model's step goes into touching it.
    """
    world = detect()
    if (world is None or world.size == 1) and "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    needs_x64 = policy is not None and "float64" in (policy.params, policy.output)
    return jax.enable_x64() if needs_x64 else nullcontext()
