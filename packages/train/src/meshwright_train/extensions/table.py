"""A printed table, a row at a time."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from meshwright.options import Names
from meshwright_train.extensions.base import Reader
from meshwright_train.extensions.progress import show
from meshwright_train.triggers import When
from meshwright_train.values import Values

_WIDTH = 10


@dataclass(eq=False)
class Table(Reader):
    """Prints that step's `keys` on standard error. Without them, the heading is printed again when a name is new."""

    name = "table"
    keys: Names | None = None
    _: KW_ONLY
    trigger: When = 1

    def initialize(self, manager: Any) -> None:
        super().initialize(manager)
        self._console = manager.console
        self._columns = list[str]()

    def read(self, values: Values) -> None:
        row = {"step": values.step} | self.chosen(values)
        columns = list(dict.fromkeys(["step", *self._columns, *(self.keys or row)]))
        if columns != self._columns:
            self._columns = columns
            self._print(columns, "bold")
        self._print([show(row.get(key)) for key in columns], None)

    def _print(self, cells: list[str], style: str | None) -> None:
        padded = (cell.rjust(max(_WIDTH, len(key))) for key, cell in zip(self._columns, cells, strict=True))
        self._console.print("  ".join(padded).rstrip(), style=style)
