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
from meshwright_train.finetune.data.records import Example, Notes, Place

# The header is looked for among so many lines, and compared with so many of the table's rows.
_HEADER_SEARCH_LINES = 20
_SAMPLE_ROWS = 20
# The line by which Excel is told the delimiter.
_SEPARATOR_HINT = re.compile(r'"?sep=."?\s*')


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    #: How many lines stand above the header.
    title_lines: int
    #: Whether each delimiter of the header has a space after it, as when it is typed.
    is_spaced: bool
    is_quoted: bool = True


def begins_with_header(first_block: str, columns: Columns) -> bool:
    """Whether a text begins with the header of a table that can be trained.

    Args:
        first_block: The start of the text.
        columns: Knows the columns that a header must have.
    """
    line = first_block.lstrip().partition("\n")[0]
    is_prose = "\t" not in line and " " in line and not columns.mapping
    if is_prose:
        return False
    headers = ([cell.strip('"') for cell in line.split(delimiter)] for delimiter in "\t,;")
    return any(len(header) > 1 and columns.are_in(header) for header in headers)


def read(file: DataFile, columns: Columns, notes: Notes, *, prefers_tabs: bool) -> Iterator[Example]:
    """Read a table's examples. Its delimiter, its header and its quoting are detected.

    Args:
        file: The file.
        columns: Tells the header from other lines.
        notes: Told of the lines that are skipped.
        prefers_tabs: Whether the delimiter is a tab, and not a comma, where the file does not show which.
    """
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CHARACTERS))
    delimiters = "\t,;|" if prefers_tabs else ",;\t|"
    with closing(file.blocks()) as blocks:
        dialect = _detect_dialect(next(blocks, ""), columns, delimiters)
    if dialect is None:
        return iter(())
    if dialect.delimiter == "\t" and _has_literal_quotes(file, dialect):
        dialect = replace(dialect, is_quoted=False)
        notes.add("The cells are not quoted, so their quotation marks are trained: {}.", file.name)
    return _read_examples(file, dialect, notes)


def _detect_dialect(first_block: str, columns: Columns, delimiters: str) -> _Dialect | None:
    """Try each early line as the header, with each delimiter. None if the table is blank."""
    lines = io.StringIO(first_block).readlines()
    candidates = []
    name_counts: dict[tuple[int, str], int] = {}
    for line_index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        if not line.strip():
            continue
        for preference, delimiter in enumerate(delimiters):
            is_spaced = line.count(f"{delimiter} ") == line.count(delimiter) > 0
            reader = csv.reader(lines[line_index:], delimiter=delimiter, skipinitialspace=is_spaced)
            header, *rows = itertools.islice(filter(None, reader), _SAMPLE_ROWS)
            name_count = _count_names(header)
            if not name_count:
                continue
            name_counts[line_index, delimiter] = name_count
            score = _score_header(header, rows, columns, name_counts.get((line_index - 1, delimiter)))
            rank = (*score, -line_index, name_count, -preference)
            candidates.append((rank, _Dialect(delimiter, line_index, is_spaced)))
    if candidates:
        _, best = max(candidates, key=lambda candidate: candidate[0])
        return best
    if first_block.strip(f"{delimiters} \n"):
        return _Dialect(delimiters[0], 0, is_spaced=False)
    return None


def _count_names(header: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in header)


def _score_header(
    header: list[str], rows: list[list[str]], columns: Columns, name_count_above: int | None
) -> tuple[int, int]:
    """Best is a line with the wanted columns, and the wider the better. Next is one that is as wide as the rows."""
    name_count = _count_names(header)
    # One wanted name alone may be a cell of the data, under a header as wide.
    may_be_data = name_count_above == name_count > 1 and any(columns.are_in([cell]) for cell in header)
    if columns.are_in(header) and not may_be_data:
        return 2, name_count
    is_named = name_count > 1 and name_count >= len(header) - 1
    if is_named and all(len(row) == len(header) for row in rows[:-1]):
        return 1, 0
    return 0, 0


def _has_literal_quotes(file: DataFile, dialect: _Dialect) -> bool:
    """Spreadsheets quote the cells of a TSV that need it, some programs quote all, and the standard quotes none."""

    def has_line_matching(pattern: str) -> bool:
        return any(re.search(pattern, line) for line in _read_lines(file) if '"' in line)

    def is_readable(*, is_quoted: bool) -> bool:
        with suppress(UsageError):
            return all(_read_examples(file, replace(dialect, is_quoted=is_quoted), Notes()))
        return False

    header = next(itertools.islice(_read_lines(file), dialect.title_lines, None))
    if '"' in header or not has_line_matching(r'(^|\t)"') or not is_readable(is_quoted=False):
        return False
    has_needless_quotes = has_line_matching(r'(^|\t)"[^"\t,;]+"(\t|$)')
    return has_needless_quotes or not is_readable(is_quoted=True)


def _read_examples(file: DataFile, dialect: _Dialect, notes: Notes) -> Iterator[Example]:
    lines = _read_lines(file)
    for number, line in enumerate(itertools.islice(lines, dialect.title_lines), 1):
        if line.strip(f"{dialect.delimiter} \n") and not _SEPARATOR_HINT.fullmatch(line):
            notes.add("These lines are above the header, and are not trained: {}.", Place(file.name, "line", number))
    rows = _read_cells(file.name, lines, dialect)
    where, header = next(rows, (Place(file.name), []))
    names = _column_names(where, header)
    unnamed = [name for name, cell in zip(names, header, strict=True) if not cell.strip()]
    width = max((number for number, cell in enumerate(header, 1) if cell.strip()), default=0)
    for where, cells in rows:
        if [cells[0].lstrip("\ufeff"), *cells[1:]] == header:
            notes.add("These lines repeat the header, and are not trained: {}.", where)
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[len(names) :]):
            remedy = f"Put a cell with {dialect.delimiter!r} or a line break in double quotes"
            raise UsageError(
                f"{where}: this row has {len(cells)} cells, and the header has {width}. {remedy}, or remove the line."
            )
        example = dict(zip(names, cells, strict=False))
        if unnamed:
            example = {name: cell for name, cell in example.items() if cell or name not in unnamed}
        yield Example(where, example)


def _column_names(where: Place, header: list[str]) -> list[str]:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(f"{where}: two columns are named {name!r}. Rename one, or add a header if this is none.")
    return names


def _read_cells(name: str, lines: Iterator[str], dialect: _Dialect) -> Iterator[tuple[Place, list[str]]]:
    """The place and the cells of each of the table's rows that is not blank."""
    reader = csv.reader(
        lines,
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.is_quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.is_spaced,
        strict=True,
    )
    while True:
        where = Place(name, "line", dialect.title_lines + reader.line_num + 1)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise limits.too_long_error(where) from None
            raise UsageError(
                f'{where}: a quoted cell of this row does not end as it should ({error}). Write a " inside it as "".'
            ) from None
        if cells is None:
            return
        if sum(map(len, cells)) > limits.MAX_CHARACTERS:
            raise limits.too_long_error(where)
        if any(map(str.strip, cells)):
            yield where, cells


def _read_lines(file: DataFile) -> Iterator[str]:
    partial_line = ""
    number = 1
    for block in file.blocks():
        *lines, partial_line = (partial_line + block).split("\n")
        yield from (line + "\n" for line in lines)
        number += len(lines)
        if len(partial_line) > limits.MAX_CHARACTERS:
            raise limits.too_long_error(Place(file.name, "line", number))
    if last_line := partial_line.removesuffix("\x1a"):  # DOS ends a file with that character.
        yield last_line
