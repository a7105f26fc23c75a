"""The cells of the answer column, as the text that reward functions get in `solution`."""

import re
from typing import Any

import pyarrow as pa

from rlkit.common.errors import InputError
from rlkit.data import columns
from rlkit.data.chat import is_message, read_prompt, split_reply
from rlkit.data.commas import with_points
from rlkit.data.data_settings import DataSettings
from rlkit.data.table import Table, as_text, without_nulls

WRITTEN_LIST = re.compile(r"""\[(?:'[^']*'|"[^"]*")\]""")


def read_answers(table: Table, name: str, settings: DataSettings, as_json: bool, notes: list[str]) -> list[str]:
    cells, answers = table.values(name), []
    if as_json:
        _refuse_null_fields(table, name)
        return [_solution(cell) if _is_chat(cell) else as_text(cell) for cell in cells]
    # A table can hold a list only as text. Unless every row has one, the brackets are part of the answer.
    if table.delimiter and any(cells) and all(map(_is_written_list, filter(None, cells))):
        notes.append(f"{table.name}: each cell of `{name}` is a list of one answer, so its brackets are left out.")
        cells = [cell[2:-2].replace("\\\\", "\\") for cell in cells]
    for row, cell in enumerate(cells):
        try:
            answer = _solution(columns.unwrapped(cell))
        except InputError as error:
            raise InputError(f"{table.place(row)}: {error}") from None
        # A number in a typed file has a decimal point, whatever the texts beside it have.
        if settings.dataset_decimal_comma and isinstance(columns.unwrapped(cell), str | list):
            answer = with_points(answer)
        answers.append(answer)
    return answers


def _refuse_null_fields(table: Table, name: str) -> None:
    """A typed column gives each object the keys of all the others, as nulls, which cannot be told from real ones."""
    column = table.columns.get(name, table.columns.get(name.rpartition(".")[0]))
    if isinstance(column, pa.ChunkedArray) and "struct<" in str(column.type):
        for row, cell in enumerate(table.values(name)):
            if not _is_chat(cell) and without_nulls(cell) != cell:
                raise InputError(
                    f"{table.place(row)}: the answer has null fields, which Parquet and Arrow also make of absent "
                    f"ones. Store `{name}` as JSON text, or the rows as JSON Lines."
                )


def _is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(is_message(item) and "content" in item for item in cell)


def _is_written_list(cell: Any) -> bool:
    return isinstance(cell, str) and bool(WRITTEN_LIST.fullmatch(cell))


def _solution(cell: Any) -> str:
    """An answer as text. In a column of chat messages it is the final assistant turn."""
    if isinstance(cell, dict | bytes) or (isinstance(cell, list) and not all(map(is_message, cell))):
        raise InputError(
            f"the answer is {as_text(cell)[:60]}, not one text or number. Point `dataset_answer_column` at another "
            "column or a field (`column.field`), use the reward `json_match`, or set the key to null to pass the "
            "column to your reward function as it is."
        )
    answer = read_prompt(cell)
    return answer if isinstance(answer, str) else split_reply(answer)[1]
