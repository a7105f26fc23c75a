"""The built-in rewards. Importing them loads neither torch nor TRL."""

from rlkit.rewards.answers import accuracy
from rlkit.rewards.arithmetic import arithmetic_steps
from rlkit.rewards.formats import format, tag_count

__all__ = ["accuracy", "arithmetic_steps", "format", "tag_count"]
