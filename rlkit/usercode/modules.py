"""Give a user's Python file a module name that any other process can import too, as a `spawn` pool must.

The name is this module's, and then the file's path in hexadecimal. So two `rewards.py` stay apart, and a `random.py`
does not replace Python's.
"""

import logging
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

__path__: list[str] = []  # which makes this a package, whose modules the finder supplies
_PREFIX = f"{__name__}.at_"


class _Finder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        path = Path(os.fsdecode(bytes.fromhex(name.removeprefix(_PREFIX))))
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that the file can import its neighbours
        return spec_from_file_location(name, path)


sys.meta_path.append(_Finder())
# What a user's file logs under its own name goes where rlkit's log would go, and not through rlkit's handlers.
logging.getLogger(__name__).parent = logging.getLogger("rlkit").parent


def module_name(path: Path) -> str:
    return _PREFIX + os.fsencode(path).hex()
