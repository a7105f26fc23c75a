"""Stop at the end of an optimizer step, with a checkpoint, when asked to."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from rlkit.common.terminal import is_main_process
from rlkit.common.world import World
from rlkit.jobs.host import Unfinished, is_command

# A scheduler signals every process of a job, and a launcher or sweep among them passes the signal on. So a signal
# that follows another within this time is taken for the same request, and not for a second one.
ECHO_SECONDS = 2
IN_SWEEP = "RLKIT_IN_SWEEP"


def stopped_by(number: int) -> BaseException:
    """What to raise once a signal has been served. Ctrl-C must end the caller's loop, whatever errors that catches."""
    if number == signal.SIGINT:
        return KeyboardInterrupt()
    return Unfinished(f"Stopped by {signal.Signals(number).name}. The same call goes on from there.", 128 + number)


def _is_supervised() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" or "SLURM_JOB_ID" in os.environ or IN_SWEEP in os.environ


@contextmanager
def on_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """For a while, give Ctrl-C and SIGTERM to `handler`. Only the main thread can, and another leaves them alone."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


class Stopper(TrainerCallback):
    def __init__(self) -> None:
        self._received, self._received_at = 0, 0.0
        self.signal = 0  # the one that stopped the run, the same on every process

    def listening(self) -> AbstractContextManager[None]:
        return on_stop_signals(self._receive)

    def _receive(self, number: int, _: Any) -> None:
        if self._received:
            if time.monotonic() > self._received_at + ECHO_SECONDS:
                if is_command():
                    os._exit(128 + number)
                raise stopped_by(number)  # a notebook's kernel must live on
            return
        self._received, self._received_at = number, time.monotonic()
        # The default action kills at once, where a handler waits for torch to return. But it would also kill on a
        # repeat of this SIGTERM that a launcher passes on.
        if is_command():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if number != signal.SIGTERM or not _is_supervised():
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if is_main_process():
            os.write(2, b"\nSaving after this step. A second signal stops at once.\n")

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.signal = max(World.current().all_gather(self._received))
        if self.signal:
            control.should_save = control.should_training_stop = True
