"""CSV and TSV, as spreadsheets save them. Every cell stays the text that it is."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from meshwright import UsageError
from meshwright_train.finetune.data import limits
from meshwright_train.finetune.data.columns import Columns
from meshwright_train.finetune.data.files import DataFile
from meshwright_train.finetune.data.records import Notes, Place, Row

_TITLE_LINES = 20
_SAMPLE_ROWS = 20


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    #: How many lines stand above the header.
    title: int
    #: Whether each delimiter of the header has a space after it, as when it is typed.
    is_spaced: bool
    is_quoted: bool = True


def begins_with_header(start: str, columns: Columns) -> bool:
    line = start.lstrip().partition("\n")[0]
    tries = ([cell.strip('"') for cell in line.split(delimiter)] for delimiter in "\t,;")
    is_prose = "\t" not in line and " " in line and not columns.mapping
    return not is_prose and any(len(cells) > 1 and columns.are_in(cells) for cells in tries)


def read(file: DataFile, columns: Columns, notes: Notes, *, tabs: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.CHARACTERS))
    with closing(file.blocks()) as blocks:
        layout = _find_layout(next(blocks, ""), columns, "\t,;|" if tabs else ",;\t|")
    if layout is None:
        return iter(())
    if layout.delimiter == "\t" and _has_literal_quotes(file, layout):
        layout = replace(layout, is_quoted=False)
        notes.add("The cells are not quoted, so their quotation marks are trained: {}.", file.name)
    return _rows(file, layout, notes)


def _find_layout(start: str, columns: Columns, delimiters: str) -> _Layout | None:
    """The header is the widest early line with the wanted columns, or else the first that is as wide as the rows."""
    lines = io.StringIO(start).readlines()
    ranked = []
    widths = dict[tuple[int, str], int]()
    for title in (number for number, line in enumerate(lines[:_TITLE_LINES]) if line.strip()):
        for preference, delimiter in enumerate(delimiters):
            is_spaced = lines[title].count(f"{delimiter} ") == lines[title].count(delimiter) > 0
            reader = csv.reader(lines[title:], delimiter=delimiter, skipinitialspace=is_spaced)
            header, *rows = itertools.islice(filter(None, reader), _SAMPLE_ROWS)
            if named := sum(bool(cell.strip()) for cell in header):
                fits = (
                    all(len(row) == len(header) for row in rows[:-1]) and len(header) > 1 and named >= len(header) - 1
                )
                widths[title, delimiter] = named
                # One wanted name alone may be a cell of the data, under a header as wide.
                is_cell = widths.get((title - 1, delimiter)) == named > 1 and any(columns.are_in([x]) for x in header)
                rank = (2, named) if columns.are_in(header) and not is_cell else (int(fits and named > 1), 0)
                ranked.append(((*rank, -title, named, -preference), _Layout(delimiter, title, is_spaced)))
    if not ranked and start.strip(f"{delimiters} \n"):
        return _Layout(delimiters[0], 0, is_spaced=False)
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _has_literal_quotes(file: DataFile, layout: _Layout) -> bool:
    """Spreadsheets quote the cells of a TSV that need it, some programs quote all, and the standard quotes none."""

    def has(pattern: str) -> bool:
        return any(re.search(pattern, line) for line in _lines(file) if '"' in line)

    def is_readable(*, is_quoted: bool) -> bool:
        with suppress(UsageError):
            return all(_rows(file, replace(layout, is_quoted=is_quoted), Notes()))
        return False

    header = next(itertools.islice(_lines(file), layout.title, None))
    if '"' in header or not has(r'(^|\t)"') or not is_readable(is_quoted=False):
        return False
    return has(r'(^|\t)"[^"\t,;]+"(\t|$)') or not is_readable(is_quoted=True)


def _rows(file: DataFile, layout: _Layout, notes: Notes) -> Iterator[Row]:
    lines = _lines(file)
    for number, line in enumerate(itertools.islice(lines, layout.title), 1):
        if line.strip(f"{layout.delimiter} \n") and not re.fullmatch(r'"?sep=."?\s*', line):
            notes.add("These lines are above the header, and are not trained: {}.", Place(file.name, "line", number))
    rows = _cells(file.name, lines, layout)
    where, header = next(rows, (Place(file.name), []))
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{where}: two columns are named {twice[0]!r}. Rename one, or add a header if this is none.")
    width = max((number for number, name in enumerate(header, 1) if name.strip()), default=0)
    unnamed = [name for name, given in zip(names, header, strict=True) if not given.strip()]
    for where, cells in rows:
        if [cells[0].lstrip("\ufeff"), *cells[1:]] == header:
            notes.add("These lines repeat the header, and are not trained: {}.", where)
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[len(names) :]):
            remedy = f"Put a cell with {layout.delimiter!r} or a line break in double quotes"
            raise UsageError(
                f"{where}: this row has {len(cells)} cells, and the header has {width}. {remedy}, or remove the line."
            )
        row = dict(zip(names, cells, strict=False))
        yield Row(where, {name: cell for name, cell in row.items() if cell or name not in unnamed} if unnamed else row)


def _cells(name: str, lines: Iterator[str], layout: _Layout) -> Iterator[tuple[Place, list[str]]]:
    """The rows that are not blank."""
    reader = csv.reader(
        lines,
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if layout.is_quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.is_spaced,
        strict=True,
    )
    while True:
        where = Place(name, "line", layout.title + reader.line_num + 1)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise limits.too_long(where) from None
            raise UsageError(
                f'{where}: a quoted cell of this row does not end as it should ({error}). Write a " inside it as "".'
            ) from None
        if cells is None:
            return
        if sum(map(len, cells)) > limits.CHARACTERS:
            raise limits.too_long(where)
        if any(map(str.strip, cells)):
            yield where, cells


def _lines(file: DataFile) -> Iterator[str]:
    rest = ""
    number = 1
    for block in file.blocks():
        *lines, rest = (rest + block).split("\n")
        yield from (line + "\n" for line in lines)
        number += len(lines)
        if len(rest) > limits.CHARACTERS:
            raise limits.too_long(Place(file.name, "line", number))
    if rest := rest.removesuffix("\x1a"):
        yield rest
