"""The rows with which a spreadsheet sums up the rows above."""

import re

from rlkit.data.table import Table

WORDS = "totals?|totale|totaal|sum|summe|suma|somme|gesamt|gesamtergebnis|razem|итого|合计|合計|average|avg|mean|count"
LABEL = re.compile(
    rf"\W*((grand|sub|overall)[- ]?)?({WORDS})( general| général| result| rows| \(\d+ [^\W\d]+\))?\W*", re.IGNORECASE
)
# A number with or without a unit, a formula, or a formula's error.
FIGURE = re.compile(r"[\W\d]*+((?<=\d )[^\W\d]+)?|=\w+\(.*\)|#[A-Z/0]+[!?]")
MOST_ROWS = 5


def without_totals(table: Table) -> Table:
    """Leave out closing rows that hold only a label such as `Total` and figures, and any footer below them."""
    totals = []
    for row in reversed(range(max(1, len(table) - MOST_ROWS), len(table))):
        if _is_total(table, row):
            totals.append(row)
        elif not _is_footer(table, row):
            break
    if not totals:
        return table
    for row in range(min(totals), len(table)):
        what = "a row of totals" if row in totals else "a line below the totals"
        table.notes.append(f"{table.place(row)}: left out {what}. If it is a prompt, set `dataset_allow: [total_row]`.")
    return table.sliced(0, min(totals))


def _is_footer(table: Table, row: int) -> bool:
    """Such as `Exported on 2024-03-05`, alone in its row."""
    return len(table.columns) > 1 and sum(bool(table.values(name)[row].strip()) for name in table.columns) == 1


def _is_total(table: Table, row: int) -> bool:
    worded = [cells for cells in map(table.values, table.columns) if not FIGURE.fullmatch(cells[row].strip())]
    if len(worded) != 1 or not (label := LABEL.fullmatch(worded[0][row])):
        return False
    # In a column of operations, or of answers, `sum` and `mean` are values like the others.
    above = worded[0][: min(row, max(1, len(table) - MOST_ROWS))]
    is_first = next(cells for cells in map(table.values, table.columns) if cells[row].strip()) is worded[0]
    return is_first and label[0] not in worded[0][:row] and not any(map(LABEL.fullmatch, above))
