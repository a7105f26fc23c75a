"""Many settings take one value, a list of them, or none."""

from typing import Any


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
