"""Find what a recipe names as `file.py:name` or `package.module.name`: a reward, a tool, an environment, a method."""

import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rlkit.common.errors import InputError, nearest
from rlkit.common.secrets import masked
from rlkit.usercode.modules import module_name


def names_code(name: str) -> bool:
    dotted = "." in name and all(part.isidentifier() for part in name.split("."))
    return dotted or ".py:" in name or name.endswith(".py")


def import_named(name: str, role: str, folders: Sequence[Path] = ()) -> Any:
    """A file is looked for in the current directory, then in `folders`. `role` starts each error message."""
    label = f"{role} `{name}`"
    if ".py:" in name:
        file, _, function = name.rpartition(":")
        module = module_name(_find_file(label, file, folders))
    elif name.endswith(".py"):
        raise InputError(f"{label} names a file but no function. Write `{name}:function`.")
    elif names_code(name):
        module, _, function = name.rpartition(".")
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
    else:
        raise InputError(f"{label} names no code. Write `file.py:{name}` or `package.module.{name}`.")
    return _function_in(_load_module(label, module), function, label)


def _find_file(label: str, file: str, folders: Sequence[Path]) -> Path:
    places = list(dict.fromkeys((folder / Path(file).expanduser()).resolve() for folder in (Path.cwd(), *folders)))
    for place in places:
        if place.is_file():
            return place
    neighbours = [other.name for place in places for other in place.parent.glob("*.py")]
    raise InputError(
        f"{label}: there is no file {' or '.join(map(str, places))}.{nearest(Path(file).name, neighbours)}"
    )


def _load_module(label: str, module: str) -> ModuleType:
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            hint = nearest(error.name, (path.stem for path in Path.cwd().glob("*.py")))
            raise InputError(f"{label}: no module `{error.name}` is installed or in {os.getcwd()}.{hint}") from error
        raise _import_failure(label, error) from error


def _import_failure(label: str, error: BaseException) -> InputError:
    # The first module-level frame is the user's own line, even when a library below it raised.
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f"{frames[0].filename}, line {frames[0].lineno}: " if frames else ""
    cause = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        place, cause = f"{error.filename}, line {error.lineno}: ", error.msg
    return InputError(masked(f"{label} could not be imported. {place}{type(error).__name__}: {cause}"))


def _function_in(module: ModuleType, function: str, label: str) -> Any:
    found = getattr(module, function, None)
    if callable(found) or (isinstance(found, dict) and found and all(map(callable, found.values()))):
        return found
    functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    hint = nearest(function, functions) or (f" It has: {', '.join(functions[:10])}." if functions else "")
    source = getattr(module, "__file__", None) or module.__name__
    raise InputError(f"{label}: {source} has no function `{function}`.{hint}")
