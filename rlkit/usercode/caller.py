"""Call the user's tools and environments, each within a time limit.

As in TRL, plain functions run one after another on the trainer's thread, and async ones overlap on one event loop.
"""

import asyncio
import inspect
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from threading import Thread, current_thread
from typing import Any

from rlkit.usercode.event_loop import SharedLoop, shared_loop
from rlkit.usercode.watchdog import TICK, CallTimeout, Watchdog, interrupt

# One episode's work. It yields each call that it wants made, and is sent the result or thrown the error.
Job = Generator[Callable[[], Any], Any, Any]
Result = tuple[Any, BaseException | None]
FAILURES = (Exception, SystemExit, asyncio.CancelledError, CallTimeout)
MOST_ASYNC_CALLS = 64


@dataclass
class _Waiting:
    """A job whose call is on the event loop or on a thread."""

    job: Job
    pending: Awaitable
    seconds_left: float
    task: asyncio.Task | None = None


class Caller:
    """With a `limit` above 1, plain functions overlap too, each on a thread of its own."""

    def __init__(self, limit: int | None, timeout: float | None) -> None:
        self.limit, self.timeout, self.uses_threads = limit or MOST_ASYNC_CALLS, timeout, (limit or 1) > 1
        self._plain: tuple[Any, Thread] | None = None  # the call that this thread is inside
        self._loop: SharedLoop | None = None
        self._watchdog = Watchdog(timeout, self._running)

    def run(self, jobs: Iterable[Job]) -> None:
        """The first error that a job lets through ends them all."""
        queue, waiting = deque(jobs), list[_Waiting]()
        if not queue:
            return
        with self._watchdog.watching(), ExitStack() as stack:
            while queue or waiting:
                if queue and len(waiting) < self.limit:
                    waiting += self._advance(queue.popleft(), (None, None))
                    continue
                if not self._loop:  # the watchdog's signals reach only this thread
                    self._loop = shared_loop()
                    stack.callback(setattr, self, "_loop", None)
                    stack.enter_context(self._loop.borrowed())
                    stack.callback(self._cancel, waiting)
                for call, result in self._loop.run(self._finished(waiting)):
                    waiting.remove(call)
                    waiting += self._advance(call.job, result)

    def _advance(self, job: Job, result: Result) -> list[_Waiting]:
        """Until the job ends, or has to wait."""
        while True:
            value, error = result
            if isinstance(error, CallTimeout):
                error = CallTimeout(f"Timed out after {self.timeout:g} seconds.")
            try:
                call = job.throw(error) if error else job.send(value)
            except StopIteration:
                return []
            result = (_on_a_thread(call), None) if self.uses_threads else self._call_here(call)
            if inspect.isawaitable(result[0]):
                return [_Waiting(job, result[0], self.timeout or float("inf"))]

    def _call_here(self, call: Callable[[], Any]) -> Result:
        try:
            try:
                self._plain = call, current_thread()
                result: Result = call(), None
            finally:
                self._plain = None
        except FAILURES as error:
            result = None, error
        # The function may have caught the timeout, and returned as if nothing had happened.
        return (None, CallTimeout()) if self._watchdog.ended is call else result

    async def _finished(self, waiting: list[_Waiting]) -> list[tuple[_Waiting, Result]]:
        for call in waiting:
            call.task = call.task or asyncio.ensure_future(_result_of(call.pending))
        tasks, start = [call.task for call in waiting if call.task], time.monotonic()
        await asyncio.wait(tasks, timeout=TICK, return_when=asyncio.FIRST_COMPLETED)
        # A longer wait means that one call has blocked the loop, which must not cost the others their time.
        waited, finished = min(time.monotonic() - start, 2 * TICK), []
        for call, task in zip(waiting, tasks, strict=True):
            call.seconds_left -= waited
            if task.done():
                finished.append((call, task.result()))
            elif call.seconds_left <= 0:
                task.cancel()
                finished.append((call, (None, CallTimeout())))
        if finished:
            await asyncio.sleep(0)  # lets the cancelled ones clean up
        return finished

    def _cancel(self, waiting: list[_Waiting]) -> None:
        for task in (call.task for call in waiting if call.task):
            task.get_loop().call_soon_threadsafe(task.cancel)

    def _running(self) -> tuple[Any, Thread] | None:
        shared = self._loop
        task = shared and asyncio.current_task(shared.loop)
        return self._plain or ((task, shared.thread) if shared and task else None)


async def _result_of(pending: Awaitable) -> Result:
    try:
        return await pending, None
    except FAILURES as error:
        return None, error


async def _on_a_thread(call: Callable[[], Any]) -> Any:
    """The thread is a daemon, so that a call which cannot be interrupted does not keep the process alive."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result((call(), None))
        except FAILURES as error:
            if not future.done():
                future.set_result((None, error))

    thread = Thread(target=run, name="rlkit-call", daemon=True)
    thread.start()
    try:
        value, error = await asyncio.wrap_future(future)
    finally:
        if not future.done():
            interrupt(thread)
    if error:
        raise error
    return await value if inspect.isawaitable(value) else value
