"""End a call that holds a thread for too long, whether it sleeps or computes."""

import ctypes
import faulthandler
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import Thread
from typing import Any

TICK = 0.05  # in seconds
LONGEST_WAIT = 1e6  # timers overflow not far above it


class CallTimeout(BaseException):
    """Raised inside the user's function. It is no `Exception`, so that a broad `except` there lets it through."""


def interrupt(thread: Thread) -> None:
    """Raise `CallTimeout` at the thread's next line of Python."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(CallTimeout))


class Watchdog:
    """`running()` gives the call that holds a thread now, as any object, with that thread. Or else it gives None.

    On the main thread a signal ends the call, also inside `time.sleep`, a regular expression or a huge power. It is
    SIGVTALRM, so that SIGALRM stays free for the user's function.
    """

    def __init__(self, seconds: float | None, running: Callable[[], tuple[Any, Thread] | None]) -> None:
        self.seconds, self.running = seconds, running
        self.ended: Any = None  # the last call that it has interrupted
        self._seen: tuple[Any, float] = None, 0.0  # a call, and when to interrupt it

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._signals = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
            if self.seconds is not None:
                if self._signals:
                    before = signal.signal(signal.SIGVTALRM, self._on_signal)
                    # A signal may still be on its way at the end, and by default it would end the process.
                    stack.callback(signal.signal, signal.SIGVTALRM, before or signal.SIG_IGN)
                    # This timer counts CPU time. It is for a call that lets no other thread run.
                    signal.setitimer(signal.ITIMER_VIRTUAL, TICK, TICK)
                    stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
                self._postpone_exit()
                stack.callback(faulthandler.cancel_dump_traceback_later)
                done = threading.Event()
                watcher = Thread(target=self._watch, args=[done], name="rlkit-watchdog", daemon=True)
                watcher.start()
                stack.callback(watcher.join)
                stack.callback(done.set)
            yield

    def _postpone_exit(self) -> None:
        """Native code can ignore every interruption. Then the process prints where it is stuck and exits."""
        faulthandler.dump_traceback_later(min(30 + 5 * (self.seconds or 0), LONGEST_WAIT), exit=True, file=2)

    def _overdue(self) -> Thread | None:
        call, thread = self.running() or (None, None)
        if call is not self._seen[0]:
            self._seen = call, time.monotonic() + (self.seconds or 0)
        return thread if time.monotonic() >= self._seen[1] else None

    def _note_interruption(self) -> None:
        """A call that goes on regardless is interrupted again, after a second to clean up."""
        self.ended = self._seen[0]
        self._seen = self.ended, time.monotonic() + 1

    def _on_signal(self, *_: Any) -> None:
        if self._overdue() is threading.main_thread():
            self._note_interruption()
            raise CallTimeout

    def _watch(self, done: threading.Event) -> None:
        while not done.wait(TICK):
            thread = self._overdue()
            if thread is threading.main_thread() and self._signals:
                signal.pthread_kill(thread.ident or 0, signal.SIGVTALRM)
            elif thread:
                self._note_interruption()
                interrupt(thread)
            elif self._seen[0] is None or self._seen[0] is not self.ended:
                self._postpone_exit()
