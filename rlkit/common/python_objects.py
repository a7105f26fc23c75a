"""Names for the functions and classes that are given as Python objects, since a saved recipe holds only text.

An object that its module exports gets its import path. Any other, such as a lambda or a notebook's function, gets a
name like `in_python.digits_3fa2b1c4`. That ends in a digest of its code and of the values that it reads, so an edited
function is another setting.
"""

import dis
import hashlib
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import CellType, CodeType, ModuleType
from typing import Any

MODULE = "in_python"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")

Snapshots = dict[int, tuple[Any, Any]]  # by `id`: a list, a dict or a set, and the content that it counts as
# A function may log or cache in one of those, so each counts as it was until the user changes it between two jobs.
_snapshots: Snapshots = {}
_left_as: dict[int, str] = {}
_in_a_job = ContextVar("in_a_job", default=False)


@contextmanager
def own_changes_ignored() -> Iterator[None]:
    """Around a job: what its functions write into their lists and dicts does not make them other functions."""
    if _in_a_job.get():
        yield
        return
    for key, left in list(_left_as.items()):
        if _text(_snapshots[key][0], {}) != left:
            del _snapshots[key], _left_as[key]
    token = _in_a_job.set(True)
    try:
        yield
    finally:
        _in_a_job.reset(token)
        _left_as.update({key: _text(value, {}) for key, (value, _) in list(_snapshots.items())})


def name_for(value: Any) -> str:
    """The same in every process that defines the object in the same way."""
    return _import_path(value) or _object_name(value, _ADDRESS.sub("", _text(value, _snapshots)))


def importable_name(value: Any) -> str:
    """A name that this process can import from now on. Objects that only their addresses tell apart get two."""
    if path := _import_path(value):
        return path
    name = _object_name(value, _text(value, _snapshots))
    setattr(sys.modules.setdefault(MODULE, ModuleType(MODULE)), name.partition(".")[2], value)
    return name


def is_object_name(name: Any) -> bool:
    return isinstance(name, str) and name.startswith(f"{MODULE}.") and ":" not in name


def is_lost(name: Any) -> bool:
    """Whether this names an object that this process has not been given."""
    return is_object_name(name) and not hasattr(sys.modules.get(MODULE), name.partition(".")[2])


def _import_path(value: Any) -> str | None:
    if not inspect.isroutine(value) and not inspect.isclass(value):
        return None
    module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    if getattr(sys.modules.get("rlkit.rewards"), name, None) is value:
        return name
    is_exported = module not in ("__main__", "__mp_main__") and getattr(sys.modules.get(module), name, None) is value
    return f"{module}.{name}" if is_exported else None


def _object_name(value: Any, content: str) -> str:
    inner = value.func if isinstance(value, partial) else value
    word = re.sub(r"\W", "", getattr(inner, "__name__", type(inner).__name__))
    return f"{MODULE}.{word}_{hashlib.sha256(content.encode()).hexdigest()[:8]}"


def _text(value: Any, snapshots: Snapshots) -> str:
    return ascii(_content(value, set(), snapshots))


def _content(value: Any, seen: set[int], snapshots: Snapshots) -> Any:
    def inside(*items: Any) -> list[Any]:
        return [_content(item, seen, snapshots) for item in items]

    if isinstance(value, tuple):
        return inside(*value)
    if isinstance(value, set | frozenset) and id(value) not in snapshots:
        snapshots[id(value)] = value, sorted(map(repr, value))
    if isinstance(value, list | dict) and id(value) not in snapshots:
        snapshots[id(value)] = value, None  # in case it holds itself
        snapshots[id(value)] = value, inside(*(value.items() if isinstance(value, dict) else value))
    if id(value) in snapshots:
        return snapshots[id(value)][1]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, inside(*value.co_consts)]
    if not callable(value):
        return value.__name__ if inspect.ismodule(value) else repr(value)
    if (path := _import_path(value)) or id(value) in seen:
        return path
    seen.add(id(value))
    return inside(*_parts(value))


def _parts(value: Any) -> list[Any]:
    """What decides how a callable acts."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.isfunction(value):
        closure = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]  # some are empty
        named = [value.__globals__[name] for name in _globals_read(value.__code__) if name in value.__globals__]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *closure, *named]
    if inspect.isclass(value):
        return [*value.__bases__, *(item for item in vars(value).items() if item[0] != "__firstlineno__")]
    owner = getattr(value, "__self__", value)
    attributes = getattr(owner, "__dict__", {})
    public = [item for item in attributes.items() if not item[0].startswith("_")]
    # Private attributes are not read, since a model keeps its weights there.
    identity = object.__repr__(owner) if len(public) < len(attributes) or not hasattr(owner, "__dict__") else None
    return [getattr(value, "__func__", None), getattr(value, "__wrapped__", None), type(owner), identity, *public]


def _globals_read(code: CodeType) -> list[str]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return own + [name for inner in code.co_consts if inspect.iscode(inner) for name in _globals_read(inner)]
