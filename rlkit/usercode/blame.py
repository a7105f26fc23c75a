"""Say where a user's function has failed or is stuck."""

import faulthandler
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from rlkit.common.secrets import masked
from rlkit.common.terminal import printable

_RLKIT, _CALLER = f"{Path(__file__).parents[1]}{os.sep}", str(Path(__file__).with_name("reward_calls.py"))
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
LONGEST_WAIT = 1e6  # in seconds; timers overflow not far above it
_slowest: dict[str, float] = {}  # for each function, the time that it was last warned of


def users_line(error: BaseException) -> str:
    """The innermost line that is not in a library, in brackets; that of a library if the function is one's."""
    return _place(traceback.extract_tb(error.__traceback__))


def users_error(error: BaseException) -> str:
    """Its kind, its text without credentials, and its line."""
    return masked(f"{type(error).__name__}: {error}{users_line(error)}")


def _place(frames: Iterable[traceback.FrameSummary]) -> str:
    frames = [frame for frame in frames if not frame.filename.startswith((_RLKIT, "<"))]
    frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""


def suspect_rows(error: BaseException, columns: dict[str, list[Any]]) -> list[int]:
    """The rows whose values the failing code held in its variables, the likeliest first."""
    held = set()
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename != _CALLER:
            held |= {id(value) for value in frame.f_locals.values()}

    def parts(value: Any) -> list[Any]:
        messages = [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
        return [value, *messages, *(message.get("content") for message in messages)]

    def evidence(row: int) -> int:
        cells = (values[row] for values in columns.values())
        return sum(any(id(part) in held for part in parts(cell) if part is not None) for cell in cells)

    counts = {row: evidence(row) for row in range(len(columns["completions"]))}
    return sorted(filter(counts.get, counts), key=lambda row: -counts[row])


def _awaiting(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await


@contextmanager
def watching(name: str, seconds: float, pending: Any = None) -> Iterator[None]:
    """Warn if the call takes longer than `seconds`. A function that is always slow is warned of at each doubling.

    `pending` is what an async function has returned.
    """
    seconds, caller = min(max(seconds, 2 * _slowest.get(name, 0)), LONGEST_WAIT), threading.get_ident()

    def warn() -> None:
        faulthandler.cancel_dump_traceback_later()
        _slowest[name], stack = seconds, traceback.extract_stack(sys._current_frames()[caller])
        own = stack[max(at for at, frame in enumerate(stack) if frame.filename == _CALLER) + 1 :]
        own = traceback.StackSummary.extract(_awaiting(pending)) or own
        # On every process, since the one that is stuck may not be the main one.
        message = f"Warning: reward function `{name}` has not returned after {seconds:g} seconds{_place(own)}."
        print(printable(f"{message} Give its calls a time limit, or raise `reward_warning_seconds`."), file=sys.stderr)

    timer = threading.Timer(seconds, warn)
    timer.daemon = True
    timer.start()
    # A regular expression that runs away lets no other Python thread run. Then this prints the stack instead.
    faulthandler.dump_traceback_later(seconds + 5, file=2)
    try:
        yield
    finally:
        timer.cancel()
        faulthandler.cancel_dump_traceback_later()
