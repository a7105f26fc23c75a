"""Every key of a recipe, and the sets of keys that follow from their declarations."""

from dataclasses import Field, fields

from trl import ModelConfig

from rlkit.common.declarations import Is, Key
from rlkit.config.key_lookup import keys_of
from rlkit.config.ppo import PPOConfig
from rlkit.data.data_settings import DataSettings
from rlkit.recipe.run_settings import RunSettings

SECTIONS = (ModelConfig, DataSettings, RunSettings, PPOConfig)
FIELDS: dict[str, Field] = {field.name: field for section in SECTIONS for field in fields(section) if field.init}
KEYS: dict[str, Key] = {name: key for section in SECTIONS for name, key in keys_of(section).items()}


def keys_with(traits: Is) -> tuple[str, ...]:
    """The keys that have any of these traits, in the order of their declaration."""
    return tuple(name for name, key in KEYS.items() if key.traits & traits)


FREE_KEYS = keys_with(Is.FREE_ON_RESUME)
LAYOUT_KEYS = keys_with(Is.LAYOUT)
LENGTH_KEYS = keys_with(Is.LENGTH)
MODEL_KEYS = keys_with(Is.MODEL)
CODE_KEYS = keys_with(Is.CODE)
PATH_KEYS = keys_with(Is.PATH)
