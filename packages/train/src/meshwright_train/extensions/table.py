"""A printed table, a row at a time."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from meshwright.options import Names
from meshwright_train.extensions.base import Reader
from meshwright_train.extensions.progress import format_value
from meshwright_train.triggers import When
from meshwright_train.values import Values

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager

_MIN_COLUMN_WIDTH = 10


@dataclass(eq=False)
class Table(Reader):
    """Prints metrics as a table on standard error, a row for each step.

    Args:
        keys: The columns. By default all names, and the heading is printed again when one is new.
        trigger: The steps that are printed. The last one always is.
    """

    name = "table"
    keys: Names | None = None
    _: KW_ONLY
    trigger: When = 1

    def initialize(self, manager: "Manager") -> None:
        super().initialize(manager)
        self._console = manager.console
        self._columns: list[str] = []

    def read(self, values: Values) -> None:
        row = {"step": values.step} | self.chosen(values)
        names = self.keys or row.keys()
        columns = list(dict.fromkeys(["step", *self._columns, *names]))
        if columns != self._columns:
            self._columns = columns
            self._print_row(columns, style="bold")
        self._print_row([format_value(row.get(key)) for key in columns])

    def _print_row(self, cells: list[str], style: str | None = None) -> None:
        widths = [max(_MIN_COLUMN_WIDTH, len(heading)) for heading in self._columns]
        padded = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        self._console.print("  ".join(padded).rstrip(), style=style)
