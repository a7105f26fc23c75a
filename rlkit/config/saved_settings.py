"""The values that a run's recipe.yaml holds."""

from enum import Enum
from typing import Any

from transformers.trainer_pt_utils import AcceleratorConfig

from rlkit.common.declarations import Is
from rlkit.common.secrets import without_secrets
from rlkit.config.key_lookup import keys_of, library_class
from rlkit.config.old_keys import RENAMED
from rlkit.usercode.methods import Method


def saved_settings(section: Any) -> dict[str, Any]:
    """The keys of one settings object, such as a `GRPOConfig`, as plain values and without secrets."""
    return {
        name: _plain(without_secrets(getattr(section, name)))
        for name, key in keys_of(library_class(section)).items()
        if not (Is.UNSAVED in key.traits or key.refused or name in RENAMED)
    }


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, AcceleratorConfig):  # transformers makes this from the mapping that was given, or from None
        return None
    return value.value if isinstance(value, Enum) else str(value) if isinstance(value, Method) else value
