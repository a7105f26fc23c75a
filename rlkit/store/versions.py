"""The version of what rlkit stores. Runs, sweeps and checkpoints share one number.

rlkit 0.1.0 wrote version 1. rlkit 0.2.0 wrote version 2 for checkpoints, and kept 1 for runs and sweeps.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlkit.common.errors import InputError

FORMAT_VERSION = 3


def stamped(content: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a JSON file, marked with today's version."""
    return {**content, "format_version": FORMAT_VERSION}


def is_outdated(content: Mapping[str, Any]) -> bool:
    return content.get("format_version", FORMAT_VERSION) < FORMAT_VERSION


def refuse_newer(content: Mapping[str, Any], path: Path) -> None:
    if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer rlkit. Upgrade to open it.")
