"""Turns either framework's out-of-memory (OOM) error into one that names the settings that would help."""

from collections.abc import Iterator
from contextlib import contextmanager

from meshwright import MeshwrightError, Plan

#: The types that an out-of-memory error may have. `is_out_of_memory` tells whether it is one.
MEMORY_ERRORS = (MemoryError, RuntimeError, ValueError)
_PHRASES = ("out of memory", "can't allocate memory", "cannot allocate memory", "resource_exhausted", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(phrase in str(error).lower() for phrase in _PHRASES)


@contextmanager
def explaining_out_of_memory(plan: Plan, *, training: bool, generating: bool = False) -> Iterator[None]:
    """Raise `out_of_memory_error` in the place of a framework's own."""
    try:
        yield
    except MEMORY_ERRORS as error:
        if not is_out_of_memory(error):
            raise
        raise out_of_memory_error(plan, training=training, generating=generating) from error


def out_of_memory_error(plan: Plan, *, training: bool, generating: bool = False) -> MeshwrightError:
    """An error that lists the changes to the plan that would need less memory."""
    remedies = "; ".join(_remedies(plan, training=training, generating=generating))
    return MeshwrightError(f"Out of memory. To need less: {remedies}.")


def _remedies(plan: Plan, *, training: bool, generating: bool) -> Iterator[str]:
    if generating:
        if plan.generate.batch_size > 1:
            yield f"lower generate.batch_size (now {plan.generate.batch_size})"
        if plan.cache.quant is None:
            yield 'set cache.quant = "int8"'
        yield "ask for fewer new tokens"
    elif plan.data.micro_batch_size != 1:
        yield f"lower data.micro_batch_size (now {plan.data.micro_batch_size})"
    if training and plan.model.remat not in ("full", "offload"):
        yield 'set model.remat = "full"'
    if training and plan.section("sharding") is not None and not plan.sharding.offloads:
        yield "offload with sharding.offload or sharding.offload_folder"
    trains_all_weights = training and plan.lora is None
    if trains_all_weights:
        yield "train an adapter with [lora]"
    if plan.section("quant") is None:
        yield 'quantize with quant.name = "nf4"'
    if trains_all_weights and plan.optimizer.name == "adamw":
        yield 'set optimizer.name = "adamw-8bit"'
    precision = plan.section("precision")
    if precision is not None and precision.name == "32-true":
        yield 'set precision.name = "bf16-mixed"'
    if not generating:
        yield f"lower data.seq_len (now {plan.data.seq_len})"
    if plan.section("mesh") is not None:
        yield "use more devices, as `meshwright plan --search` suggests"
