"""The one way in for a local data file. Its content decides the format, since extensions are often wrong."""

import re
from collections.abc import Collection
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rlkit.data.decoding import read_text
from rlkit.data.delimited import read_delimited
from rlkit.data.json_rows import read_json
from rlkit.data.table import Table
from rlkit.errors import InputError

# A title such as "[Draft] sums" also opens with a bracket.
JSON_START = re.compile(r"""\s*(\{\s*["'}]|\[\s*[\[\]{"])""")


def read_file(path: Path, expected: Collection[str]) -> Table:
    """Read every row. `expected` holds the folded names by which a header is told from a title above it."""
    notes: list[str] = []
    try:
        with path.open("rb") as file:
            if file.read(5) == b"PAR1\x15":
                return _read_parquet(path)
        text = read_text(path, notes)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from error
    named_json = re.search(r"\.(json|jsonl|ndjson)(\.gz)?$", path.name, re.IGNORECASE)
    is_json = JSON_START.match(text) or (named_json and re.search(r"^\s{0,80}[{\[]", text[:65536], re.MULTILINE))
    table = (read_json if is_json else read_delimited)(text, str(path), expected)
    table.notes.extend(notes)
    return table


def _read_parquet(path: Path) -> Table:
    try:
        with path.open("rb") as file:
            rows = pq.ParquetFile(file).read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged Parquet file ({error}). Download or write it again.") from error
    if len(set(rows.column_names)) < rows.num_columns:
        raise InputError(f"{path} has two columns of one name: {', '.join(rows.column_names)}. Rename one.")
    return Table.from_arrow(str(path), rows)
