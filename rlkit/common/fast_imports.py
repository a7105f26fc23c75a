"""Import the large libraries faster."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Keep the garbage collector from scanning the objects that imports create, which live until the process ends.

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
