"""Read and write files, so that a kill leaves the old content or the new, and a failure is one clear message."""

import errno
import hashlib
import json
import logging
import math
import os
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import xxhash

from rlkit.common.errors import InputError, RunError, counted

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
TAIL_BYTES = 1 << 16  # more than any line of metrics takes
logger = logging.getLogger("rlkit")


@contextmanager
def writing(path: Path, shown: Path | None = None) -> Iterator[None]:
    """Name the file and the cause if a write fails. With `shown`, `path` is a draft of that folder."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        file = (shown and _file_being_written(error, path)) or path
        number = _error_number(error, file if shown and file != path else None)
        if not number:
            raise
        message = f"{shown / file.relative_to(path) if shown else file} cannot be written: {os.strerror(number)}."
        if number in NO_ROOM:
            raise RunError(f"{message} Make room or raise the limit, and run the command again.") from error
        raise InputError(f"{message} Check the path and its permissions, or choose another.") from error


def _file_being_written(error: Exception, folder: Path) -> Path | None:
    """torch, safetensors and tokenizers leave the file out of their errors, but their frames still hold its name."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in frame.f_locals.values():
            named = isinstance(value, str | PurePath) and str(value).startswith(f"{folder}{os.sep}")
            if named and not os.path.isdir(value):
                return Path(value)
    return None


def _error_number(error: Exception, draft: Path | None) -> int | None:
    if isinstance(error, OSError):
        return error.errno
    if from_rust := re.search(r"\(os error (\d+)\)", str(error)):
        return int(from_rust[1])
    if draft:  # torch says only "unexpected pos", so the write is tried once more to hear the system's reason
        try:
            with draft.open("ab") as file:
                file.write(bytes(1 << 20))
        except OSError as again:
            return again.errno
    return None


def digest(path: Path) -> str:
    """Of the file's content. It finds damage and edits, and is no defence against forgery."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def inside(name: object) -> bool:
    """Whether a name that was read from a file stays within its folder."""
    return isinstance(name, str) and not PurePath(name).anchor and ".." not in PurePath(name).parts


def checkpoints_in(run: Path) -> list[Path]:
    """Complete or not, oldest first."""
    steps = (path.name.removeprefix("checkpoint-") for path in run.glob("checkpoint-*"))
    return [run / f"checkpoint-{step}" for step in sorted(filter(str.isdecimal, steps), key=int)]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(_finite(value), indent=indent, default=str)


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with writing(path):
            with draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def write_lines(path: Path, records: Iterable[Any]) -> None:
    write_text(path, "".join(to_json(record) + "\n" for record in records))


def append_lines(path: Path, records: Iterable[Any]) -> None:
    with writing(path), path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        cut_off = file.read(1) not in (b"", b"\n")  # by a kill or a full disk
        file.write((b"\n" if cut_off else b"") + "".join(to_json(record) + "\n" for record in records).encode())


def replace_last_line(path: Path, record: Any) -> None:
    """In one write, and without reading the rest. The file must end with a whole line."""
    with writing(path), path.open("r+b") as file:
        start = file.seek(max(0, path.stat().st_size - TAIL_BYTES))
        file.seek(start + file.read()[:-1].rfind(b"\n") + 1)
        file.write(f"{to_json(record)}\n".encode())
        file.truncate()


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing, or holds no JSON object."""
    try:
        return json_object(path.read_bytes()) or {}
    except OSError:
        return {}


def last_line(path: Path) -> dict[str, Any]:
    """The last whole record, without reading the rest; empty if there is none."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - TAIL_BYTES))
            return json.loads(file.read().split(b"\n")[-2])
    except (OSError, IndexError, ValueError):
        return {}


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The records of a JSON Lines file that may be missing. Damaged lines are skipped, with a note."""
    if not path.is_file():
        return []
    *lines, last = path.read_bytes().split(b"\n")
    records = [json_object(line.strip(b"\0")) for line in lines]
    if damaged := [number for number, record in enumerate(records, 1) if record is None]:
        logger.warning(
            "%s: skipped %s, first line %d.", path, counted(len(damaged), "damaged or blank line"), damaged[0]
        )
    return [record for record in (*records, json_object(last)) if record]  # the last may still be being written


def json_object(text: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
