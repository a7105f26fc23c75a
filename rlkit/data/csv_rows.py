"""CSV and its relatives. Every cell stays text.

The standard library parses them because it alone reports physical line numbers and never guesses a type.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

from rlkit.common.errors import InputError, counted
from rlkit.data import limits
from rlkit.data.table import Table, fold

DELIMITERS = ",;\t|"
QUOTING = 'Put double quotes around a cell that holds a separator, a line break or a quote, and write that quote as "".'


class Header(NamedTuple):
    line: int
    last_line: int
    cells: list[str]
    delimiter: str


def read_delimited(text: str, name: str, expected: Collection[str]) -> Table:
    """Read a table whose header is recognised by the folded column names in `expected`."""
    delimiters, start = DELIMITERS, 0
    if declared := re.match(r'"?sep=(.)"?[,;\t]*\n', text, re.IGNORECASE):
        delimiters, start = declared[1], 1
    elif re.search(r"\.tsv(\.gz)?$", name, re.IGNORECASE):
        delimiters = "\t,;|"
    header = _find_header(text, name, start, delimiters, expected)
    names = _column_names(header, name)
    notes = []
    if any(line.strip(header.delimiter + ' "\n') for line in islice(_lines(text), start, header.line - 1)):
        notes.append(f"{name}: took line {header.line} as the header and skipped the lines above it.")

    # In `prompt, answer` the space belongs to the separator; elsewhere a leading space belongs to the cell.
    spaced = len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    columns: list[list[Any]] = [[] for _ in names]
    lines, repeats = [], []
    for line, _, cells in _records(text, name, header.last_line, header.delimiter, spaced):
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            raise InputError(
                f"{name}, line {line}: {counted(len(cells), 'cell')}, but the header on line {header.line} has "
                f"{len(names)}. "
                f"Give each row one cell per column, separated by {header.delimiter!r}. {QUOTING}"
            )
        if len(names) > 1 and all(a.strip() == b.strip() for a, b in zip(cells, header.cells, strict=False)):
            repeats.append(line)
            continue
        lines.append(line)
        for column, cell in zip(columns, cells, strict=False):
            column.append(cell)
    if repeats:
        notes.append(
            f"{name}: skipped {counted(len(repeats), 'repeat')} of the header, the first on line {repeats[0]}."
        )
    named = zip(names, columns, header.cells, strict=False)
    kept = {key: column for key, column, title in named if title.strip() or any(column)}
    return Table(name, kept, lambda row: f"{name}, line {lines[row]}", notes, header.delimiter)


def _lines(text: str) -> Iterator[str]:
    # Not `splitlines`, which also breaks at form feeds and Unicode separators inside a cell.
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _records(
    text: str, name: str, skip: int, delimiter: str, spaced: bool = False, strict: bool = True
) -> Iterator[tuple[int, int, list[str]]]:
    """The first line, last line and cells of each non-empty row after `skip` lines."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARACTERS))
    too_long = f"the row has over {limits.MAX_ROW_CHARACTERS:,} characters. Shorten it, or close its open quote."
    reader = csv.reader(islice(_lines(text), skip, None), delimiter=delimiter, skipinitialspace=spaced, strict=strict)
    line = skip + 1
    try:
        for cells in reader:
            content = "".join(cells)
            if len(content) > limits.MAX_ROW_CHARACTERS and strict:
                raise InputError(f"{name}, line {line}: {too_long}")
            if content.strip():
                yield line, skip + reader.line_num, cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        problem = too_long if "field limit" in str(error) else f"a quote is misplaced or never closed. {QUOTING}"
        if strict or problem == too_long:
            raise InputError(f"{name}, line {line}: {problem}") from error


def _find_header(text: str, name: str, start: int, delimiters: str, expected: Collection[str]) -> Header:
    """The early row that names the most expected columns; failing that, the first of the usual width.

    Not a dialect sniffer: `csv.Sniffer` is misled by a title, and CleverCSV splits a lone column at its semicolons.
    """
    candidates = []
    for delimiter in delimiters:
        rows = list(islice(_records(text, name, start, delimiter, strict=False), limits.MAX_TITLE_ROWS + 1))
        widths = Counter(len(cells) for _, _, cells in rows)
        widest_title = 0
        for line, last_line, cells in rows:
            filled = [_title(cell) for cell in cells if cell.strip()]
            known = len({fold(cell) for cell in filled[: limits.MAX_COLUMNS]}.intersection(expected))
            # One familiar word under a row just as full is a value, such as the category "question".
            if known == 1 and len(filled) <= widest_title:
                known = 0
            usual = widths[len(cells)] if len(filled) > 1 else 0
            candidates.append(((known, 0 if known else usual, -line, usual), Header(line, last_line, cells, delimiter)))
            widest_title = max(widest_title, len(filled))
    if not candidates:
        raise InputError(f"{name} is empty. Add a header and rows, or name another file.")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _title(cell: str) -> str:
    return cell.strip().strip('"').strip()


def _column_names(header: Header, name: str) -> list[str]:
    titles = [_title(cell) for cell in header.cells]
    while titles and not titles[-1]:
        titles.pop()
    if len(titles) > limits.MAX_COLUMNS:
        raise InputError(f"{name}, line {header.line}: over {limits.MAX_COLUMNS:,} columns. Keep only those you use.")
    names = [title or f"column_{number}" for number, title in enumerate(titles, 1)]
    for title, count in Counter(names).items():
        if count > 1:
            raise InputError(
                f"{name}, line {header.line}: the header names `{title[:80]}` {count} times. "
                "Give each column a name of its own, on the line above the rows."
            )
    return names
