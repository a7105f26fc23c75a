"""Find a key's declaration, be it in a field of rlkit's or in the table of TRL's keys."""

from dataclasses import fields, is_dataclass
from functools import cache

from rlkit.common.declarations import Description, Key
from rlkit.config.trl_keys import TRL_KEYS


@cache
def keys_of(section: type) -> dict[str, Key]:
    """By field. A subclass that only gives a field another default keeps that field's declaration."""
    declared = TRL_KEYS | {
        field.name: field.metadata["help"].key
        for owner in reversed(section.__mro__)
        if is_dataclass(owner)
        for field in fields(owner)
        if isinstance(field.metadata.get("help"), Description)
    }
    return {field.name: declared.get(field.name, Key()) for field in fields(section) if field.init}
