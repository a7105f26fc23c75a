"""Write files so that a kill at any moment leaves the old content or the new, never a piece."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(_plain(value), indent=indent, default=str)


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    with draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def write_lines(path: Path, records: Iterable[Any]) -> None:
    write_text(path, "".join(to_json(record) + "\n" for record in records))


def append_lines(path: Path, records: Iterable[Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(to_json(record) + "\n" for record in records))


def last_line(path: Path) -> dict[str, Any]:
    """The last whole record, without reading the rest; empty if there is none."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - (1 << 16)))
            return json.loads(file.read().split(b"\n")[-2])
    except (OSError, IndexError, ValueError):
        return {}


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The records of a JSON Lines file that may be missing, or cut off in its last line."""
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]]
