"""Declare a setting together with its description, which `rlkit keys` and docs/keys.md show."""

from dataclasses import field
from typing import Any


class Description(str):
    """The topic rides on the text, since TRL's parser passes every entry of a field's metadata on to argparse."""

    topic: str | None = None


def described(default: Any, text: str, topic: str | None = None) -> Any:
    """A `topic` is the heading of this setting, and of those after it up to the next one."""
    description = Description(text)
    description.topic = topic
    return field(default=default, metadata={"help": description})
