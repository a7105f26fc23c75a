"""Start one run of a sweep, in a process of its own.

On a CPU that is a fork of a server which has imported the libraries once. A process that may have touched CUDA cannot
be forked, so on GPUs, and under `accelerate launch`, a run starts Python anew.
"""

import atexit
import ctypes
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from types import ModuleType
from typing import Any

import torch

from rlkit.jobs.host import is_command

LONGEST_TEMPORARY_PATH = 75  # the server's socket is 32 bytes further down, and a socket's path may have 107
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Forked:
    """With the part of `subprocess.Popen` that the scheduler uses."""

    process: Any

    @property
    def pid(self) -> int:
        return self.process.pid

    def poll(self) -> int | None:
        return self.process.exitcode


def launch(words: list[str], variables: dict[str, str], log: Path, config: str | None) -> subprocess.Popen | Forked:
    """Run `rlkit` with these arguments. It gets a session of its own, and so Ctrl-C once, from the scheduler."""
    environment = os.environ | variables
    if not is_command():  # a run must find the modules that the caller has imported its functions from
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    has_socket = sys.platform == "linux" and len(os.fsencode(tempfile.gettempdir())) <= LONGEST_TEMPORARY_PATH
    if has_socket and not config and not torch.accelerator.is_available():
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["rlkit.compare.fork_server"])
        process = context.Process(target=_run_forked, args=(words, environment, log))
        with _without_main_module():
            process.start()
        return Forked(process)
    command = [sys.executable]
    if config:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        command += ["-m", "accelerate.commands.launch", "--config_file", config, "--main_process_port", port]
    with log.open("ab") as file:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        options: dict[str, Any] = {"env": environment, "start_new_session": True, "preexec_fn": _stop_with_parent}
        return subprocess.Popen([*command, "-m", "rlkit", *words], **streams, **options)


@contextmanager
def _without_main_module() -> Iterator[None]:
    """A fork imports the caller's `__main__` again, which would run a script with no guard from its top."""
    main, start_method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(start_method, force=True)  # starting a process fixes the default


def _stop_with_parent() -> None:
    """If the sweep is killed, its runs save and exit, and do not hold on to their GPUs.

    Linux sends the signal again for each of our threads that dies.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _run_forked(words: list[str], environment: dict[str, str], log: Path) -> None:
    def stop_with_the_sweep() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os.kill(os.getpid(), signal.SIGTERM)

    os.setsid()
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    Thread(target=stop_with_the_sweep, daemon=True).start()
    sys.argv[1:] = words
    try:
        runpy.run_module("rlkit", run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())  # which the command has made hide credentials
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()  # a fork skips them, and trackers finish their uploads there
