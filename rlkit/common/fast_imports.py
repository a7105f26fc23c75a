"""Import the large libraries faster."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Their objects never die, so no garbage collection looks through them, now or later, in this process or a fork.

    A process that already has torch is left alone, since it may hold a model that has yet to be collected.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
