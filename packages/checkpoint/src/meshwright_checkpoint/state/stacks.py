"""Optimizer state that has no parameter's shape, such as Adafactor's factors, in a form for both frameworks."""

from meshwright import Record, StateMap, static
from meshwright.arrays import Array
from meshwright.modules.holders import Holders
from meshwright.state_map import Piece
from meshwright_checkpoint.state.places import Place

__all__ = ["Stack"]


class Stack(Record):
    """Named tensors of an optimizer, stacked along the first axis. No process has only a part of it.

    Attributes:
        value: The stacked array. `value[i]` is the tensor `names[i]`.
        names: The tensors' names in a checkpoint, below the optimizer's path.
        holders: The processes that have it, if only some stages of a pipeline do.
    """

    value: Array
    names: tuple[str, ...] = static()
    holders: Holders | None = static(default=None)

    def place(self, path: str) -> Place:
        """Map `value` to the checkpoint's tensors.

        Args:
            path: The optimizer's path in the state.
        """
        layout = StateMap(Piece(name, "", (i,)) for i, name in enumerate(self.names))
        return Place(f"{path}/", "", layout, self.holders)
