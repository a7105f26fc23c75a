"""The built-in rewards. Importing them loads neither torch nor TRL."""

from rlkit.rewards.answers import accuracy
from rlkit.rewards.arithmetic import arithmetic_steps
from rlkit.rewards.formats import format, tag_count
from rlkit.rewards.matches import exact_match, json_match

__all__ = ["accuracy", "arithmetic_steps", "exact_match", "format", "json_match", "tag_count"]
