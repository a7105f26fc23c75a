"""Find a key's declaration, be it in a field of rlkit's or in the table of TRL's keys."""

from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from rlkit.common.declarations import Description, Key
from rlkit.config.trl_keys import TRL_KEYS


@cache
def keys_of(section: type) -> dict[str, Key]:
    """By field. A field that a subclass only gives another default keeps its declaration."""
    declared = TRL_KEYS | {
        field.name: field.metadata["help"].key
        for owner in reversed(section.__mro__)
        if is_dataclass(owner)
        for field in fields(owner)
        if isinstance(field.metadata.get("help"), Description)
    }
    return {field.name: declared.get(field.name, Key()) for field in fields(section) if field.init}


def library_class(settings: object) -> type:
    """Its class, or the nearest base that is not the user's. The fields that a user's subclass adds are no keys."""
    return next(kind for kind in type(settings).__mro__ if kind.__module__.startswith(("rlkit.", "trl.")))


@cache
def types_of(section: type) -> dict[str, tuple[Any, ...]]:
    """The types that each field accepts. Its `type` will not do, since transformers' argument parser rewrites that."""
    hints = get_type_hints(section)
    return {name: get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,) for name, hint in hints.items()}
