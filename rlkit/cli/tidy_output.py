"""Show rlkit's notes and warnings as single lines, and keep the libraries' chatter down."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlkit.common.secrets import masked
from rlkit.common.terminal import note


def _note_once(message: str, shown: set[str]) -> None:
    if message not in shown:
        shown.add(message)
        note(masked(message))


class _Notes(logging.Handler):
    def __init__(self, shown: set[str]) -> None:
        super().__init__()
        self.shown = shown

    def emit(self, record: logging.LogRecord) -> None:
        _note_once(record.getMessage(), self.shown)


@contextmanager
def tidy_output() -> Iterator[None]:
    # The libraries read these when they are imported. `log_level` or the user's own variables bring the output back.
    for name in ("TRANSFORMERS_VERBOSITY", "DATASETS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(name, "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)  # on import, about a kernel that is not used
    if not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    shown: set[str] = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        _note_once(f"Warning: {message}", shown)

    logger, handler = logging.getLogger("rlkit"), _Notes(shown)
    logger.addHandler(handler)
    with warnings.catch_warnings():
        warnings.showwarning = show
        warnings.filterwarnings("ignore", module=r"(peft|torch|accelerate|deepspeed|datasets)\b")
        try:
            yield
        finally:
            logger.removeHandler(handler)
