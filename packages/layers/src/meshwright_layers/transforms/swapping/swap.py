"""What a swap is, and the plan's settings that swaps hand to the ops."""

from collections.abc import Callable
from dataclasses import dataclass

from meshwright import Plan, UsageError
from meshwright_layers.nn.attention_op import AttentionOp
from meshwright_layers.options import KernelOptions, PortableOptions


@dataclass(frozen=True)
class Swap:
    """A module, or a step inside one, that could be replaced by an op.

    Attributes:
        name: The module's path.
        op: The op's name, or else the plan's key that the swap serves.
        detail: For the report: what it becomes, or why it cannot be swapped.
        apply: Makes the swap. None if it cannot be made.
    """

    name: str
    op: str | None
    detail: str
    apply: Callable[[], None] | None = None


def kernels_of(plan: Plan) -> KernelOptions:
    """The plan's [kernels]. A tile size in [portable] selects that kernel for its op."""
    sized_ops = portable_keys(plan)
    for op, key in sized_ops.items():
        name = getattr(plan.kernels, op)
        if name not in (None, "portable"):
            raise UsageError(
                f'portable.{key} is for the portable kernel, and kernels.{op} = "{name}". Remove one. '
                "The sizes of other kernels are triton.tiles and pallas.blocks."
            )
    kernels: KernelOptions = plan.kernels.model_copy(update=dict.fromkeys(sized_ops, "portable"))
    return kernels


def portable_keys(plan: Plan) -> dict[str, str]:
    """For each op whose tile size [portable] sets, a key that sets it."""
    portable = plan.section(PortableOptions)
    return {} if portable is None else portable.keys_by_op()


def attention_settings(plan: Plan) -> AttentionOp:
    """The plan's kernels for attention, and its [attention]."""
    kernels = kernels_of(plan)
    options = dict(plan.attention or ())
    return AttentionOp(kernels.attention, kernels.attention_backward, kernels.decode_attention, **options)
