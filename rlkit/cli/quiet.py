"""Show rlkit's notes and warnings as single lines, and keep the libraries' chatter down."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlkit.terminal import note


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextmanager
def tidy_output() -> Iterator[None]:
    # The libraries read these when they are imported. `log_level` or the user's own variables bring the output back.
    for name in ("TRANSFORMERS_VERBOSITY", "DATASETS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(name, "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    if not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    shown: set[str] = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            note(f"Warning: {message}")

    logger, handler = logging.getLogger("rlkit"), _Notes()
    logger.addHandler(handler)
    with warnings.catch_warnings():
        warnings.showwarning = show
        warnings.filterwarnings("ignore", module=r"(peft|torch|accelerate|deepspeed|datasets)\b")
        try:
            yield
        finally:
            logger.removeHandler(handler)
