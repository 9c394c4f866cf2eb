"""Either framework's out-of-memory error, turned into the settings that would help."""

from collections.abc import Iterator
from contextlib import contextmanager

from meshwright import MeshwrightError, Plan

MEMORY_ERRORS = MemoryError, RuntimeError, ValueError
_SIGNS = ("out of memory", "can't allocate memory", "cannot allocate memory", "resource_exhausted", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _SIGNS)


@contextmanager
def explaining_memory(plan: Plan, *, training: bool, generating: bool = False) -> Iterator[None]:
    try:
        yield
    except MEMORY_ERRORS as error:
        if not is_out_of_memory(error):
            raise
        raise explained(plan, training=training, generating=generating) from error


def explained(plan: Plan, *, training: bool, generating: bool = False) -> MeshwrightError:
    is_fed = not generating
    remedies = {
        f"lower data.micro_batch_size (now {plan.data.micro_batch_size})": is_fed and plan.data.micro_batch_size != 1,
        f"lower generate.batch_size (now {plan.generate.batch_size})": generating and plan.generate.batch_size > 1,
        'set cache.quant = "int8"': generating and plan.cache.quant is None,
        "ask for fewer new tokens": generating,
        'set model.remat = "full"': training and plan.model.remat != "full",
        "train an adapter with [lora]": training and plan.lora is None,
        'quantize with quant.name = "nf4"': plan.section("quant") is None,
        'set optimizer.name = "adamw-8bit"': training and plan.lora is None and plan.optimizer.name == "adamw",
        'set precision.name = "bf16-mixed"': getattr(plan.section("precision"), "name", None) == "32-true",
        f"lower data.seq_len (now {plan.data.seq_len})": is_fed,
        "use more devices, as `meshwright plan --search` suggests": plan.section("mesh") is not None,
    }
    return MeshwrightError(f"Out of memory. To need less: {'; '.join(r for r, helps in remedies.items() if helps)}.")
