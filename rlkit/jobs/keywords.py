"""Turn the arguments of a call from Python into what a recipe holds."""

import os
from collections.abc import Mapping
from typing import Any

from rlkit.common.errors import InputError
from rlkit.common.python_objects import importable_name, is_object_name
from rlkit.common.yaml_file import Entry, Layer, layer_of
from rlkit.store.relocation import CODE_KEYS

Source = str | os.PathLike | Mapping[str, Any]


def source_of(source: Source, caller: str, in_process: bool = True) -> str | dict[str, Any]:
    """A recipe or a sweep: its path, its bundled name, or its keys."""
    if isinstance(source, Mapping):
        return _with_names(source, in_process)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{caller} takes a file, a bundled name or a dict, and not a {type(source).__name__}.")
    return os.path.expanduser(source)


def overrides_of(keys: Mapping[str, Any], caller: str, in_process: bool = True) -> Layer:
    """The command passes its flags as entries, which stay as they are."""
    values = {key: value for key, value in keys.items() if not isinstance(value, Entry)}
    return {**keys, **layer_of(_with_names(values, in_process), caller)}


def _with_names(keys: Mapping[str, Any], in_process: bool) -> dict[str, Any]:
    """With a name for each function or class. A sweep has its recipes' keys at several depths."""
    named = {}
    for key, value in keys.items():
        if key in CODE_KEYS:
            value = _named(key, value, in_process)
        elif isinstance(value, Mapping):
            value = _with_names(value, in_process)
        named[key] = value
    return named


def _named(key: str, value: Any, in_process: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_named(key, item, in_process) for item in value]
    # `environment` may be a dict of classes. Any other dict here is an arm that has the name of a key.
    if isinstance(value, Mapping) and not (value and key == "environment" and all(map(callable, value.values()))):
        return _with_names(value, in_process)
    if not callable(value) and not isinstance(value, Mapping):
        return value
    name = importable_name(value)
    if is_object_name(name) and not in_process:
        raise InputError(
            f"`{key}`: a sweep's runs have processes of their own, which cannot import "
            f"`{getattr(value, '__name__', value)}`. Put it in a file, and import it or write `file.py:name`."
        )
    return name
