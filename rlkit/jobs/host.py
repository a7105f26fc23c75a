"""The process that a job runs in. The command has it to itself, and a call from Python only borrows it."""

import gc
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from threading import RLock

from rlkit.common.errors import RunError
from rlkit.common.python_objects import own_changes_ignored

_is_command = ContextVar("is_command", default=False)
_one_at_a_time = RLock()  # the environment, accelerate's state and the random generators belong to all threads


class Unfinished(RunError):
    """A job has ended early, has saved what it had, and has said so. The command only exits with `status`."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def is_command() -> bool:
    return _is_command.get()


@contextmanager
def as_command() -> Iterator[None]:
    token = _is_command.set(True)
    try:
        yield
    finally:
        _is_command.reset(token)


@contextmanager
def borrowed_process() -> Iterator[None]:
    """Afterwards the caller's process is as it was, so that one call has no effect on the next."""
    if is_command():
        yield
        return
    with _one_at_a_time, own_changes_ignored(), ExitStack() as afterwards:
        afterwards.callback(_restore_environment, dict(os.environ))
        _keep_library_settings(afterwards)
        afterwards.callback(_forget_user_files, set(sys.modules))
        afterwards.callback(_finish_tracking, _wandb_run())
        try:
            yield
        except SystemExit as error:  # which would end a script, and gets a notebook's warning about how to quit
            raise RunError(f"Code that the job called tried to exit Python, with `{error.code}`.") from error


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def _keep_library_settings(afterwards: ExitStack) -> None:
    import numpy as np  # only here, since the command's help needs none of these
    import torch
    import transformers

    afterwards.callback(torch.cuda.empty_cache)
    afterwards.callback(gc.collect)  # a trainer's objects refer to each other, so only this frees its model
    afterwards.callback(random.setstate, random.getstate())
    afterwards.callback(np.random.set_state, np.random.get_state())
    afterwards.enter_context(
        torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])
    )
    afterwards.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
    # `full_determinism` and `tf32` set these for the whole process.
    afterwards.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
    cudnn = torch.backends.cudnn
    for owner, name in ((torch.backends, "fp32_precision"), (cudnn, "deterministic"), (cudnn, "benchmark")):
        afterwards.callback(_put_back, owner, name, getattr(owner, name, None))


def _put_back(owner: object, name: str, value: object) -> None:
    """Only if it has changed, since setting torch's general precision also resets that of each operation."""
    if getattr(owner, name, None) != value:
        setattr(owner, name, value)


def _forget_user_files(imported_before: set[str]) -> None:
    """The next call reads a recipe's `file.py` and the modules beside it again, since they may be edited in between."""
    files = {
        name: Path(file)
        for name in sys.modules.keys() - imported_before
        if isinstance(file := getattr(sys.modules[name], "__dict__", {}).get("__file__"), str)
    }
    package = Path(__file__).parents[1]
    named = {name for name, file in files.items() if name.startswith("rlkit.") and not file.is_relative_to(package)}
    folders = {files[name].parent for name in named} | {Path.cwd()}
    for name, file in files.items():
        places = [folder.joinpath(*name.split(".")) for folder in folders if not file.is_relative_to(package)]
        if name in named or any(file in (place.with_suffix(".py"), place / "__init__.py") for place in places):
            del sys.modules[name]


def _wandb_run() -> object:
    return getattr(sys.modules.get("wandb"), "run", None)


def _finish_tracking(callers_run: object) -> None:
    """transformers leaves its run open, and the next call would log into it."""
    if _wandb_run() not in (None, callers_run):
        sys.modules["wandb"].finish()
