"""Which processes have a module's weights, where a pipeline gives each process only its stage."""

from typing import NamedTuple

from meshwright.modules.keys import Key

__all__ = ["HOLDERS", "Holders"]


class Holders(NamedTuple):
    """The processes that have a module's own parameters and buffers. In all others, the parameters stay abstract.

    Attributes:
        ranks: Their ranks, in ascending order.
        position: This process's index among them, or None if it is not one.
    """

    ranks: tuple[int, ...]
    position: int | None

    @property
    def is_here(self) -> bool:
        """Whether this process is one of them."""
        return self.position is not None


#: In PyTorch, on each module that only some stages of a pipeline have.
HOLDERS = Key[Holders]("holders")
