"""Optimizer state that has no parameter's shape, such as Adafactor's factors, in a form for both frameworks."""

from meshwright import Record, StateMap, static
from meshwright.arrays import Array
from meshwright.state_map import Piece
from meshwright_checkpoint.state.places import Place

__all__ = ["Stack"]


class Stack(Record):
    """Named tensors of an optimizer, stacked along the first axis. Every process has all of it.

    Attributes:
        value: The stacked array. `value[i]` is the tensor `names[i]`.
        names: The tensors' names in a checkpoint, below the optimizer's path.
    """

    value: Array
    names: tuple[str, ...] = static()

    def place(self, path: str) -> Place:
        """Map `value` to the checkpoint's tensors.

        Args:
            path: The optimizer's path in the state.
        """
        layout = StateMap(Piece(name, "", (i,)) for i, name in enumerate(self.names))
        return Place(f"{path}/", "", layout)
