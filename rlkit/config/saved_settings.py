"""The values that a run's recipe.yaml holds."""

import os
from enum import Enum
from typing import Any

import numpy as np
import torch

from rlkit.common.declarations import Is
from rlkit.common.secrets import conceal, without_secrets
from rlkit.config.key_lookup import keys_of, library_class
from rlkit.config.old_keys import RENAMED


def saved_settings(section: Any) -> dict[str, Any]:
    """The keys of one settings object, such as a `GRPOConfig`, as plain values and without secrets."""
    return {
        name: plain(without_secrets(conceal(getattr(section, name), name)))  # also a secret that was added in place
        for name, key in keys_of(library_class(section)).items()
        if not (Is.UNSAVED in key.traits or key.refused or name in RENAMED)
    }


def plain(value: Any) -> Any:
    """As a recipe would say it. An object that no recipe can hold is left out."""
    if isinstance(value, dict):
        return {str(key): said for key, item in value.items() if (said := plain(item)) is not None or item is None}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, str | os.PathLike):
        return str(value)
    return value if isinstance(value, int | float) else None
