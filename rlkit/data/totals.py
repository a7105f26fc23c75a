"""The rows with which a spreadsheet sums up the rows above."""

import re

from rlkit.data.table import Table

WORDS = "totals?|totale|totaal|sum|summe|suma|somme|gesamt|gesamtergebnis|razem|итого|合计|合計|average|avg|mean|count"
LABEL = re.compile(rf"\W*((grand|sub|overall)[- ]?)?({WORDS})( general| général| result| rows)?\W*", re.IGNORECASE)
FIGURE = re.compile(r"[\W\d]*|=\w+\(.*\)|#[A-Z/0]+[!?]")  # a number, a formula, or a formula's error
MOST_ROWS = 5


def without_totals(table: Table) -> Table:
    """Leave out closing rows that hold only a label such as `Total` and figures."""
    end = len(table)
    while end > max(1, len(table) - MOST_ROWS) and _is_total(table, end - 1):
        end -= 1
    for row in range(end, len(table)):
        table.notes.append(
            f"{table.place(row)}: left out a row of totals. If it is a prompt, set `dataset_allow: [total_row]`."
        )
    return table.sliced(0, end) if end < len(table) else table


def _is_total(table: Table, row: int) -> bool:
    worded = [cells for cells in map(table.values, table.columns) if not FIGURE.fullmatch(cells[row].strip())]
    if len(worded) != 1 or not (label := LABEL.fullmatch(worded[0][row])):
        return False
    # In a column of operations, or of answers, `sum` and `mean` are values like the others.
    above = worded[0][: min(row, max(1, len(table) - MOST_ROWS))]
    is_first = next(cells for cells in map(table.values, table.columns) if cells[row].strip()) is worded[0]
    return is_first and label[0] not in worded[0][:row] and not any(map(LABEL.fullmatch, above))
