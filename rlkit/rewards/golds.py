"""Refuse, before training, data whose gold answers the built-in rewards cannot score."""

import reprlib
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

from rlkit.common.errors import InputError
from rlkit.rewards import accuracy, exact_match, format, json_match, tag_count
from rlkit.rewards.answers import readable
from rlkit.rewards.matches import gold_json, gold_text
from rlkit.usercode.functions import innermost

GOLDS_TRIED = 200
_READERS: dict[Callable, Callable[[object], object]] = {
    accuracy: readable,
    exact_match: gold_text,
    json_match: gold_json,
}


def check_golds(rewards: Sequence[Any], dataset: Any, name: str = "training") -> None:
    """A row without a readable gold is not scored. If most rows are such, the column or the reward is the wrong one."""
    functions = list(map(innermost, rewards))
    checkers = [checker for checker in _READERS if checker in functions]
    if not checkers or dataset is None or "solution" not in dataset.column_names:
        return
    rows = Random(0).sample(range(len(dataset)), min(len(dataset), GOLDS_TRIED))
    golds = [gold for gold in dataset[rows]["solution"] if gold_text(gold)]
    unread = [gold for gold in golds if not any(_READERS[checker](gold) for checker in checkers)]
    # In a mixture of tasks, a reward of the user's own may be there for the other rows.
    has_others = any(function not in (*_READERS, format, tag_count) for function in functions)
    if unread and (len(unread) == len(golds) or (2 * len(unread) > len(golds) and not has_others)):
        raise InputError(
            f"`{checkers[0].__name__}` cannot read {len(unread)} of the {len(golds)} gold answers tried in the {name} "
            f"data, such as {reprlib.repr(unread[0])}. `accuracy` takes a number, a formula, a short label, or a "
            "solution that ends in `#### 18` or a box. `exact_match` takes any text, and `json_match` valid JSON. "
            "Change `reward_funcs` or `dataset_answer_column`."
        )
