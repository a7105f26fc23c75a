"""JSON Lines, or a JSON array of objects.

The standard library parses them because Arrow and pandas respell numbers and lose the line of a broken row.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from rlkit.common.errors import InputError
from rlkit.data import limits
from rlkit.data.table import Table, WrittenFloat, fold

SPACE = re.compile(r"\s*")
SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
TOO_DEEP = f"the row is nested over {limits.MAX_NESTING} levels deep. Flatten it."


def read_json(text: str, name: str, expected: Collection[str]) -> Table:
    """Read one object per row. A key that a row lacks is None there."""
    columns: dict[str, Any] = {}
    lines: list[int] = []
    for line, row in _rows(text, name):
        for key, value in row.items():
            column = columns.setdefault(key, [])
            column += [None] * (len(lines) - len(column))
            column.append(value if value == value else None)  # NaN is how pandas writes a missing value.
        if len(columns) > limits.MAX_COLUMNS:
            raise InputError(f"{name}, line {line}: over {limits.MAX_COLUMNS:,} columns. Write one object per row.")
        lines.append(line)
    for column in columns.values():
        column += [None] * (len(lines) - len(column))
    if len(lines) == 1 and not any(fold(key) in expected for key in columns):
        _refuse_wrapper(name, columns)
    return Table(name, columns, lambda row: f"{name}, line {lines[row]}" + _position(lines, row))


def _position(lines: list[int], row: int) -> str:
    """A line says too little when the whole array is on it."""
    return f", row {row + 1}" if lines[max(row - 1, 0) : row + 2].count(lines[row]) > 1 else ""


def _refuse_wrapper(name: str, columns: dict[str, Any]) -> None:
    for key, (value,) in columns.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and "role" not in value[0]:
            raise InputError(f"{name} is one object, with its rows under `{key}`. Save that array alone as the file.")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError(f"the key `{Counter(key for key, _ in pairs).most_common(1)[0][0]}` appears twice")
    return result


def _rows(text: str, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with the line it starts on. Decoding them one by one lets arrays be checked like lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=WrittenFloat)
    position = _skip_space(text, 0)
    array = text.startswith("[", position)
    if array:
        position = _skip_space(text, position + 1)
    line, counted = 1, 0
    while position < len(text) and not (array and text[position] == "]"):
        line += text.count("\n", counted, position)
        counted = position
        try:
            row, end = decoder.raw_decode(text, position)
        except RecursionError:
            raise InputError(f"{name}, line {line}: {TOO_DEEP}") from None
        except ValueError as error:
            raise InputError(f"{name}, line {line}: not valid JSON: {error}. Mend or remove the row.") from error
        if problem := _problem(row, text[position:end]):
            raise InputError(f"{name}, line {line}: {problem}")
        if row:
            yield line, row
        position = _skip_space(text, end)
        if text.startswith(",", position):
            position = _skip_space(text, position + 1)
    if array and text[position:].strip() != "]":
        line += text.count("\n", counted, position)
        problem = "text follows the array" if text[position:] else "the array is never closed, so rows may be missing"
        raise InputError(f"{name}, line {line}: {problem}. Write one whole array, or one object per line.")


def _skip_space(text: str, position: int) -> int:
    match = SPACE.match(text, position)
    return match.end() if match else position


def _problem(row: Any, source: str) -> str | None:
    if len(source) > limits.MAX_ROW_CHARACTERS:
        return f"the row has over {limits.MAX_ROW_CHARACTERS:,} characters. Shorten it, or write one object per row."
    if not isinstance(row, dict):
        return f'expected an object such as {{"prompt": "..."}}, but found {source[:40]!r}. Write one object per row.'
    if source.count("{") + source.count("[") > limits.MAX_NESTING and _depth(row) > limits.MAX_NESTING:
        return TOO_DEEP
    if SURROGATE.search(source) and re.search("[\ud800-\udfff]", json.dumps(row, ensure_ascii=False)):
        return "a `\\ud...` escape is half of a character, as when an emoji is cut in two. Remove it."
    return None


def _depth(row: dict[str, Any]) -> int:
    depth = 0
    level: list[Any] = [row]
    while level:
        depth += 1
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, list | dict)]
    return depth
