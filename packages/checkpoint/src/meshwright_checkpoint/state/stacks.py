"""The state of an optimizer that has no parameter's shape, in a form that both frameworks can take over."""

from meshwright import Record, StateMap, static
from meshwright.arrays import Array
from meshwright.state_map import Piece
from meshwright_checkpoint.state.places import Place

__all__ = ["Stack"]


class Stack(Record):
    """`value[i]` is the optimizer's tensor `names[i]`. Every process has all of it."""

    value: Array
    names: tuple[str, ...] = static()

    def place(self, path: str) -> Place:
        return Place(f"{path}/", "", StateMap(Piece(name, "", (i,)) for i, name in enumerate(self.names)))
