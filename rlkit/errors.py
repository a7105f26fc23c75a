"""The errors that the commands print as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Something the user gave is wrong. The message names the place and the fix; commands exit with status 2."""


class RewardError(InputError):
    """A reward function raised, or returned something that is not a reward."""


class NonFiniteError(FloatingPointError):
    """A loss or gradient is NaN or infinite. Raised before it can reach the weights."""


def nearest(word: object, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the closest choice; empty when none is close."""
    matches = get_close_matches(str(word), list(choices), n=1, cutoff=0.6)
    return f" Did you mean `{matches[0]}`?" if matches else ""
