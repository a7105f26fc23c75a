"""Stop at the end of an optimizer step, with a checkpoint, when asked to."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from rlkit.common.terminal import is_main_process
from rlkit.common.world import all_gather

# A scheduler signals every process of a job, and a launcher or sweep among them passes the signal on again.
ECHO_SECONDS = 2
IN_SWEEP = "RLKIT_IN_SWEEP"


def _is_supervised() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" or "SLURM_JOB_ID" in os.environ or IN_SWEEP in os.environ


@contextmanager
def on_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """For a while, give Ctrl-C and SIGTERM to `handler`."""
    previous = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class Stopper(TrainerCallback):
    def __init__(self) -> None:
        self._received, self._received_at = 0, 0.0
        self.signal = 0  # the one that stopped the run, the same on every process

    def listening(self) -> AbstractContextManager[None]:
        return on_stop_signals(self._receive)

    def _receive(self, number: int, _: Any) -> None:
        if self._received:
            if time.monotonic() > self._received_at + ECHO_SECONDS:
                os._exit(128 + number)
            return
        self._received, self._received_at = number, time.monotonic()
        # Unlike a handler, the default action does not wait for torch to return. But it cannot tell an echo.
        echoes = number == signal.SIGTERM and _is_supervised()
        for either in (signal.SIGINT,) if echoes else (signal.SIGINT, signal.SIGTERM):
            signal.signal(either, signal.SIG_DFL)
        if is_main_process():
            os.write(2, b"\nSaving after this step. A second signal stops at once.\n")

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.signal = max(all_gather(self._received))
        if self.signal:
            control.should_save = control.should_training_stop = True
