"""Tables as CSV, Markdown and LaTeX. In each of them, the text of users and models stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rlkit.common.terminal import printable
from rlkit.compare.tables import TextTable
from rlkit.store.atomic import to_json, write_text

# pandas escapes nothing in Markdown, and in LaTeX not the characters from `<` on, which then print as others.
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"'": r"\textquotesingle{}", "`": r"\textasciigrave{}"}
)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        value = to_json(value) if isinstance(value, dict | list) else value
        risky = isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r")))
        return f"'{value}" if risky else value

    text = io.StringIO()
    csv.writer(text).writerows([header, *([cell(value) for value in row] for row in rows)])
    write_text(path, text.getvalue())


def as_markdown(table: TextTable) -> str:
    """An interval's brackets stay bare: they make a link only with a `(` or a `[` right after them."""

    def row(cells: list[str]) -> str:
        escaped = (re.sub(r"[\\`*_<>|&~$]|(?<=\])[(\[]", r"\\\g<0>", _one_line(cell)) for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    return "".join(map(row, [table.header, ["---"] * len(table.header), *table.rows]))


def as_latex(table: TextTable) -> str:
    """A `tabular` with the rules of booktabs."""

    def cell(text: str) -> str:
        # Braces keep `--` and `,,` from becoming one sign, and a first `[` or `*` from joining the `\\` above.
        text = re.sub(r"(?<=-)(?=-)|(?<=,)(?=,)|^(?=[\[*])", "{}", _one_line(text).strip().translate(_LATEX))
        return re.sub(r"(?<![^ \[])[-+](?=\d+\.\d)", r"$\g<0>$", text)  # a number's sign is no hyphen

    header, *rows = (" & ".join(map(cell, cells)) + r" \\" for cells in (table.header, *table.rows))
    begin = rf"\begin{{tabular}}{{{'l' * len(table.header)}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")
