"""Print for people. Text from users and models is never read as markup or as terminal commands."""

import os
import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def console(errors: bool = False) -> Console:
    plain = Console(stderr=errors, markup=False, highlight=False, emoji=False, quiet=not is_main_process())
    if not plain.is_terminal:
        plain.width = 200  # tables in a log should not be squeezed into 80 columns
    return plain


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def excerpt(text: str, length: int = 100) -> str:
    """One line of at most `length` characters, with both ends of the text."""
    line = printable(text).replace("\n", "\\n")
    return line if len(line) <= length else f"{line[: length // 3]}...{line[length // 3 - length + 3 :]}"


def say(message: str = "", style: str = "") -> None:
    console().print(Text(printable(message), style), soft_wrap=True)


def note(message: str, style: str = "yellow") -> None:
    """To standard error, so that it never mixes with JSON on standard output."""
    console(errors=True).print(Text(printable(message), style), soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        table.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console().print(table)
