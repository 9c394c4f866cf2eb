"""The portable kernels: made of the framework's own operations, they run wherever it does."""

from collections.abc import Callable
from dataclasses import dataclass

from meshwright.preparation import Preparation


@dataclass
class _Settings:
    """The plan's [portable]. It holds for the process, since a kernel does not know which model calls it."""

    query_block: int | None = None
    key_block: int | None = None
    loss_chunk: int | None = None


settings = _Settings()


def adopt(preparation: Preparation) -> Callable[[], None]:
    """The transform that makes the plan's [portable] this process's settings."""

    def apply() -> None:
        defaults = vars(_Settings())
        vars(settings).update(preparation.plan.portable or defaults)

    return apply
