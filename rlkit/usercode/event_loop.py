"""The one event loop of all async rewards, tools and environments."""

import asyncio
import os
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from threading import Thread, current_thread
from typing import Any


class SharedLoop:
    """It lasts as long as the process, since users' locks and clients are bound to the loop that first used them."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._go_to_background()

    def _go_to_background(self) -> None:
        """There it goes on between calls, which keeps connections alive."""
        self.thread = Thread(target=self.loop.run_forever, name="rlkit-loop", daemon=True)
        self.thread.start()

    def submit(self, pending: Awaitable) -> Future:
        async def wait() -> Any:
            return await pending

        return asyncio.run_coroutine_threadsafe(wait(), self.loop)

    def run(self, pending: Awaitable) -> Any:
        if self.thread is current_thread():
            return self.loop.run_until_complete(pending)
        return self.submit(pending).result()

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Meanwhile the loop runs on this thread, and only inside `run`. A thread with a loop of its own cannot."""
        if _runs_a_loop():
            yield
            return
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.thread = current_thread()
        try:
            yield
        finally:
            self._go_to_background()


def _runs_a_loop() -> bool:
    """As the main thread of a notebook does."""
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


@cache
def shared_loop() -> SharedLoop:
    return SharedLoop()


if hasattr(os, "register_at_fork"):  # a forked process has the loop, but not its thread
    os.register_at_fork(after_in_child=shared_loop.cache_clear)
