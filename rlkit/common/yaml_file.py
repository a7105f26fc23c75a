"""Read a YAML mapping safely, and keep each value's line and the text that was typed.

PyYAML parses and gives the lines. The values are built here because ruamel.yaml's loader turns `007` into 7 and
`2020-01-01` into a date, and misses a repeated key beside a merge key.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import yaml

from rlkit.common.errors import InputError

MAX_BYTES = 1 << 18
MAX_DEPTH = 20
MAX_VALUES = 50_000  # counted after aliases are expanded

_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,99})")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq", "map")}


@dataclass(frozen=True)
class Entry:
    """A value and where it was given. `text` is a scalar as typed, for keys that take text."""

    value: Any
    place: str
    text: str | None = None
    children: "dict[str, Entry] | list[Entry] | None" = None


Layer = dict[str, Entry]  # the keys of one file, or of the command line


def scalar(text: str, place: str) -> Entry:
    """Unquoted text, read by YAML 1.2's rules: `1e-6` is a number, and `no` and `none` are words."""
    value: Any = _WORDS.get(text.lower(), text)
    if _INTEGER.fullmatch(text):
        value = int(text.replace("_", ""))
    elif _FLOAT.fullmatch(text):
        value = float(text)
    return Entry(value, place, text)


def sequence(items: list[Entry], place: str) -> Entry:
    return Entry([item.value for item in items], place, children=items)


def mapping(children: Layer, place: str) -> Entry:
    return Entry({key: child.value for key, child in children.items()}, place, children=children)


def layer_of(values: Mapping[str, Any], place: str) -> Layer:
    """Python values as entries, as if a file had held them."""
    return {str(key): _entry_of(key, value, place) for key, value in values.items()}


def _entry_of(key: str, value: Any, place: str) -> Entry:
    if hasattr(value, "tolist"):  # an array, or a number, of numpy or torch
        value = value.tolist()
    if isinstance(value, Mapping):
        return mapping(layer_of(value, place), place)
    if isinstance(value, list | tuple):
        return sequence([_entry_of(key, item, place) for item in value], place)
    if isinstance(value, str | os.PathLike):
        return Entry(os.fspath(value), place, os.fspath(value))
    if value is None or isinstance(value, bool):
        return scalar(json.dumps(value), place)
    if isinstance(value, Real):
        return Entry(int(value) if isinstance(value, Integral) else float(value), place, str(value))
    raise InputError(
        f"{place}: `{key}` is a {type(value).__name__}, which a recipe cannot store. "
        "Give text, a path, a number, a list or a dict. `GRPOTrainer` takes a model or a data set as an object."
    )


class _Reader:
    def __init__(self, name: str, numbered: bool) -> None:
        self.name, self.numbered, self.values = name, numbered, 0

    def place(self, node: yaml.Node) -> str:
        return f"{self.name}, line {node.start_mark.line + 1}" if self.numbered else self.name

    def entry(self, node: yaml.Node, place: str, depth: int = 0) -> Entry:
        self.values += 1
        if depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise _too_large(place)
        if node.tag not in _TAGS:
            raise InputError(f"{place}: the tag `{node.tag}` is not allowed. Write plain values.")
        if isinstance(node, yaml.ScalarNode):
            return Entry(node.value, place, node.value) if node.style else scalar(node.value, place)
        if isinstance(node, yaml.SequenceNode):
            return sequence([self.entry(item, self.place(item), depth + 1) for item in node.value], place)
        return mapping(self.children(node, depth), place)

    def children(self, node: yaml.Node, depth: int) -> Layer:
        inherited: Layer = {}
        own: Layer = {}
        for key, value in node.value:
            place = self.place(key)
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{place}: a key must be a word, followed by a colon and a space.")
            entry = self.entry(value, place, depth + 1)
            if key.value == "<<" and not key.style:
                inherited |= _merged(entry)
            elif key.value in own:
                first = own[key.value].place.removeprefix(f"{self.name}, ")
                raise InputError(f"{place}: `{key.value}` is given twice, first at {first}. Keep one.")
            else:
                own[key.value] = entry
        return inherited | own


def _merged(entry: Entry) -> Layer:
    """What `<<` brings in. Of several mappings, the first that has a key gives its value."""
    layer: Layer = {}
    for source in reversed(entry.children) if isinstance(entry.children, list) else [entry]:
        if not isinstance(source.children, dict):
            raise InputError(f"{source.place}: `<<` takes a mapping or a list of mappings, such as `<<: *shared`.")
        layer |= source.children
    return layer


def _too_large(place: str) -> InputError:
    return InputError(f"{place}: more than {MAX_DEPTH} levels or {MAX_VALUES:,} values, aliases included. Flatten it.")


@lru_cache(maxsize=16)
def _compose(text: str | bytes) -> yaml.Node | None:
    """A run reads its saved recipe many times."""
    return yaml.compose(text, Loader=yaml.BaseLoader)


def parse(text: str | bytes, name: str, numbered: bool = True) -> Entry:
    """Builds only lists, mappings and scalars, whatever the file asks for."""
    try:
        root = _compose(text)
    except RecursionError:
        raise _too_large(name) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and numbered else ""
        raise InputError(
            f"{name}{line}: not valid YAML: {error.problem}. Indent with spaces, and quote text with `: ` or `{{`."
        ) from error
    except yaml.YAMLError as error:
        raise InputError(f"{name} is not text that YAML can read. Save it as UTF-8.") from error
    return Entry(None, name) if root is None else _Reader(name, numbered).entry(root, name)


def read_mapping(path: Path) -> Layer:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 10} KiB. A recipe names its data, and does not hold it.")
    entries = parse(content, str(path)).children
    if not isinstance(entries, dict):
        raise InputError(f"{path} holds no settings. Write one `key: value` per line.")
    return entries


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # PyYAML follows YAML 1.1, and would leave text such as 1e5 unquoted.
        style = None if scalar(data, "").value == data else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, width=120)
